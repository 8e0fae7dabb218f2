"""What can be checked of Windows on another platform, with the stand-in of support/windows."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import bowls, sites, until

WINDOWS = Path(bowls.__file__).parent / "windows"
PRIVATE = {"unit": "example", "epsilon": 8, "delta": 1e-5, "clip": 1, "turns": 2}


@pytest.fixture
def on_windows(tmp_path):
    """Starts Python in tmp_path, and ends what is left."""
    path = os.pathsep.join(filter(None, [str(WINDOWS), os.environ.get("PYTHONPATH")]))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "text": True}
    started = []

    def start(*words):
        command = [sys.executable, *map(str, words)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def succeeds(process):
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    return output


def test_the_stand_in_takes_posix_away_from_fedtides_modules(on_windows):
    program = """
from fedtide_proto.durable import os, sys
assert sys.platform == "win32" and not hasattr(os, "fork")
import fedtide
exec("import fcntl", vars(fedtide))
"""
    assert "Windows has no module fcntl" in on_windows("-c", program).communicate()[0]


def test_the_commands_import_when_no_library_can_have_fcntl_or_resource():
    program = "import sys; sys.modules.update(fcntl=None, resource=None); import fedtide.__main__"
    assert "client" in subprocess.check_output([sys.executable, "-c", program, "--help"], text=True)


def test_every_module_imports_and_a_run_can_be_simulated_and_steered(on_windows, tmp_path):
    bowls.write(tmp_path, [[0.0], [2.0], [7.0]], 3)
    program = """
import pkgutil
for part in "", "_client", "_proto", "_server", "_strategies":
    package = __import__(f"fedtide{part}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if "__main__" not in module.name:
            __import__(module.name)

from fedtide.cli import app
for command in "simulate experiment.toml --out run", "roster remove run --id 2", "status run --json":
    assert not app(command.split(), standalone_mode=False)
"""
    output = succeeds(on_windows("-c", program))
    assert "removed when the run is resumed" in output
    assert json.loads(output[output.rindex("\n{") :])["round"] == 3


def test_a_client_finds_its_own_users_server_and_keeps_its_privacy_account(on_windows, fedtide, tmp_path):
    path = bowls.write(tmp_path, [[0.0]], 2, task={"noise": 1.0, "sizes": [64]}, privacy=PRIVATE)
    server = fedtide.server(path)
    words = "client", path, "--id", 0, "--server", fedtide.address, "--site", "site"
    succeeds(on_windows("-m", "fedtide", *words))
    server.succeeds()
    [account] = tmp_path.glob("site/privacy-accounts/*.jsonl")
    assert [json.loads(line)["round"] for line in account.read_text().splitlines()] == [1, 2]


def test_a_site_enrols_approves_a_study_and_keeps_its_record_and_account(on_windows, fedtide, tmp_path):
    def command(*words):
        return succeeds(on_windows("-m", "fedtide", *words))

    def status():
        return json.loads(command("site", "status", "oslo", "--json"))

    def events():
        path = tmp_path / "oslo/record.jsonl"
        assert site.poll() is None, site.communicate()[0]
        return (
            {json.loads(line)["event"] for line in path.read_text().split("\n")[:-1]} if path.exists() else ()
        )

    command("certs", "init", "--host", "localhost")
    command("site", "init", "oslo", "--id", "oslo", "--server", fedtide.address)
    command("certs", "sign", "oslo/request.csr", "--out", "oslo.crt")
    command("site", "join", "oslo", "oslo.crt")
    with (tmp_path / "oslo/site.toml").open("a") as file:
        file.write('[task]\ndata = "number.txt"\n')
    (tmp_path / "oslo/number.txt").write_text("3")
    code = sites.TASK.replace(")] * 20", ") for _ in range(20)]").replace("ones(1)", "randn(1)")
    study = sites.write_study(tmp_path / "study", ["oslo"], code, rounds=2, privacy=PRIVATE)
    server = fedtide.server(study, "--certs", "certs/server")
    site = on_windows("-m", "fedtide", "site", "serve", "oslo")

    until(lambda: "offer" in events())
    [hash] = status()["pending"]
    assert "def make_task" in command("site", "show", "oslo", hash)
    command("site", "approve", "oslo", hash)
    until(lambda: "end" in events())
    found = status()
    assert found["serving"]
    assert found["studies"][hash]["state"] == "finished", found
    assert 0 < found["epsilon"] <= PRIVATE["epsilon"]
    assert (tmp_path / "oslo/studies" / hash / "model.safetensors").exists()
    server.succeeds()
    command("site", "reject", "oslo", hash)
    assert status()["studies"][hash]["decision"] == "rejected"
