"""The systemd units. No systemd runs here, so their commands run as local processes."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import bowls, free_address, require, until
from support.sites import Site, write_study
from support.wire import make_certs

UNITS = Path(__file__).parents[2] / "deploy/systemd"


def settings(role):
    text = (UNITS / f"fedtide-{role}.service").read_text().replace("\\\n", " ")
    return dict(re.findall(r"(?m)^(\w+)=(.*)$", text))


@pytest.mark.parametrize("role", ["server", "client", "site", "gpu"])
def test_systemd_has_nothing_to_say_about_a_unit(role, tmp_path):
    unit = tmp_path / f"fedtide-{role}.service"
    unit.write_text((UNITS / unit.name).read_text().replace("/opt/fedtide/bin/fedtide", sys.executable))
    binary = require(shutil.which("systemd-analyze"), "systemd")
    done = subprocess.run([binary, "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert unit.name not in done.stdout + done.stderr


@pytest.mark.parametrize("role", ["server", "client", "site"])
def test_a_sandbox_protects_the_system_and_leaves_the_gpu_in_sight(role):
    """By systemd's own reading, since one setting can imply another."""
    binary = require(shutil.which("systemd-analyze"), "systemd")
    command = [binary, "security", "--offline=true", "--json=short", UNITS / f"fedtide-{role}.service"]
    protections = {row["json_field"]: row["set"] for row in json.loads(subprocess.check_output(command))}
    assert all(protections[name] for name in ("UserOrDynamicUser", "NoNewPrivileges", "ProtectSystem"))
    hiding = "PrivateDevices", "DeviceAllow", "ProtectClock", "ProcSubset", "MemoryDenyWriteExecute"
    assert [name for name in hiding if protections[name]] == []
    assert all("fedtide-gpu.service" in settings(role)[key].split() for key in ("Wants", "After"))


def test_a_clients_privacy_accounts_are_where_the_unit_may_write():
    unit = settings("client")
    words = shlex.split(unit["ExecStart"])
    assert Path(words[words.index("--site") + 1]).parent == Path("/var/lib", unit["StateDirectory"])


def test_a_stop_is_clean_and_only_a_crash_would_be_restarted(fedtide, tmp_path):
    certs = make_certs(tmp_path / "certs", "0")
    bowls.write(tmp_path, [[0.0], [1.0]], 10**8, server={"start_with": 1})

    def start(role, *more):
        command = settings(role)["ExecStart"]
        for there, here in {
            "/etc/fedtide/certs": certs / ("server" if role == "server" else "clients/0"),
            "/etc/fedtide": tmp_path,
            "/var/lib/fedtide": tmp_path,
            "0.0.0.0:7600": fedtide.address,
            "${SERVER}": fedtide.address,
            "127.0.0.1:9464": free_address(),
        }.items():
            command = command.replace(there, str(here))
        return fedtide(*shlex.split(command)[1:], "--linger", "0", *more)

    def restarts(role, process):
        unit = settings(role)
        assert unit["Restart"] == "on-failure"
        final = f"0 {unit.get('SuccessExitStatus', '')} {unit['RestartPreventExitStatus']}"
        return str(process.wait()) not in final.split()

    server, client = start("server"), start("client")
    until(fedtide.ledger)
    assert not restarts("client", start("client", "--set", "seed=-1"))
    server.signal(signal.SIGTERM)
    assert str(server.wait()) == settings("server")["SuccessExitStatus"]
    server = start("server")
    server.says("Resuming after round")
    server.kill()
    assert restarts("server", server)
    assert not restarts("server", start("server", "--set", "local.steps=3"))
    server = start("server", "--set", f"rounds={len(fedtide.ledger()) + 5}")
    server.ends_incomplete()
    assert not restarts("server", server)
    assert not restarts("client", client)


def test_a_site_stops_cleanly_in_a_study_and_bad_input_is_not_restarted(fedtide, tmp_path):
    unit = settings("site")
    folder = f"/var/lib/{unit['StateDirectory']}/site"  # The one place where the unit may write.
    words = shlex.split(unit["ExecStart"].replace(folder, str(tmp_path / "oslo")))[1:]
    assert str(fedtide(*words).wait()) == unit["RestartPreventExitStatus"]

    site = Site(tmp_path, "oslo", fedtide.address, '[task]\ndata = "number.txt"\n')
    (site.path / "number.txt").write_text("3")
    fedtide.server(write_study(tmp_path / "study", ["oslo"], rounds=10**8), "--certs", "certs/server")
    service = fedtide(*words)
    site("approve", site.pending())
    until(fedtide.ledger)
    children = psutil.Process(service.pid).children(recursive=True)
    assert unit["KillMode"] == "mixed"  # SIGTERM goes to the main process alone.
    service.signal(signal.SIGTERM)
    service.succeeds()
    assert children
    assert not any(child.is_running() for child in children)
    assert [line["outcome"] for line in site.record("end")] == ["interrupted"]
