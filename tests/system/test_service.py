"""What a run needs to go on for weeks without anybody at its terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support import bowls, until
from support.wire import make_certs

CENTRES = [[0.0], [4.0]]
ENDLESS = 10**8


def test_sighup_saves_a_run_that_is_in_the_middle_of_a_round_and_nothing_ends(fedtide, tmp_path):
    server = {"checkpoint_every": ENDLESS, "deadline": 1000}
    path = bowls.write(tmp_path, CENTRES, ENDLESS, {"switches": str(tmp_path)}, server=server)
    server, client = fedtide.server(path), fedtide.client(path, "0-1")
    until(lambda: len(fedtide.ledger()) > 3)
    (tmp_path / "hang-1").touch()
    until((tmp_path / "hanging-1").exists)
    for process in server, client:
        process.signal(signal.SIGHUP)
    server.says("Saved a checkpoint")
    saved = len(fedtide.ledger())
    (tmp_path / "hang-1").unlink()
    until(lambda: len(fedtide.ledger()) > saved + 3)
    server.kill()
    resumed = fedtide.server(path, "--resume", "--set", f"rounds={saved + 1}")
    assert f"Resuming after round {saved} of" in resumed.succeeds()
    client.succeeds()


@pytest.mark.parametrize(("command", "output"), [("simulate", "pipe"), ("run", "terminal")])
def test_a_run_finishes_when_its_output_is_closed(fedtide, tmp_path, command, output):
    task = tmp_path / "task.py"
    task.write_text(
        f"import sys\nsys.path.append({str(Path(bowls.__file__).parent)!r})\n"
        "import bowls, dataclasses\n"
        "def make_task(centres, switches):\n"
        "    task = bowls.make_task(centres, switches=bowls.Path(switches))\n"
        "    return dataclasses.replace(task, loss=lambda *pair: print('a line') or task.loss(*pair))\n"
    )
    options = {"name": f"{task}:make_task", "switches": str(tmp_path)}
    path = bowls.write(tmp_path, CENTRES, 30, options, local={"engine": "single"})
    (tmp_path / "hang-1").touch()
    ours, theirs = pty.openpty() if output == "terminal" else os.pipe()
    # As a shell does, this makes the terminal the session's own, so that closing it sends SIGHUP.
    setsid = ["setsid", "--ctty"] if output == "terminal" else []
    arguments = [*setsid, sys.executable, "-m", "fedtide", command, path, "--out", tmp_path / "run"]
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            os.close(theirs)
            until(lambda: (tmp_path / "hanging-1").exists() or process.poll() is not None)
            os.close(ours)
            (tmp_path / "hang-1").unlink()
            assert process.wait(200) == 0
        finally:
            process.kill()
    assert [len(line["weights"]) for line in fedtide.ledger()] == [2] * 30


def json_lines(process):
    lines = [json.loads(line) for line in process.output.splitlines()]
    for line in lines:
        assert abs(datetime.fromisoformat(line["time"]) - datetime.now(UTC)) < timedelta(hours=1)
    return lines


def test_every_line_of_a_json_log_is_an_object_also_from_the_client_processes(fedtide, tmp_path):
    path = bowls.write(tmp_path, CENTRES, 3, {"switches": str(tmp_path)}, server={"patience": 0})
    (tmp_path / "fail-1").touch()
    run = fedtide("run", path, "--out", "run", "--log-format", "json")
    run.ends_incomplete()
    *lines, result, error = json_lines(run)
    assert any("RuntimeError: a secret row" in line.get("traceback", "") for line in lines)
    assert any("2 more failures" in line["message"] for line in lines)
    assert [line["metrics"] for line in lines if line.get("round") == 3] == [fedtide.ledger()[-1]["metrics"]]
    assert result["verdict"] == "incomplete"
    assert (error["level"], error["exit_status"]) == ("error", 3)


@pytest.mark.parametrize("command", [["simulate"], ["server"], ["client", "--id", "0"]])
def test_bad_input_is_a_line_of_json_too(fedtide, command):
    process = fedtide(*command, 'no"\nfile.toml', "--log-format", "json")
    process.refuses()
    [line] = json_lines(process)
    assert line["exit_status"] == 2


def test_a_site_that_was_added_later_waits_for_its_server_like_any_other(fedtide, tmp_path):
    """Its experiment file does not list it, and exit status 2 would keep systemd from restarting it."""
    certs = make_certs(tmp_path / "certs", "1")
    path = bowls.write(tmp_path, CENTRES, clients={"count": 1})
    client = fedtide.client(path, "1", "--certs", certs / "clients/1", "--give-up-after", "4")
    assert client.wait() == 1
    assert "No server has answered" in client.output
