"""Whatever happens to a process, the run can be resumed and its result is what its ledger says."""

import os
import random
import signal
import time

import numpy as np
import pytest

import fedtide as api
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.initial_model import initial_model
from fedtide_client.training.trainer import Trainer
from support import bowls, until
from support.methods import METHODS
from support.proxy import Proxy

CENTRES = [[float(n), float(-n * n)] for n in range(6)]
ENDLESS = 10**8


def write(folder, strategy, **tables):
    return bowls.write(
        folder,
        CENTRES,
        ENDLESS,
        task={"noise": 1.0, "curvatures": [1.0, 0.5, 2.0, 1.0, 0.7, 1.3], "sizes": [3, 9, 5, 8, 4, 6]},
        clients={"per_round": 2, "target": "examples"},
        availability={"kind": "cycle", "groups": 2, "rounds_online": 3, "lost": 0.1},
        local={"lr": 0.01},
        strategy=strategy,
        evaluation={"every": 5},
        **tables,
    )


@pytest.mark.parametrize("name", METHODS)
def test_a_killed_server_resumes_to_the_bits_of_an_unbroken_simulation(fedtide, tmp_path, name):
    path = write(tmp_path, METHODS[name], server={"checkpoint_every": 7})
    clients = [fedtide.client(path, ids) for ids in ("0,3-5", "1-2")]
    server = fedtide.server(path)
    until(lambda: len(fedtide.ledger()) > 15 or not server.running)
    server.kill()
    # What a kill in the middle of a ledger line and of a checkpoint leaves behind.
    with (tmp_path / "run/rounds.jsonl").open("a") as ledger:
        ledger.write('{"round":99999,"ask')
    (scratch := tmp_path / "run/checkpoint/.latest.safetensors.part").mkdir(exist_ok=True)
    (scratch / ".tmp123").write_bytes(b"half")

    rounds = len(fedtide.ledger()) + 10
    fedtide.server(path, "--resume", "--set", f"rounds={rounds}").succeeds()
    for client in clients:
        client.succeeds()
    assert not scratch.exists()
    api.simulate(path, overrides={"rounds": rounds, "local.engine": "single"}, out=tmp_path / "unbroken")
    for file in "model.safetensors", "averaged.safetensors":
        assert (tmp_path / "run" / file).read_bytes() == (tmp_path / "unbroken" / file).read_bytes()
    for key in "round", "asked", "weights", "missed", "online", "offline", "metrics", "examples":
        resumed, unbroken = ([line.get(key) for line in fedtide.ledger(out)] for out in ("run", "unbroken"))
        assert resumed == unbroken


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_checkpoints_the_very_last_round(fedtide, tmp_path, number):
    path = write(tmp_path, METHODS["fedavg"])
    client, server = fedtide.client(path, "0-5"), fedtide.server(path)
    until(lambda: len(fedtide.ledger()) > 3)
    server.signal(number)
    assert server.wait() == 128 + number
    done = len(fedtide.ledger())
    assert f"Stopped after round {done}." in server.output
    assert "Traceback" not in server.output
    assert (
        f"after round {done} of" in fedtide.server(path, "--resume", "--set", f"rounds={done + 1}").succeeds()
    )
    client.succeeds()


def test_a_second_server_on_the_same_directory_is_refused(fedtide, tmp_path):
    path = write(tmp_path, METHODS["fedavg"])
    fedtide.server(path).says("Objective")
    fedtide("simulate", path, "--out", "run", "--resume").refuses("Another Fedtide process")


def replay(path, ledger):
    """The model of a run without faults in which the same clients are reachable and the same ones reply."""
    prepared = Prepared.of(load_experiment(path))
    task, algorithm = prepared.task.source, prepared.algorithm
    trainer = Trainer(task, seed=0)
    state = algorithm.init(initial_model(task, 0, None)[1])
    sizes = np.array([trainer.examples(str(n)) for n in range(len(CENTRES))])
    online = set()
    for line in ledger:
        online = online - set(line["offline"]) | set(line["online"])
        plan = algorithm.plan(
            state, np.array([str(n) in online for n in range(len(sizes))]), sizes / sizes.sum()
        )
        assert [str(n) for n in plan.asked] == line["asked"]
        updates = trainer.train(state.model, plan.work, list(line["weights"]))
        state = algorithm.commit(
            state, plan, dict(zip(map(int, line["weights"]), updates, strict=True))
        ).state
    return state.model.parameters.tolist(), state.average.parameters.tolist()


@pytest.mark.timeout(3600)
def test_a_run_survives_random_faults(fedtide, tmp_path):
    """FEDTIDE_FAULTS=200 makes it the long form."""
    chance = random.Random(0)
    path = write(
        tmp_path, METHODS["auto"], server={"checkpoint_every": 11, "deadline": 0.5, "late_updates": False}
    )

    def make_progress():
        """Past a checkpoint. A resume first cuts the ledger back, so this counts from its shortest."""
        lengths = []
        until(lambda: lengths.append(len(fedtide.ledger())) or lengths[-1] > min(lengths) + 12)

    with Proxy(fedtide.address) as proxy:

        def start(who, *more):
            if who == "server":
                return fedtide.server(path, "--resume-or-start", *more)
            return fedtide("client", path, "--server", proxy.address, "--id", who)

        running = {who: start(who) for who in ("server", "0,3", "1,4", "2,5")}
        make_progress()
        for _ in range(int(os.environ.get("FEDTIDE_FAULTS", "12"))):
            fault = chance.choice(["kill", "kill", "pause", "cut"])
            who = chance.choice(["server", *running])
            assert all(process.running for process in running.values()), [p.output for p in running.values()]
            if fault == "kill":
                running[who].kill()
                running[who] = start(who)
            elif fault == "pause":
                running[who].signal(signal.SIGSTOP)
                time.sleep(chance.uniform(0, 1))
                running[who].signal(signal.SIGCONT)
            else:
                proxy.cut()
            # Half the faults strike while the run is still recovering from the last.
            if chance.random() < 0.5:
                make_progress()
        make_progress()
        # A later kill can undo the misses so far, and the replay below should meet at least one.
        running["0,3"].signal(signal.SIGSTOP)
        late = until(lambda: [line for line in fedtide.ledger() if "deadline" in line["missed"].values()])
        running["0,3"].signal(signal.SIGCONT)
        until(lambda: len(fedtide.ledger()) > late[0]["round"] + 12)
        running["server"].kill()
        rounds = len(fedtide.ledger()) + 20
        running["server"] = start("server", "--set", f"rounds={rounds}")
        running["server"].succeeds()

    lines = fedtide.ledger()
    assert [line["round"] for line in lines] == list(range(1, rounds + 1))
    assert (bowls.point(tmp_path / "run"), bowls.point(tmp_path / "run", "averaged")) == replay(path, lines)
