"""The commands, as a user meets them."""

import os
import pty
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import fedtide as api
from support import bowls

SHORT = "--set", "rounds=12", "--set", "availability.rounds_online=1"


def test_the_number_of_processes_changes_no_bit(fedtide, tmp_path):
    output = fedtide("run", "demo", *SHORT, "--processes", "1", "--out", "one").succeeds()
    assert "Finished 12 rounds of auto" in output
    assert "Objective" in output
    clients = [fedtide.client("demo", ids, *SHORT) for ids in ("19,0,7", "1-6", "8-18")]
    for client in clients:
        client.says("Waiting for the server")
    fedtide.server("demo", *SHORT, out="three").succeeds()
    assert [client.wait() for client in clients] == [0, 0, 0]
    assert (tmp_path / "one/model.safetensors").read_bytes() == (
        tmp_path / "three/model.safetensors"
    ).read_bytes()

    simulated = api.simulate(
        "demo", overrides={"rounds": 12, "availability.rounds_online": 1}, out=tmp_path / "simulated"
    )
    networked = load_file(tmp_path / "one/model.safetensors")
    for name, tensor in simulated.state_dict().items():
        assert tensor.numpy() == pytest.approx(networked[name].numpy(), abs=1e-5)


def test_the_model_goes_to_a_process_once_a_round(fedtide):
    client = fedtide.client("demo", "0-19")
    fedtide.server("demo", *SHORT).succeeds()
    client.succeeds()
    model = 4 * (64 * 64 + 64 + 64 * 10 + 10)
    line = fedtide.ledger()[-1]
    assert len(line["asked"]) == 4
    assert model < line["bytes"]["sent"] < 1.2 * model
    assert 4 * model < line["bytes"]["received"] < 4.2 * model


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["simulate", "demo", "--set", "local.step=3"], ["local.step", "'steps'"]),
        (["simulate", "demo", "--set", "clients.per_round=21"], ["per_round", "20 clients"]),
        (["simulate", "dem"], ["'demo'"]),
        (["simulate", "fashion-cycle", "--set", "task.data_dir=nowhere"], ["nowhere"]),
        (["simulate", "demo", "--resume", "--out", "nothing"], ["no run to resume"]),
        (["server", "fashion-cycle", "--listen", "0", "--set", "task.data_dir=nowhere"], ["nowhere"]),
        (["client", "fashion-cycle", "--id", "0", "--set", "task.data_dir=nowhere"], ["nowhere"]),
        (["client", "demo", "--id", "20"], ["'20'", "0 to 19"]),
        (["client", "demo", "--id", "1-3,2"], ["2 is named twice"]),
        (["client", "demo", "--id", "1", "--server", "somewhere"], ["HOST:PORT"]),
        (["client", "demo", "--id", "1", "--online", "late"], ["22:00-06:00"]),
        (["run", "demo", "--processes", "21"], ["--processes"]),
    ],
)
def test_bad_input_gets_its_cause_and_no_traceback(fedtide, arguments, words):
    fedtide(*arguments).refuses(*words)


def test_a_busy_port_is_named(fedtide):
    host, port = fedtide.address.split(":")
    with socket.create_server((host, int(port))):
        fedtide.server("demo").refuses(fedtide.address, "in use", "--listen")
        fedtide("simulate", "demo", "--metrics", port).refuses(fedtide.address, "--metrics")


def test_a_client_that_differs_from_its_server_is_refused(fedtide):
    server = fedtide.server("demo")
    fedtide.client("demo", "0", "--set", "task.model=linear").refuses("model differs", "[10, 64]")
    fedtide.client("demo", "0", "--set", "seed=1").refuses("seed = 1")
    fedtide.client("demo", "25", "--set", "clients.count=30").refuses("no client 25")
    assert server.running


def test_an_exception_in_a_task_shows_the_users_frames_first(fedtide, tmp_path):
    (tmp_path / "task.py").write_text("def make_task():\n    return 1 / 0\n")
    (tmp_path / "own.toml").write_text('rounds = 1\ntask.name = "task.py:make_task"\nclients.count = 1\n')
    process = fedtide("simulate", "own.toml")
    assert process.wait() == 1
    assert 'task.py", line 2, in make_task' in process.output.splitlines()[1]
    assert "ZeroDivisionError" in process.output


def test_divergence_ends_server_and_clients_and_keeps_a_finite_model(fedtide, tmp_path):
    path = bowls.write(tmp_path, [[1.0], [2.0]], 5000, local={"lr": 30})
    server, client = fedtide.server(path), fedtide.client(path, "0-1")
    assert server.wait() == client.wait() == 1
    assert "too large a step (local.lr = 30)" in server.output
    assert "diverged" in client.output
    assert abs(bowls.point(tmp_path / "run")[0]) < 1e160


def test_help_shows_defaults_plainly(fedtide):
    output = " ".join(fedtide("server", "--help").succeeds().split())
    assert " [default: 127.0.0.1:7600]" in output
    assert "\\[" not in output


def test_help_imports_nothing_heavy():
    script = "import sys, fedtide.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert not {"torch", "flwr", "numpy", "pydantic", "grpc"} & set(modules.split())


def test_a_terminal_gets_a_live_bar_in_place_of_lines(tmp_path):
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "fedtide",
        "simulate",
        bowls.write(tmp_path, [[1.0]]),
        "--out",
        tmp_path / "run",
    ]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "10/10" in shown
    assert "Round 10/10:" not in shown
