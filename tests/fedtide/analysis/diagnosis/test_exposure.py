"""Whom the sums of secure aggregation single out across rounds."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.analysis.diagnosis import exposure
from fedtide.analysis.stored_run import StoredRun
from support.ledgers import diagnosed, learning_well, printed, problems, shifts, write_run

SECURE = {"privacy": {"secure_aggregation": True}}


def in_row_space(matrix):
    rank, units = np.linalg.matrix_rank(matrix), np.eye(matrix.shape[1])
    return [
        str(n) for n, unit in enumerate(units) if np.linalg.matrix_rank(np.vstack([matrix, unit])) == rank
    ]


@pytest.mark.parametrize(("rounds", "clients"), [(8, 12), (30, 8)], ids=["by rows", "by columns"])
@given(seed=st.integers(0, 999), rate=st.sampled_from([0.1, 0.3, 0.8]))
def test_the_exposed_are_those_whose_unit_vector_is_in_the_row_space(
    tmp_path_factory, rounds, clients, seed, rate
):
    online = np.random.default_rng(seed).random((rounds, clients)) < rate
    online[:, 1] = online[:, 0]
    run = StoredRun.open(write_run(tmp_path_factory.mktemp("run"), online))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exposure, "MOST_SIDE", 8)
        found = exposure.find_exposure(run)
    assert found.cohorts is None
    near = np.flatnonzero(np.diag(np.linalg.pinv(online * 1.0) @ online) > exposure.EXPOSED)
    assert set(in_row_space(online * 1.0)) <= set(found.clients) == set(map(str, near))


def test_one_absence_exposes_a_client_and_fixed_shifts_expose_nobody(tmp_path):
    online = np.ones((40, 5), bool)
    online[20, 2] = False
    assert diagnosed(write_run(tmp_path, online, fields=learning_well))["exposure"] is None
    run = write_run(tmp_path, online, tables=SECURE, fields=learning_well)
    assert problems(diagnosed(run)) == ["exposed"]
    assert "could single out client 2," in printed(run)
    assert diagnosed(write_run(tmp_path, shifts(40, 9, 3, 2), tables=SECURE))["exposure"]["clients"] == []


def test_a_large_run_is_examined_in_bounded_memory_and_says_how_far(tmp_path, monkeypatch):
    monkeypatch.setattr(exposure, "MOST_SIDE", 200)
    rounds, clients = 1_000, 5_000
    cohorts = np.random.default_rng(0).integers(clients, size=(rounds, 10))
    online = np.zeros((rounds, clients), bool)
    online[np.arange(rounds)[:, None], cohorts] = True
    online[-1] = online[-2]
    online[-1, cohorts[-2, 0]] = False
    run = write_run(tmp_path, online, tables=SECURE)
    tracemalloc.start()
    try:
        found = exposure.find_exposure(StoredRun.open(run))
        assert tracemalloc.get_traced_memory()[1] < rounds * clients * 8 / 4
    finally:
        tracemalloc.stop()
    assert (found.clients, found.cohorts) == ([str(cohorts[-2, 0])], 200)
    assert "too large to examine whole" in printed(run)


@pytest.mark.parametrize(
    ("sums", "exposed"),
    [
        ([[1, 2, 3], [2, 4, 6]], []),
        ([[1, 1, 1], [1, 1, 2]], ["2"]),
        ([[1e6, 1, 1]], ["0"]),
        ([[3, 1, 1]], []),
    ],
)
def test_weights_that_change_or_that_dwarf_the_others_expose_a_client(tmp_path, sums, exposed):
    run = write_run(tmp_path, np.ones((len(sums), 3), bool), tables=SECURE)
    lines = [json.loads(line) for line in (run / "rounds.jsonl").read_text().splitlines()]
    for line, weights in zip(lines, sums, strict=True):
        line["weights"] = {str(n): weight / sum(weights) for n, weight in enumerate(weights)}
    (run / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert exposure.find_exposure(StoredRun.open(run)).clients == exposed
