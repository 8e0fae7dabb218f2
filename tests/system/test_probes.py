import pytest

from fedtide import simulate
from support import bowls
from support.processes import ledger

CENTRES = [[1.0, 0.0], [0.0, 2.0], [-1.0, 0.0], [3.0, 3.0]]
SLOW_TASK = '''
import time
from dataclasses import replace

from support.bowls import make_task as bowls

def make_task(centres):
    """Only a probe takes all of a client's 9 rows at once. Then client 2 fails, and 3 is slow."""
    task = bowls(centres, sizes=[9] * 4)

    def loss(x, target):
        if len(target) == 9 and target[0, 0] == 2:
            raise RuntimeError("a secret row")
        if len(target) == 9 and target[0, 0] == 3:
            time.sleep(4)
        return task.loss(x, target)

    return replace(task, loss=loss)
'''


def test_probes_over_grpc_read_what_simulated_ones_do(fedtide, tmp_path):
    tables = {"rounds": 4, "task": {"noise": 1.0}, "clients": {"per_round": 2}, "probes": {"every": 2}}
    file = bowls.write(tmp_path, CENTRES, local={"engine": "single"}, **tables)
    server, clients = fedtide.server(file), [fedtide.client(file, ids) for ids in ("0-1", "2-3")]
    simulate(file, out=tmp_path / "simulated")
    simulate(file, out=tmp_path / "plain", overrides={"probes.every": 0})
    for process in server, *clients:
        process.succeeds()
    real, simulated = (
        [record["probe"] | {"cost": None} for record in ledger(tmp_path / run) if "probe" in record]
        for run in ("run", "simulated")
    )
    assert [probe["answered"] for probe in real] == [4, 4, 4]
    assert real == simulated
    assert bowls.point(tmp_path / "run") == bowls.point(tmp_path / "plain")


def test_a_failed_and_a_late_probe_cost_no_turn(fedtide, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TASK)
    task = {"name": "slow.py:make_task"}
    file = bowls.write(tmp_path, CENTRES, rounds=1, task=task, probes={"every": 5, "deadline": 3})
    server, clients = fedtide.server(file), [fedtide.client(file, ids) for ids in ("0-2", "3")]
    for process in server, *clients:
        process.succeeds()
    [record] = fedtide.ledger()
    assert record["missed"] == {}
    assert record["probe"]["missing"] == {"failed": 1, "late": 1}
    assert record["probe"]["smoothness"] == pytest.approx(1)
    # The server waited for the slow process to be free, which the next round's orders would need.
    assert record["seconds"]["probe"] >= 4
    assert "secret" not in server.output
