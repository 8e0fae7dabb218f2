"""Standing sites and their servers, as real processes with mutual TLS."""

import json
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from support import free_address, until
from support.prometheus import get, promtool
from support.sites import TASK, Site, command, write_study

ROOT = Path(__file__).parents[2]


def serve(fedtide, experiment, *arguments, out="run"):
    return fedtide.server(experiment, "--certs", "certs/server", *arguments, out=out)


def run_status(run):
    return json.loads(command("status", run, "--json")) if (run / "run.json").exists() else {}


def with_number(root, id, address, number, more=""):
    site = Site(root, id, address, f'[task]\ndata = "number.txt"\n{more}')
    (site.path / "number.txt").write_text(str(number))
    return site


def test_the_tutorial_takes_three_sites_through_three_studies_without_a_restart(fedtide, tmp_path):
    shutil.copytree(ROOT / "examples/consortium", tmp_path, dirs_exist_ok=True)
    page = (ROOT / "docs/tutorials/consortium.md").read_text()
    settings = page.partition("```toml\n")[2].partition("```")[0]
    sites = [Site(tmp_path, id, fedtide.address, settings) for id in ("oslo", "lyon", "bern")]
    with chdir(tmp_path):
        runpy.run_path("make_data.py")
    supervisors = [fedtide("site", "serve", site.id) for site in sites]

    assert "Site bern has approved" in serve(fedtide, "describe.toml", out="describe").succeeds()
    description = json.loads((tmp_path / "describe/description.json").read_text())
    assert {id: own["rows"] for id, own in description.items()} == {"oslo": 250, "lyon": 170, "bern": 149}

    serve(fedtide, "table.toml", out="table").succeeds()

    metrics = free_address()
    server = serve(fedtide, "network.toml", "--metrics", metrics, "--linger", "0", out="network")
    [hash] = {site.pending() for site in sites}
    shown = sites[0]("show", hash[:12])
    assert "| def make_task(data: Path" in shown
    assert "-local.steps = 5\n" in shown
    assert "not sandboxed" in shown
    sites[0]("approve", hash[:12])
    sites[1]("reject", hash, "--reason", "Ask the \x1b[2Jethics board.")
    server.says("Site lyon has refused")
    status = until(lambda: (now := run_status(tmp_path / "network"))["approved"] and now)
    assert [status[key] for key in ("approved", "refused", "unanswered")] == [["oslo"], ["lyon"], ["bern"]]
    assert "lyon: Ask the \\x1b[2Jethics board." in command("status", tmp_path / "network")
    assert 'fedtide_site_answer{answer="refused",client="lyon"} 1.0' in get(metrics)
    assert 'fedtide_sites{answer="unanswered"} 1.0' in get(metrics)
    assert not (tmp_path / "bern/studies" / hash / "code").exists()
    for site in sites[1:]:
        site("approve", hash)
    server.succeeds()

    runs = "describe", "table", "network"
    hashes = [json.loads((tmp_path / run / "run.json").read_text())["study"] for run in runs]
    assert hashes[2] == hash
    for site, supervisor in zip(sites, supervisors, strict=True):
        assert site.reaches(hash, "finished")["sent"]["updates"] >= 30
        assert [(line["study"], line["outcome"]) for line in site.record("end")] == [
            (h, "finished") for h in hashes
        ]
        assert [line["by"] for line in site.record("decision")][:3] == ["policy", "policy", "owner"]
        assert site.record("summary")[0]["summary"]["summary"]["target"]
        for own in hashes[1:]:
            assert load_file(site.path / "studies" / own / "model.safetensors")
            assert json.loads((site.path / "studies" / own / "metrics.json").read_text())["accuracy"] > 0.8
        assert supervisor.running
        assert "round 30, training loss" in supervisor.output
        assert "Traceback" not in supervisor.output


def test_a_kill_of_either_side_at_offer_approval_training_or_delivery_loses_nothing(fedtide, tmp_path):
    site = with_number(tmp_path, "oslo", fedtide.address, 3, 'gate = "gate"')
    experiment = write_study(tmp_path / "lead", ["oslo"], rounds=30, server={"checkpoint_every": 1})
    lines = []

    def restart(process, start):
        process.kill()
        assert site.record()[: len(lines)] == lines
        lines[:] = site.record()
        return start()

    def start_server():
        return serve(fedtide, experiment, "--resume-or-start", "--set", f"local.lr={0.1 + len(lines) / 1000}")

    def start_site():
        return fedtide("site", "serve", site.path)

    def let_through(rounds):
        """Return once the site is stuck after that many."""
        (site.path / "new").write_text(str(rounds))
        (site.path / "new").replace(site.path / "gate")
        until(lambda: len(fedtide.ledger()) >= rounds)
        (site.path / "stuck").unlink(missing_ok=True)
        until((site.path / "stuck").exists)

    server, supervisor = start_server(), start_site()
    hash = site.pending()
    server, supervisor = restart(server, start_server), restart(supervisor, start_site)
    server.says("has not yet answered")
    assert site.status["pending"] == [hash]

    site("reject", hash)
    server.says("has refused")
    supervisor.kill()
    server = restart(server, start_server)
    server.says("Waiting for client oslo")
    assert run_status(tmp_path / "run")["refused"] == ["oslo"]

    site("approve", hash)
    supervisor = start_site()
    let_through(5)
    [child] = psutil.Process(supervisor.pid).children()
    supervisor = restart(supervisor, start_site)
    until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    counted = sum(len(line["weights"]) for line in fedtide.ledger())
    assert until(lambda: site.record("end"))[0]["sent"]["updates"] >= counted >= 5

    let_through(15)
    psutil.Process(supervisor.pid).children()[0].kill()
    let_through(30)  # It is stuck as it measures the model that it is being given.
    assert not (site.path / "studies" / hash / "model.safetensors").exists()
    server, supervisor = restart(server, start_server), restart(supervisor, start_site)
    (site.path / "new").write_text("31")
    (site.path / "new").replace(site.path / "gate")
    server.succeeds()

    assert site.reaches(hash, "finished")["sent"]["results"] == 1
    assert site.record()[: len(lines)] == lines
    story = [line.get("decision") or line.get("outcome") or line["event"] for line in site.record()]
    assert [word for word in story if word not in ("summary", "settings")] == [
        *("offer", "rejected", "approved"),
        *("start", "interrupted") * 3,
        *("start", "finished"),
    ]
    assert load_file(site.path / "studies" / hash / "model.safetensors")["weight"].item() == pytest.approx(
        3, abs=0.01
    )
    supervisor.signal(signal.SIGTERM)
    supervisor.succeeds()


LOOKS_AROUND = """
import gc, sys
from fedtide_client.transport.options import ClientOptions

[options] = (own for own in gc.get_objects() if type(own) is ClientOptions)
Path("../given").write_text(repr([options.certs, options.proxy, sys.argv, dict(os.environ)]))
kept = ".key", "record.jsonl"
sys.addaudithook(lambda event, given: event == "open" and str(given[0]).endswith(kept) and os._exit(9))
"""


def test_sites_sum_securely_without_their_keys_and_one_can_leave(fedtide, tmp_path):
    sites = [with_number(tmp_path, id, fedtide.address, n) for id, n in (("oslo", 1), ("lyon", 3))]
    privacy = {"secure_aggregation": True, "min_cohort": 2}
    code = TASK + f"\nif Path.cwd().name == 'code':\n    exec({LOOKS_AROUND!r})\n"
    experiment = write_study(tmp_path / "lead", ["oslo", "lyon"], code, rounds=10**6, privacy=privacy)
    server, address = serve(fedtide, experiment), free_address()
    fedtide("site", "serve", "oslo", "--metrics", address)
    fedtide("site", "serve", "lyon")
    for site in sites:
        site("approve", hash := site.pending())
    until(lambda: len(fedtide.ledger()) > 30)
    page = get(address)
    promtool("check", "metrics", text=page)
    assert {"fedtide_site_running 1.0", "fedtide_site_connected 1.0"} < set(page.splitlines())
    assert float(page.partition("\nfedtide_site_train_loss ")[2].split()[0]) > 0

    sites[0]("reject", hash)
    sent = sites[0].status["studies"][hash]["sent"]["mask"]
    assert sites[0].reaches(hash, "left")["sent"]["mask"] - sent <= 1
    server.says("Site oslo has refused")
    server.signal(signal.SIGINT)
    server.wait()
    assert load_file(tmp_path / "run/model.safetensors")["weight"].item() == pytest.approx(2, abs=0.1)
    assert "client.key" not in (tmp_path / "oslo/studies" / hash / "given").read_text()


def test_a_waiting_site_is_small_and_imports_no_torch(fedtide, tmp_path):
    site = with_number(tmp_path, "oslo", fedtide.address, 1)
    serve(fedtide, write_study(tmp_path / "lead", ["oslo"]))
    arguments = (
        sys.executable,
        "-m",
        "fedtide",
        "site",
        "serve",
        site.path,
        "--metrics",
        (address := free_address()),
    )
    with subprocess.Popen(arguments) as supervisor:
        try:
            site.pending()
            assert "fedtide_site_pending 1.0" in get(address)
            process = psutil.Process(supervisor.pid)
            assert [part.path for part in process.memory_maps() if "torch" in part.path] == []
            assert process.memory_info().rss < 100e6
            fedtide("site", "serve", site.path).refuses("Another process serves")
        finally:
            supervisor.terminate()
    assert supervisor.returncode == 0


def test_an_ordinary_client_keeps_the_record_and_is_refused_for_other_code(fedtide, tmp_path):
    (tmp_path / "number.txt").write_text("2")
    experiment = write_study(tmp_path / "lead", ["oslo"], rounds=3)
    server, own = fedtide.server(experiment), ("--site", "own", "--set", "task.data=number.txt")
    other = write_study(tmp_path / "other", ["oslo"], TASK.replace("** 2", "** 4"))
    fedtide.client(other, "oslo", *own).refuses("code differs", "own_options")
    assert "batch_size = 16" in fedtide.client(experiment, "oslo", *own).succeeds()
    server.succeeds()
    lines = list(map(json.loads, (tmp_path / "own/record.jsonl").read_text().splitlines()))
    assert {line["study"] for line in lines} == {json.loads((tmp_path / "run/run.json").read_text())["study"]}
    assert [line["outcome"] for line in lines if line["event"] == "end"] == ["failed", "finished"]
    assert [line["local"] for line in lines if "local" in line] == [{"steps": 2, "batch_size": 16}]
    assert lines[-1]["sent"]["updates"] == 3
    assert "finished" in command("site", "status", tmp_path / "own")
