"""Sites with their own keys, set up through the commands, and a small task that needs nothing installed."""

import json
from pathlib import Path

import tomli_w
from typer.testing import CliRunner

from fedtide.cli import app
from support import until

TASK = '''
import os
import time
from pathlib import Path

import torch
from torch import nn

from fedtide import Task


def make_task(data: Path, gate: Path | None = None):
    """The site is stuck while the ledger beside it has as many rounds as the file `gate` says."""

    def loss(output, target):
        ledger = gate and gate.parent / "../run/rounds.jsonl"
        while gate and len(ledger.read_text().splitlines()) >= int(gate.read_text()):
            gate.with_name("stuck").touch()
            time.sleep(0.01)
        return ((output - target) ** 2).mean()

    def rows(client):
        print("Standard output is the task's own.")
        return [(torch.ones(1), torch.tensor([float(data.read_text())]))] * 20

    return Task(model=lambda: nn.Linear(1, 1, bias=False), loss=loss, client_data=rows, client_test_data=rows)
'''


def command(*arguments):
    """The output of a command that is run in this process."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


class Site:
    def __init__(self, root, id, server, settings=""):
        """The authority is in `root`/certs, and is made if need be."""
        self.path, self.id = Path(root, id), id
        certs, grant = Path(root, "certs"), Path(root, f"{id}.crt")
        command("certs", "init", "--host", "localhost", "--dir", certs, "--keep")
        command("site", "init", self.path, "--id", id, "--server", server)
        command("certs", "sign", self.path / "request.csr", "--out", grant, "--dir", certs)
        self("join", grant)
        self._template = (self.path / "site.toml").read_text()
        self.configure(settings)

    def __call__(self, verb, *arguments):
        return command("site", verb, self.path, *arguments)

    def configure(self, settings):
        (self.path / "new.toml").write_text(self._template + settings)
        (self.path / "new.toml").replace(self.path / "site.toml")

    @property
    def status(self):
        return json.loads(self("status", "--json"))

    def pending(self):
        """Wait for an offer that needs an answer."""
        [hash] = until(lambda: self.status["pending"])
        return hash

    def reaches(self, hash, state):
        return until(lambda: (own := self.status["studies"].get(hash, {})).get("state") == state and own)

    def record(self, event=None):
        path = self.path / "record.jsonl"
        lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [line for line in lines if event in (None, line["event"])]


def write_study(folder, ids, code=TASK, **tables):
    """An experiment on TASK, whose optimum is the mean of the numbers in the sites' files."""
    folder.mkdir(exist_ok=True)
    (folder / "task.py").write_text(code)
    task = {"name": "task.py:make_task", "data": "not-at-the-server.txt"}
    local = {"steps": 2, "batch_size": 16, "lr": 0.2, "engine": "single"}
    defaults = {"rounds": 20, "task": task, "clients": {"names": ids}, "local": local}
    (folder / "experiment.toml").write_text(tomli_w.dumps(defaults | tables))
    return folder / "experiment.toml"
