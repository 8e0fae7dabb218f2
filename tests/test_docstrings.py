"""The examples in the docstrings of the public names."""

import doctest
import inspect

import pytest
import torch

import fedtide
from fedtide.report import write_report

PUBLIC = [getattr(module, name) for module in (fedtide, fedtide.flower) for name in module.__all__]
WITH_EXAMPLES = [
    thing for thing in (*PUBLIC, write_report, fedtide.Result.model) if ">>>" in (thing.__doc__ or "")
]


@pytest.mark.parametrize("thing", WITH_EXAMPLES, ids=lambda thing: thing.__name__)
def test_the_example_runs(thing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(inspect.getmodule(thing)) | {"fedtide": fedtide, "torch": torch}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, thing.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed
