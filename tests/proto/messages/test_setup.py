import json
from pathlib import Path

import pytest

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.task import load_task
from fedtide_proto.errors import InputError, MismatchError
from fedtide_proto.messages.setup import check_shared, seal
from support import bowls


def make_task(
    rate: float = 1.0, source: str = "", base: str = "org/model", table: Path | None = None, extra=None
):
    return bowls.make_task([[0.0]])


def task(own=None, **options):
    clients = {"count": 1, "own_options": own}
    return load_task(
        load_experiment(
            {"rounds": 1, "task": {"name": f"{__file__}:make_task", **options}, "clients": clients}
        )
    )


@pytest.mark.parametrize(
    ("server", "client"),
    [
        ({"extra": 1}, {"extra": 1.0}),
        ({"table": "a.csv"}, {"table": "b.csv"}),
        ({"source": "a"}, {"source": "/srv/b"}),
        ({"own": ["base"]}, {"base": "org/other"}),
    ],
)
def test_equal_values_paths_and_a_sites_own_options_are_accepted(server, client):
    assert check_shared(task(**client).shared, seal(task(**server).for_clients)) is None


@pytest.mark.parametrize(
    "client", [{"rate": 2}, {"base": "org/other"}, {"extra": [1]}, {"source": "postgres://u:p@h/a.b"}]
)
def test_any_other_difference_is_refused_whatever_the_clients_own_file_allows(client):
    [key] = client
    with pytest.raises(MismatchError, match=f"task.{key} differs"):
        check_shared(task(own=[key], **client).shared, seal(task().for_clients))


def test_no_value_travels_and_no_two_runs_send_the_same_hash():
    first, second = (seal(task(source="postgres://user:hunter2@host").for_clients) for _ in range(2))
    assert "hunter2" not in json.dumps(first)
    assert first["option source"] != second["option source"]


def test_a_misspelt_own_option_is_refused():
    with pytest.raises(InputError, match="Did you mean 'rate'"):
        task(own=["rat"])
