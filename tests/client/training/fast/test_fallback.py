"""The fast engines only add speed: on a torch that they do not fit, the results stay."""

import ast
import logging
from pathlib import Path

import pytest
import torch

import fedtide_client
from fedtide_client.training import fast
from fedtide_proto.messages.training import LocalWork
from support.training import bits, evaluator_of, points, start, task_of, train

WORK = LocalWork(round=1, steps=3, batch_size=4, lr=0.1)
FAST = Path(fast.__file__).parent
CLIENT = Path(fedtide_client.__file__).parent
PRIVATE = ["_backward_hooks", "_base", "_post_accumulate_grad_hooks", "_version"]
MLP = task_of(test_data=lambda: points("test"))


def assert_only_speed_is_lost(task, remove):
    def evaluate():
        return evaluator_of(task).evaluate(start(task)).metrics

    assert train(task, WORK, together=True)[0] != "single"
    expected, metrics = train(task, WORK, engine="single")[1], evaluate()
    remove()
    engine, updates = train(task, WORK, together=True)
    assert engine == "single"
    assert list(map(bits, updates)) == list(map(bits, expected))
    assert evaluate() == pytest.approx(metrics, rel=1e-5)


@pytest.mark.parametrize("name", PRIVATE)
def test_the_reference_loop_trains_when_torch_lacks_a_private_attribute(name, monkeypatch, caplog):
    def missing(tensor):
        raise AttributeError(name)

    caplog.set_level(logging.DEBUG, "fedtide_client.training")
    assert_only_speed_is_lost(MLP, lambda: monkeypatch.setattr(torch.Tensor, name, property(missing)))
    assert name in caplog.text


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private_names(paths):
    """Find the names with a leading underscore that are imported or read from anything but `self`."""
    names = set()
    for node in nodes(paths):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "other"):
            names.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(ast.unparse(node).replace(".", " ").replace(",", " ").split())
    named_tuple = {"_replace", "_asdict", "_fields"}
    return sorted(name for name in names - named_tuple if name.startswith("_") and not name.endswith("__"))


def test_only_the_fast_package_uses_private_parts_of_torch_other_than_its_pytree():
    others = [path for path in CLIENT.rglob("*.py") if FAST not in path.parents]
    assert [name for name in private_names(others) if "_foreach_" not in name] == [
        "_python_dispatch",
        "_pytree",
    ]
    assert private_names(FAST.glob("*.py")) == PRIVATE
