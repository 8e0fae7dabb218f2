"""How client processes start and end."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import fedtide as api
from fedtide.runtime import processes
from support import bowls, until

THREE = [[0.0], [1.0], [5.0]]

NOTING_TASK = """
import os
from pathlib import Path
from support.bowls import make_task as bowls

def make_task(centres):
    Path(__file__).with_name(f"notes-{os.getpid()}").write_text(os.environ.get("OPENBLAS_NUM_THREADS", ""))
    return bowls(centres)
"""


def endless_run(fedtide):
    """The run, its launcher and its client processes."""
    run = fedtide("run", bowls.write(fedtide.folder, THREE, 10**8), "--out", "run", "--processes", 3)
    until(lambda: fedtide.ledger() or not run.running)
    [launcher] = (p for p in psutil.Process(run.pid).children() if "fedtide.cli.child" in p.cmdline())
    clients = launcher.children()
    assert len(clients) == 3
    return run, launcher, clients


def have_ended(family):
    try:
        return all(process.status() == psutil.STATUS_ZOMBIE for process in family if process.is_running())
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_run_leaves_no_process_behind(fedtide, number):
    run, launcher, clients = endless_run(fedtide)
    os.killpg(run.pid, number)
    run.wait()
    until(lambda: have_ended([launcher, *clients]))
    assert "Traceback" not in run.output


@pytest.mark.parametrize("victim", ["client", "launcher"])
def test_a_process_that_dies_stops_the_run_and_the_others(fedtide, victim):
    run, launcher, clients = endless_run(fedtide)
    (launcher if victim == "launcher" else clients[1]).kill()
    assert run.wait() == 1
    assert "A client process ended" in run.output
    until(lambda: have_ended([launcher, *clients]))


def test_clients_get_the_experiments_threads(fedtide, tmp_path):
    (tmp_path / "task.py").write_text(NOTING_TASK)
    path = bowls.write(tmp_path, THREE, 2, task={"name": "task.py:make_task"}, local={"threads": 2})
    run = fedtide("run", path, "--processes", 2)
    run.succeeds()
    (tmp_path / f"notes-{run.pid}").unlink()
    assert [notes.read_text() for notes in tmp_path.glob("notes-*")] == ["2", "2"]


def test_without_fork_each_process_starts_anew_and_gives_the_same_bits(tmp_path, monkeypatch):
    experiment = bowls.experiment(THREE, task={"noise": 1.0})
    api.run(experiment, out=tmp_path / "forked", processes=2)
    monkeypatch.setattr(processes, "FORKS", False)
    api.run(experiment, out=tmp_path / "fresh", processes=2)
    assert bowls.point(tmp_path / "fresh") == bowls.point(tmp_path / "forked")


def test_nothing_that_a_fork_would_break_has_started_before_it():
    script = """
import os, torch
from fedtide.cli import child
torch._C._cuda_getDeviceCount = torch.cuda.is_available = torch.cuda.init = None
child.preload()
print(len(os.listdir("/proc/self/task")))
"""
    one = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | one) == b"1\n"


def test_a_device_trains_without_the_packages_for_tables_and_reports(fedtide):
    short = "demo", "--set", "rounds=4", "--set", "availability.kind=always"
    server = fedtide.server(*short)
    command = "client", *short, "--id", "0-19", "--server", fedtide.address, "--metrics", "0", "--linger", "0"
    client = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "fedtide", *command], capture_output=True, text=True
    )
    assert client.returncode == 0, client.stderr[-2000:]
    server.succeeds()
    imported = {line.rpartition("|")[2].strip() for line in client.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"plotly", "pyarrow", "pandas", "sklearn", "scipy"}


def test_a_client_without_examples_connects_and_is_left_out_by_name(fedtide, tmp_path):
    path = bowls.write(tmp_path, THREE, task={"sizes": [4, 0, 4]})
    clients = [fedtide.client(path, ids) for ids in ("0,2", "1")]
    assert "Client 1 has no training examples" in fedtide.server(path).ends_incomplete()
    for client in clients:
        client.succeeds()
