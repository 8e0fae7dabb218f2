"""The commands on a site's Windows machine: a terminal in cp1252, and no Unix modules."""

import io
import subprocess
import sys

import pandas as pd
import pytest

import fedtide
from fedtide import cli
from fedtide.runtime import logs
from support.tables import site


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    site(["病", "健"] * 50, rows=100, site=["北京"] * 50 + ["oslo"] * 50).to_csv(
        folder / "rows.csv", index=False
    )
    (folder / "experiment.toml").write_text(
        'rounds = 4\nclients.names = ["北京", "oslo"]\n[task]\nname = "table"\ndata = "rows.csv"\n'
        'client_column = "site"\ntarget = "y"',
        "utf-8",
    )
    fedtide.simulate(folder / "experiment.toml", out=folder / "run")
    return folder


@pytest.fixture
def printed(folder, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(
            sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True)
        )
        monkeypatch.setattr(sys, "argv", ["fedtide", *arguments])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        assert ending.value.code == 0
        return written.getvalue()

    monkeypatch.chdir(folder)
    # What a command sets up for its whole process.
    monkeypatch.setattr(cli.boundary, "reuse_memory", lambda: None)
    monkeypatch.setattr(cli.boundary.threading, "enumerate", list)
    monkeypatch.setattr(logs, "outlive_terminal", lambda: None)
    monkeypatch.setattr(logs, "log", logs.logging.Logger("apart"))
    return run


@pytest.mark.parametrize(
    "command",
    [
        "diagnose run",
        "simulate experiment.toml --set evaluation.sites=false",
        "roster remove run --id 北京",
        "certs init --id 北京",
    ],
)
def test_letters_that_the_terminal_lacks_are_escaped(printed, command):
    assert rb"\u5317\u4eac" in printed(*command.split())


def test_redirected_predictions_are_utf_8(printed):
    assert set(pd.read_csv(io.BytesIO(printed("predict", "run", "rows.csv"))).site) == {"北京", "oslo"}


def test_a_sites_commands_import_without_fcntl():
    """filelock and asyncio manage without it on Windows, so they are imported first."""
    script = "import sys, asyncio, filelock; sys.modules['fcntl'] = None; import fedtide.cli"
    subprocess.run([sys.executable, "-c", script], check=True)
