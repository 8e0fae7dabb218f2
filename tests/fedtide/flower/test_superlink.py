"""`flwr run` on the app in deploy/flower, with a real SuperLink and two SuperNodes."""

import shutil
from pathlib import Path

import pytest
import tomli_w

from support import bowls, until
from support.processes import ledger
from support.superlink import Federation

APP = Path(__file__).parents[3] / "deploy" / "flower"


@pytest.mark.timeout(900)
def test_flwr_run_gives_the_bits_of_fedtide_run_across_a_restarted_node_and_a_resume(tmp_path, fedtide):
    app, requests, run = tmp_path / "trial-app", tmp_path / "requests", tmp_path / "run"
    shutil.copytree(APP, app)
    shutil.copy(bowls.__file__, app / "task.py")
    requests.mkdir()
    # The clients take turns, and SCAFFOLD's round 3 depends on what is remembered of client 0's round 1.
    tables = bowls.experiment(
        [[-1.0, 0.0], [1.0, 2.0]],
        rounds=4,
        task={"name": "task.py:make_task", "noise": 0.5, "switches": str(requests)},
        strategy={"name": "scaffold"},
        availability={"kind": "cycle", "groups": 2, "rounds_online": 1},
    )
    (app / "experiment.toml").write_text(tomli_w.dumps(tables))
    fedtide("run", app, "--out", "expected", "--processes", 1).succeeds()

    with Federation(tmp_path) as federation:
        federation.superlink()
        first = federation.supernode("partition-id=0")
        federation.supernode('client-id="1"')
        (requests / "hang-1").touch()
        flwr = federation.run(app, 'out="run" set="rounds=3"')
        until(lambda: (requests / "hanging-1").exists() or flwr.poll() is not None, 400)
        assert len(ledger(run)) == 1, federation.logs
        federation.end(first)
        federation.supernode("partition-id=0")
        (requests / "hang-1").unlink()
        flwr.wait(400)
        assert len(ledger(run)) == 3, federation.logs
        assert "Client 0 left" in federation.logs

        federation.run(app, 'out="run" resume=true').wait(400)
        assert "Finished 4 rounds of scaffold" in federation.logs

    def course(folder):
        return [[line[key] for key in ("asked", "weights", "missed", "metrics")] for line in ledger(folder)]

    assert course(run) == course(tmp_path / "expected")
    assert [line["asked"] for line in ledger(run)] == [["0"], ["1"], ["0"], ["1"]]
    for name in "model.safetensors", "averaged.safetensors":
        assert (run / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
