import json
import shutil
from pathlib import Path

import pytest

from fedtide.experiment.loading import load_experiment
from fedtide.experiment.task import load_task
from fedtide_proto.errors import InputError, MismatchError
from fedtide_proto.messages.setup import check_shared, seal
from support import bowls


def make_task(
    rate: float = 1.0,
    source: str = "",
    base: str = "org/model",
    table: Path | None = None,
    data: str = "digits",
    data_dir: str = "here",
    extra=None,
):
    return bowls.make_task([[0.0]])


other_task = make_task


def site_task(rate: float = 1.0, database: str = "oslo"):
    return make_task()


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
        ({}, {"data_dir": "there"}),
        ({"data": "not-on-the-server"}, {"data": __file__}),
        ({"own": ["name"]}, {"name": f"{__file__}:other_task"}),
        ({"own": ["name", "data"]}, {"own": ["name", "data"], "name": f"{__file__}:site_task"}),
        ({"data": "sites/{client}"}, {"data": "local/{client}"}),
        ({"data": "a.csv"}, {"data": "b.csv"}),
    ],
)
def test_equal_values_paths_and_a_sites_own_options_are_accepted(server, client):
    assert check_shared(task(**client).shared, seal(task(**server).for_clients)) is None


@pytest.mark.parametrize(
    "client",
    [
        {"rate": 2},
        {"base": "org/other"},
        {"extra": [1]},
        {"source": "postgres://u:p@h/a.b"},
        {"data": "letters"},
        {"name": f"{__file__}:other_task"},
    ],
)
def test_any_other_difference_is_refused_whatever_the_clients_own_file_allows(client):
    [key] = client
    with pytest.raises(MismatchError, match=f"task.{key} differs"):
        check_shared(task(own=[key], **client).shared, seal(task().for_clients))


def test_a_task_is_known_by_its_file_and_function_wherever_it_is_kept(tmp_path, monkeypatch):
    (tmp_path / "site_code").mkdir()
    another = f"another.{Path(__file__).name}"
    for name in Path(__file__).name, another:
        shutil.copy(__file__, tmp_path / "site_code" / name)
    monkeypatch.syspath_prepend(tmp_path)
    server = seal(task().for_clients)
    for same in tmp_path / "site_code" / Path(__file__).name, f"site_code.{Path(__file__).stem}":
        check_shared(task(name=f"{same}:make_task").shared, server)
    with pytest.raises(MismatchError, match=r"task\.name differs"):
        check_shared(task(name=f"{tmp_path}/site_code/{another}:make_task").shared, server)


def test_a_sites_own_task_must_agree_on_the_options_that_both_have():
    with pytest.raises(MismatchError, match=r"task\.rate differs"):
        check_shared(task(name=f"{__file__}:site_task", rate=2).shared, seal(task(own=["name"]).for_clients))


def test_no_value_travels_and_no_two_runs_send_the_same_hash():
    first, second = (seal(task(source="postgres://user:hunter2@host").for_clients) for _ in range(2))
    assert "hunter2" not in json.dumps(first)
    assert first["option source"] != second["option source"]


def test_a_misspelt_own_option_is_refused():
    with pytest.raises(InputError, match="Did you mean 'rate'"):
        task(own=["rat"])
