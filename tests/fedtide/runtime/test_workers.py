"""A simulation gives the same run in any number of processes, wherever they come from."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fedtide
from fedtide.runtime import processes
from fedtide.runtime.executors import local
from fedtide.runtime.executors.balance import Pace, assign
from fedtide_client.training.fast import stacked
from fedtide_proto.errors import FedtideError, InputError
from support.processes import ledger
from support.training import Net, mlp, points, task_of

EXPERIMENT = {"rounds": 3, "clients": {"count": 6}, "local": {"steps": 2, "batch_size": 4}}


@pytest.fixture(autouse=True)
def _forks(monkeypatch):
    """Earlier tests leave connections open and libraries imported, for which each worker would be spawned."""
    monkeypatch.setattr(local, "_can_fork", lambda: True)


def uneven(client):
    return points(client, count=5 + 7 * int(client))


def noisy():
    return Net(lambda net, x: net.body(x + torch.randn_like(x)), body=mlp(nn.BatchNorm1d(8), nn.Dropout()))


def own_loop(model, data, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    nn.functional.cross_entropy(model(data.tensors[0]), data.tensors[1]).backward()
    optimizer.step()
    return {"rows": len(data)}


def simulate(out, task, workers, resume=False, **tables):
    return fedtide.simulate(EXPERIMENT | tables, task=task, out=out, workers=workers, resume=resume)


def outcome(run):
    def without_times(pairs):
        return {key: own for key, own in pairs if key not in ("time", "seconds", "cost")}

    lines = [json.loads(json.dumps(line), object_pairs_hook=without_times) for line in ledger(run)]
    return (run / "model.safetensors").read_bytes(), lines


def workers_of(run):
    return json.loads((run / "run.json").read_text())["workers"]


def noting(path, before=lambda context: None):
    """A task that writes down which process trains each client."""

    def train(model, data, context):
        before(context)
        with path.open("a") as file:
            file.write(f"{context.round} {context.client} {os.getpid()}\n")
        return own_loop(model, data, context)

    return task_of(client_data=uneven, train=train)


def notes(path):
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()]


CASES = {
    "stacks of uneven clients": (task_of(client_data=uneven), {"local": {"epochs": 2, "batch_size": 4}}),
    "noise, evaluation and probes": (
        task_of(noisy, client_data=uneven, client_test_data=points),
        {"probes": {"every": 2}, "evaluation": {"every": 1}},
    ),
    "personal layers": (task_of(client_test_data=points), {"local": {"steps": 2, "personal": ["2.*"]}}),
    "own loop": (task_of(client_data=uneven, train=own_loop), {}),
    "shifts and compression": (
        task_of(noisy),
        {"strategy": {"name": "scaffold"}, "server": {"compression": True}},
    ),
    "secure sums": (task_of(noisy), {"privacy": {"secure_aggregation": True}}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_number_of_workers_changes_no_bit(name, tmp_path, monkeypatch):
    monkeypatch.setitem(stacked.BLOCK_VALUES, "cpu", 400)  # Several blocks.
    task, tables = CASES[name]
    own = psutil.Process()
    earlier = set(own.children())  # Such as another test's persistent DataLoader workers.
    for workers in 1, 3:
        simulate(tmp_path / str(workers), task, workers, **tables)
    assert workers_of(tmp_path / "3") == 3
    assert outcome(tmp_path / "3") == outcome(tmp_path / "1")
    assert not [child for child in set(own.children()) - earlier if child.cmdline() == own.cmdline()]


def test_workers_start_only_once_they_pay_and_a_slow_client_gets_one_to_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "FORK_SECONDS", 0.2)
    monkeypatch.setattr(processes, "cores", lambda: 2)
    simulate(tmp_path / "small", task_of(), None)
    assert workers_of(tmp_path / "small") == 1
    task = noting(tmp_path / "notes", lambda context: time.sleep(0.6 if context.client == "5" else 0.02))
    simulate(tmp_path / "slow", task, None)
    assert workers_of(tmp_path / "slow") == 2
    last = {client: process for round, client, process in notes(tmp_path / "notes") if round == 3}
    assert Counter(last.values())[last[5]] == 1


def test_no_worker_starts_for_which_memory_has_no_room(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "FORK_SECONDS", 0.01)
    monkeypatch.setattr(local, "free_bytes", lambda: 1e8)
    monkeypatch.setattr(processes, "cores", lambda: 2)
    simulate(tmp_path / "run", noting(tmp_path / "notes", lambda _: time.sleep(0.03)), None, rounds=1)
    assert workers_of(tmp_path / "run") == 1


def test_a_killed_worker_stops_the_run_which_resumes_from_its_last_round(tmp_path):
    own = os.getpid()

    def die(context):
        if context.round == 3 and os.getpid() != own:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(FedtideError, match=r"killed by SIGKILL.*--resume"):
        simulate(tmp_path / "run", noting(tmp_path / "first", die), 2)
    simulate(tmp_path / "run", noting(tmp_path / "second"), 2, resume=True)
    assert {round for round, _, _ in notes(tmp_path / "second")} == {3}
    simulate(tmp_path / "whole", noting(tmp_path / "third"), 1)
    assert outcome(tmp_path / "run")[0] == outcome(tmp_path / "whole")[0]


@pytest.mark.parametrize("kind", [ValueError, InputError])
def test_a_failure_in_a_worker_is_reported_as_one_in_this_process_is(kind, tmp_path, caplog):
    own = os.getpid()

    def fail(context):
        if context.round == 2 and os.getpid() != own:
            raise kind("no such column")

    task = noting(tmp_path / "notes", fail)
    if kind is InputError:
        with pytest.raises(InputError, match=r"^no such column$"):
            simulate(tmp_path / "run", task, 2)
    else:
        assert simulate(tmp_path / "run", task, 2).rounds == 3
        assert "in fail\n" in caplog.text
        assert "ValueError: no such column" in caplog.text


def test_a_data_set_can_read_from_a_file_that_it_keeps_open(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(range(240)))

    class Rows:
        def __len__(self):
            return 40

        def __getitem__(self, row):
            file.seek(6 * row)
            time.sleep(0.001)  # Another process would move a shared position meanwhile.
            return torch.tensor(list(file.read(6))) / 240, row % 3

    with (tmp_path / "rows").open("rb", buffering=0) as file:
        for workers in 1, 2:
            simulate(tmp_path / str(workers), task_of(noisy, client_data=lambda _: Rows()), workers)
    assert outcome(tmp_path / "2") == outcome(tmp_path / "1")


def test_each_turn_of_dp_sgd_is_in_its_clients_account_once(tmp_path):
    privacy = {"unit": "example", "epsilon": 8.0, "delta": 1e-3, "clip": 1.0}
    task = task_of(client_data=lambda _: TensorDataset(torch.zeros(20, 6), torch.zeros(20).long()))
    results = [simulate(tmp_path / str(workers), task, workers, privacy=privacy) for workers in (1, 3)]
    accounts = list((tmp_path / "3" / "privacy-accounts").glob("*.jsonl"))
    turns = [[json.loads(line)["round"] for line in path.read_text().splitlines()] for path in accounts]
    assert turns == [[1, 2, 3]] * 6
    assert results[1].privacy["epsilon"] == results[0].privacy["epsilon"]


def test_a_task_that_cannot_reach_a_new_interpreter_trains_in_this_process(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(local, "_can_fork", lambda: False)
    lock = threading.Lock()
    with caplog.at_level(logging.WARNING):
        simulate(tmp_path, replace(task_of(), client_data=lambda client: lock and points(client)), 2)
    assert workers_of(tmp_path) == 1
    assert "cannot pickle" in caplog.text


TASK = """
import os, torch, fedtide

class Noisy(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))

def data(client):
    with open("loads", "a") as file:
        file.write(f"{client} {os.getpid()}\\n")
    return torch.utils.data.TensorDataset(torch.randn(9, 6), torch.arange(9) % 3)

def make():
    return fedtide.Task(model=lambda: Noisy(6, 3), loss=torch.nn.CrossEntropyLoss(), client_data=data)
"""


def test_a_script_without_a_guard_gives_its_own_classes_to_spawned_workers(tmp_path):
    script = f"""{TASK}
import socket
listener = socket.create_server(("127.0.0.1", 0))
connection = socket.create_connection(listener.getsockname())  # As in a notebook, which rules out a fork.
for workers in 1, 2:
    fedtide.simulate({EXPERIMENT}, task=make(), out=str(workers), workers=workers)
"""
    (tmp_path / "script.py").write_text(script)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert len({process for _, process in notes(tmp_path / "loads")}) == 2
    assert outcome(tmp_path / "2") == outcome(tmp_path / "1")


def test_torchrun_ranks_give_one_processs_bits_and_each_loads_its_own_clients(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "own.toml").write_text('rounds = 3\nclients.count = 6\ntask.name = "task.py:make"')
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *meeting, "-m", "fedtide", "simulate", "own.toml", "--out", "two"], check=True)
    assert workers_of(tmp_path / "two") == 2
    loads = Counter(process for _, process in notes(tmp_path / "loads"))
    assert len(loads) == 2
    assert max(loads.values()) < 6
    fedtide.simulate("own.toml", out="one", workers=1)
    assert outcome(tmp_path / "two") == outcome(tmp_path / "one")


def test_processes_take_the_gpus_in_turn_unless_one_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert [processes.device_of("auto", number) for number in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]
    assert [processes.device_of(name, 1) for name in ("cuda:0", "cpu")] == ["cuda:0", "cpu"]


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 15)), min_size=1), st.integers(4, 9))
def test_no_worker_gets_much_more_than_its_share(clients, workers):
    costs, holders = zip(*clients, strict=True)
    shares = assign(costs, holders, workers).values()
    assert sorted(n for share in shares for n in share) == list(range(len(costs)))
    longest = max(sum(costs[n] for n in share) for share in shares)
    assert longest <= 1.05 * (sum(costs) / workers + max(costs) * (1 - 1 / workers)) + 1e-9


def test_clients_stay_where_their_data_is_unless_that_leaves_a_worker_idle():
    assert assign([1] * 4, [2, 2, 1, 1], 2) == {1: [0, 1], 0: [2, 3]}
    assert assign([1] * 4, [1] * 4, 2) == {0: [0, 1], 1: [2, 3]}


def test_only_a_clear_difference_in_pace_counts():
    pace = Pace()
    for client, seconds in zip("abcd", (1.0, 1.2, 0.9, 4.4), strict=True):
        pace.note([client], 1, seconds)
    assert pace.factors("abcde") == pytest.approx([1, 1, 1, 4, 1])
