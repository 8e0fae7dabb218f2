"""The Compose trial in real containers, without Prometheus and Grafana. `make test-compose` runs this."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from support import free_address, until
from support.processes import ledger

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]

ROOT = Path(__file__).parents[2]
EXPERIMENT = """
rounds = 3
task.name = "task.py:make_task"
clients.count = 2
server.start_with = 2
local = {steps = 2, batch_size = 8, personal = ["1.*"]}
privacy = {unit = "example", epsilon = 4, delta = 1e-5, clip = 1, turns = 3}
"""
TASK = """
import torch
from ward_tools import WIDTH
from fedtide import Task

def make_task():
    return Task(
        model=lambda: torch.nn.Sequential(torch.nn.Linear(WIDTH, 3), torch.nn.Linear(3, 1)),
        loss=torch.nn.functional.mse_loss,
        client_data=lambda client: list(zip(torch.randn(64, WIDTH), torch.randn(64, 1))),
    )
"""


class Compose:
    """A copy of deploy/ under a project name of its own, which leaves a user's trial and its keys alone."""

    def __init__(self, folder, devices):
        self.folder = Path(shutil.copytree(ROOT / "deploy", folder, ignore=shutil.ignore_patterns(".env")))
        self.devices = [f"device-{n + 1}" for n in range(devices)]
        subprocess.run([sys.executable, folder / "devices.py", str(devices), "--cycle", "5"], check=True)
        has_plugin = (
            shutil.which("docker") and not subprocess.run(["docker", "compose", "version"]).returncode
        )
        self._program = ["docker", "compose"] if has_plugin else ["docker-compose"]
        self._settings = {
            "COMPOSE_PROJECT_NAME": f"fedtide-test-{secrets.token_hex(4)}",
            "EXPERIMENT_DIR": "./experiment",
            "EXPERIMENT": "experiment.toml",
            "RUN": "run",
            "ROUND_SECONDS": "0.1",
            "SERVER_PORT": free_address().split(":")[1],
        }
        given = os.environ.get("FEDTIDE_IMAGE")
        image = {"image": given or "fedtide-test", "build": {"context": str(ROOT)}}
        services = dict.fromkeys(["permissions", "certs", "requirements", "server", *self.devices], image)
        (folder / "compose.override.yaml").write_text(json.dumps({"services": services}))
        if not given:
            self("build", "server")

    def __call__(self, *words):
        done = subprocess.run(
            [*self._program, *words],
            cwd=self.folder,
            env=os.environ | self._settings,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def up(self):
        self("up", "--detach", "--no-build", "server", *self.devices)

    def once(self, service, *command):
        """A command in a new container of this service."""
        return self("run", "--rm", "--no-deps", "--entrypoint", command[0], service, *command[1:])

    def states(self):
        rows = map(json.loads, self("ps", "--all", "--format", "json").splitlines())
        return {row["Service"]: (row["State"], row["ExitCode"]) for row in rows}

    def wait(self, condition):
        until(lambda: time.sleep(2) or condition(), seconds=400)

    def ends_well(self):
        self.wait(lambda: all(self.states()[device][0] == "exited" for device in self.devices))
        states = self.states()
        assert states.pop("server")[0] == "running"
        assert set(states.values()) == {("exited", 0)}

    def ledger(self):
        self("cp", "server:/results/run/rounds.jsonl", ".")
        return ledger(self.folder)


@pytest.fixture
def trial(tmp_path):
    made = []
    yield lambda devices: made.append(Compose(tmp_path / "deploy", devices)) or made[0]
    for compose in made:
        print(compose("logs", "--tail", "30"))  # Shown if the test has failed.
        compose("down", "--volumes", "--timeout", "1")


def add_wheel(folder, name, version, code=""):
    """A package that installs without an index, as the only line of requirements.txt."""
    file, about = f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / file, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", code)
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    (folder / "requirements.txt").write_bytes(f"\ufeff./{file}\r\n".encode())  # As Notepad saves it.


def test_the_trial_trains_stops_resumes_and_ends(trial):
    compose = trial(5)
    file = compose.folder / "experiment/experiment.toml"

    def set_rounds(rounds):
        file.write_text(re.sub(r"(?m)^rounds = \d+", f"rounds = {rounds}", file.read_text()))

    set_rounds(100_000)
    compose.up()
    compose.wait(lambda: "Round" in compose("logs", "server"))
    compose.wait(lambda: len({id for record in compose.ledger() for id in record["weights"]}) == 20)
    targets = re.findall(r"[\w-]+:9600", (compose.folder / "prometheus/prometheus.yml").read_text())
    scrape = "import sys, urllib.request as u; print([u.urlopen(f'http://{t}').read() for t in sys.argv[1:]])"
    pages = compose("exec", "-T", "server", "python", "-c", scrape, *targets)
    assert (pages.count(r"\nfedtide_rounds_total"), pages.count(r"\nfedtide_client_connected")) == (1, 5)
    assert compose("exec", "-T", "device-1", "id", "-u").strip() == "10001"
    assert len(compose("exec", "-T", "device-1", "find", "/certs", "-name", "*key*").split()) == 1

    compose("stop")
    done = len(compose.ledger())
    compose("down")
    set_rounds(done + 300)
    compose.up()
    compose.ends_well()
    assert f"Resuming after round {done:,}" in compose("logs", "server")
    records = compose.ledger()
    assert [record["round"] for record in records] == list(range(1, done + 301))
    assert records[-1]["metrics"]["averaged_accuracy"] > 0.8


def test_an_own_task_gets_its_packages_and_a_site_outlives_its_container(trial):
    compose = trial(1)
    folder = compose.folder / "experiment"
    (folder / "experiment.toml").write_text(EXPERIMENT)
    (folder / "task.py").write_text(TASK)
    add_wheel(folder, "ward_tools", "1.0", "WIDTH = 4")
    compose.up()
    compose.ends_well()
    compose("down")
    turns = compose.once("device-1", "sh", "-c", "cat /site/privacy-accounts/*.jsonl").splitlines()
    assert sorted(json.loads(turn)["round"] for turn in turns) == [1, 1, 2, 2, 3, 3]
    kept = compose.once("device-1", "find", "/site", "-type", "f").split()
    assert "/site/record.jsonl" in kept
    assert len([name for name in kept if name.startswith("/site/personal/") and ".lock" not in name]) >= 2


def test_requirements_replace_the_images_packages_unless_they_conflict_and_leave_nothing_behind(trial):
    compose = trial(1)
    folder, version = (
        compose.folder / "experiment",
        ("python", "-c", "import pooch; print(pooch.__version__)"),
    )

    def install(status):
        compose("up", "--no-build", "requirements")
        assert compose.states() == {"requirements": ("exited", status)}

    add_wheel(folder, "pooch", "99.0", "__version__ = 'mine'")
    install(0)
    assert compose.once("server", *version).strip() == "mine"

    add_wheel(folder, "pooch", "0.1")
    install(2)
    refusal = compose("logs", "requirements")
    assert "pooch 0.1" in refusal
    assert "conflicts with what Fedtide needs" in refusal

    (folder / "requirements.txt").unlink()
    install(0)
    assert re.fullmatch(r"v?\d+\.\d.*", compose.once("server", *version).strip())
