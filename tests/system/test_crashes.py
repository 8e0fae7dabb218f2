"""Whatever happens to a process, the run can be resumed and its result is what its ledger says."""

import os
import random
import re
import signal
import time
import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import fedtide as api
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.method import within_budget
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.initial_model import initial_model
from fedtide_server.ledger.record import brief
from fedtide_server.target import target_weights
from fedtide_strategies.round import Base
from support import bowls, until
from support.methods import METHODS
from support.proxy import Proxy
from support.training import trainer_of

CENTRES = [[float(n), float(-n * n)] for n in range(6)]
ENDLESS = 10**8
FAULTS = int(os.environ.get("FEDTIDE_FAULTS", "12"))
IDS = [str(n) for n in range(10)]
"""The experiment file has the first seven."""
CHECKPOINT_EVERY = 11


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


class Fleet:
    """A server and its client processes, with a method for each kind of fault."""

    def __init__(self, fedtide, path, proxy, chance):
        self.fedtide, self.path, self.proxy, self.chance = fedtide, path, proxy, chance
        self.members = set(IDS[:7])
        self.roster_changes = 0
        self.servers = []
        self.clients = {}
        self.kept = []
        """The length and the checksum of each start of the ledger that a checkpoint has covered."""

    def start_server(self, *more):
        self.servers.append(self.fedtide.server(self.path, "--resume-or-start", *more))

    def start_client(self, ids):
        everybody = "--set", f"clients.count={len(IDS)}"
        self.clients[ids] = self.fedtide(
            "client", self.path, "--server", self.proxy.address, "--id", ids, *everybody
        )

    def supervise(self):
        """A client process may end by itself only because it was removed."""
        assert self.servers[-1].running, self.servers[-1].output
        for ids in "0,3", "1,4", "2,5", *IDS[6:]:
            if (process := self.clients.get(ids)) and not process.running:
                assert "no longer on the roster" in self.clients.pop(ids).succeeds()
            if ids not in self.clients and self.members & set(ids.split(",")):
                self.start_client(ids)

    def ledger_bytes(self):
        return (self.fedtide.folder / "run/rounds.jsonl").read_bytes()

    def await_rounds(self, count):
        """A resume first cuts the ledger back, so this counts from its shortest."""
        lengths = []

        def enough():
            self.supervise()
            lengths.append(self.ledger_bytes().count(b"\n"))
            return lengths[-1] >= min(lengths) + count

        until(enough)

    def end_server(self, number):
        self.servers[-1].signal(number)
        self.servers[-1].wait()
        lines = self.ledger_bytes().splitlines(keepends=True)
        covered = b"".join(lines[: max(0, len(lines) - 1) // CHECKPOINT_EVERY * CHECKPOINT_EVERY])
        self.kept.append((len(covered), zlib.crc32(covered)))

    def kill_server(self):
        self.end_server(signal.SIGKILL)
        self.start_server()

    def stop_server(self):
        self.end_server(signal.SIGTERM)
        self.start_server()

    def hang_up_on_server(self):
        self.servers[-1].says("Listening")
        self.servers[-1].signal(signal.SIGHUP)

    def kill_client(self):
        self.clients.pop(self.chance.choice(sorted(self.clients))).kill()

    def freeze(self):
        process = self.chance.choice([self.servers[-1], *self.clients.values()])
        process.signal(signal.SIGSTOP)
        time.sleep(self.chance.uniform(0, 1))
        process.signal(signal.SIGCONT)

    def slow_down_client(self):
        switch = self.fedtide.folder / f"hang-{self.chance.choice(sorted(self.members))}"
        switch.touch()
        time.sleep(self.chance.uniform(0, 1))
        switch.unlink()

    def make_client_miss_its_round(self):
        id, folder = min(self.members), self.fedtide.folder
        (folder / f"hanging-{id}").unlink(missing_ok=True)
        (folder / f"hang-{id}").touch()
        until((folder / f"hanging-{id}").exists)
        until(lambda: is_behind(id, self.fedtide.ledger()))
        (folder / f"hang-{id}").unlink()

    def cut_connections(self):
        self.proxy.cut()

    def change_roster(self, id=None):
        id = id or self.chance.choice([id for id in IDS if id not in self.members or len(self.members) > 4])
        self.fedtide("roster", "remove" if id in self.members else "add", "run", "--id", id).succeeds()
        self.members ^= {id}
        self.roster_changes += 1

    def change_roster_while_server_is_down(self):
        self.end_server(signal.SIGKILL)
        for _ in range(self.chance.randint(1, 3)):
            self.change_roster()
        self.start_server()

    FAULTS = (
        *(kill_server, kill_server, stop_server, hang_up_on_server, kill_client, kill_client, freeze),
        *(
            slow_down_client,
            cut_connections,
            change_roster,
            change_roster,
            change_roster_while_server_is_down,
        ),
    )


def is_behind(id, ledger):
    """Whether the round that last asked for the client's update has ended without it."""
    for line in reversed(ledger):
        if id in line["asked"] or id in line["weights"]:
            return id not in line["weights"] and line["missed"].get(id, "deadline") == "deadline"
    return False


def replay(path, ledger, resumes):
    """The state and the members of a run without faults, in which the same updates count in the same rounds.

    It fails if a line counts an update that no open request explains, or if a request vanishes other than by
    a resume or a removal.
    """
    prepared = Prepared.of(load_experiment(path))
    task, algorithm = prepared.task.source, prepared.algorithm
    trainer = trainer_of(task)
    layout, model = initial_model(task, 0, None)[:2]
    algorithm = within_budget(algorithm, layout, prepared.experiment)
    state = replace(algorithm.init(model), as_declared=False)
    ids, removed, online, examples, requests = IDS[:7], set(), set(), {}, {}
    for line in ledger:
        if state.round in resumes:
            requests.clear()
        changes = line.get("changes", {})
        for id in changes.get("added", []) + changes.get("removed", []):
            if id not in ids:
                ids, state = [*ids, id], algorithm.grow(state, 1)
                algorithm = replace(algorithm, clients=len(ids))
            # A member that is added was removed just before.
            elif id not in removed or id in changes.get("removed", ()):
                state = algorithm.forget(state, ids.index(id))
                requests.pop(id, None)
        removed = removed - set(changes.get("added", ())) | set(changes.get("removed", ()))
        algorithm = replace(algorithm, excluded=len(removed))
        online = online - set(line["offline"]) | set(line["online"])
        assert not online & removed
        examples |= line.get("examples", {})
        target = target_weights(
            "examples", np.array([examples.get(id, 0.0) for id in ids], float), np.isin(ids, list(removed))
        )

        # The ledger does not say which open requests are overdue, and so hold no place in the cohort.
        for at_work in range(len(requests), -1, -1):
            plan = algorithm.plan(
                state, np.isin(ids, list(online)), target, [*map(ids.index, requests)], at_work
            )
            if len(plan.asked) == len(line["asked"]):
                break
        assert [ids[n] for n in plan.asked] == line["asked"], line
        sent = state.model if plan.parameters is None else state.model._replace(parameters=plan.parameters)
        requests |= dict.fromkeys(line["asked"], (line["round"], sent, plan.work))
        answered = {id: requests.pop(id) for id in (*line["weights"], *line["missed"])}
        updates, late = {}, {}
        for id in line.get("norms", ()):
            asked_in, model, work = answered[id]
            [updates[ids.index(id)]] = trainer.train(model, work, [id])
            if asked_in < line["round"]:
                late[ids.index(id)] = Base(asked_in, model.parameters)
        result = algorithm.commit(state, plan, updates, late=late)
        assert {ids[n]: weight for n, weight in result.weights.items()} == line["weights"], line
        assert {ids[n]: rounds for n, rounds in result.staleness.items()} == line.get("staleness", {}), line
        # The model contracts to the same bits in the end, so a wrong step must be caught in its round.
        assert brief(result.notes.update_norm) == line["update_norm"], line
        assert {ids[n]: brief(report.norm) for n, report in result.reports.items()} == line.get(
            "norms", {}
        ), line
        state = result.state
    return state, set(ids) - removed


@pytest.mark.timeout(400 + 10 * FAULTS)
@pytest.mark.parametrize(
    "waiting", [{}, {"buffer": 2}, {"late_updates": False}], ids=["late", "buffered", "deadline"]
)
def test_a_run_survives_random_faults(fedtide, tmp_path, waiting):
    """FEDTIDE_FAULTS=1000 makes it the long form, and -s shows what happened."""
    chance = random.Random(0)
    path = bowls.write(
        tmp_path,
        [[float(n), float(n * n % 7)] for n in range(len(IDS))],
        ENDLESS,
        task={"noise": 1.0, "sizes": [3 + 5 * n % 7 for n in range(len(IDS))], "switches": str(tmp_path)},
        clients={"count": 7, "per_round": 3, "target": "examples"},
        availability={"kind": "cycle", "groups": 2, "rounds_online": 3, "lost": 0.1},
        local={"lr": 0.01},
        strategy=METHODS["auto"],
        evaluation={"every": 5},
        # A round in which everybody at work hangs lasts for the whole patience.
        server={"checkpoint_every": CHECKPOINT_EVERY, "deadline": 0.1, "patience": 10, **waiting},
    )
    with Proxy(fedtide.address) as proxy:
        fleet = Fleet(fedtide, path, proxy, chance)
        fleet.start_server()
        fleet.servers[0].says("Objective")
        fleet.change_roster("6")  # From round 1 on, the fleet is then not the one that the file declares.
        fleet.await_rounds(12)
        faults = []
        for _ in range(FAULTS):
            faults = faults or chance.sample(Fleet.FAULTS, len(Fleet.FAULTS))
            faults.pop()(fleet)
            fleet.supervise()
            # Half the faults strike while the run is still recovering from the last.
            if chance.random() < 0.5:
                fleet.await_rounds(12)

        # A later kill can undo the slow replies so far, and the replay should meet at least one.
        if "buffer" not in waiting:
            fleet.await_rounds(12)
            fleet.make_client_miss_its_round()
        fleet.await_rounds(24)
        fleet.end_server(signal.SIGKILL)
        rounds = len(fedtide.ledger()) + 20
        fleet.start_server("--set", f"rounds={rounds}")
        assert fleet.servers[-1].wait() in (0, 3), fleet.servers[-1].output

    lines, written = fedtide.ledger(), fleet.ledger_bytes()
    assert [line["round"] for line in lines] == list(range(1, rounds + 1))
    assert all(zlib.crc32(written[:length]) == checksum for length, checksum in fleet.kept)
    logs = "".join(server.output for server in fleet.servers)
    assert "Traceback" not in logs
    state, members = replay(path, lines, set(map(int, re.findall(r"Resuming after round (\d+)", logs))))
    assert members == fleet.members
    assert bowls.point(tmp_path / "run") == state.model.parameters.tolist()
    assert bowls.point(tmp_path / "run", "averaged") == state.average.parameters.tolist()
    late_updates = sum(len(line.get("staleness", ())) for line in lines)
    misses = Counter(reason for line in lines for reason in line["missed"].values())
    assert late_updates if waiting.get("late_updates", True) else misses["deadline"]
    print(f"\n{FAULTS:,} faults, {len(fleet.servers):,} servers, {fleet.roster_changes:,} roster changes")
    updates = sum(len(line["weights"]) for line in lines)
    print(f"{rounds:,} rounds, {updates:,} updates, {late_updates:,} of them late; missed: {dict(misses)}")
