"""[privacy] with real processes, which are killed and started again."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from support import bowls, held_sums, until
from support.held_sums import STEPS
from support.private import EXAMPLE, SECURE, experiment, metadata
from support.wire import make_certs

CENTRES = [[2.0**n] for n in range(11)]


def write(folder, count, rounds, holds, **server):
    """One full step takes a client to its centre, so each round's model is the mean of those in its sum."""
    task = {"name": f"{held_sums.__file__}:make_task", "holds": str(folder)}
    for hold in holds:
        (folder / hold).touch()
    local = {"steps": 1, "lr": 1.0}
    return bowls.write(folder, CENTRES[:count], rounds, task=task, local=local, privacy=SECURE, server=server)


def test_clients_killed_at_each_step_leave_the_right_sum_or_a_void_round(fedtide, tmp_path):
    victims = {f"{10 - n}-{step}-{n + 1}": str(10 - n) for n, step in enumerate(STEPS)} | {"4-mask-5": "4-6"}
    path = write(tmp_path, 11, 6, victims, patience=0)
    clients = {ids: fedtide.client(path, ids) for ids in ("0-3", *victims.values())}
    server = fedtide.server(path)
    for hold, ids in victims.items():
        until(lambda hold=hold: (tmp_path / f"{hold}.held").exists() or not server.running)
        clients[ids].kill()
    server.wait()

    # A client that dies at the last step is in the sum. In round 5, four of seven are too few to unmask it.
    counted, lines = [10, 9, 8, 8, 0, 4], fedtide.ledger()
    assert [list(line["weights"]) for line in lines] == [list(map(str, range(n))) for n in counted]
    assert set(lines[4]["missed"].values()) == {"too-few", "disconnected"}
    models = [0, *(np.mean(CENTRES[: n or 8]) for n in counted)]
    assert [line["update_norm"] for line in lines] == pytest.approx(abs(np.diff(models)), 1e-5, 1e-8)
    assert bowls.point(tmp_path / "run") == pytest.approx([models[-1]])


def test_a_server_killed_at_each_step_resumes_to_the_right_sum_with_signed_keys(fedtide, tmp_path):
    holds = [f"0-{step}-{n + 2}" for n, step in enumerate(STEPS)]
    path, certs = write(tmp_path, 3, 2, holds), make_certs(tmp_path / "certs", "0", "1,2")
    for ids, name in ("0", "0"), ("1-2", "1+2"):
        fedtide.client(path, ids, "--certs", certs / "clients" / name)
    server = fedtide.server(path, "--certs", certs / "server")
    for hold in holds:
        held = tmp_path / f"{hold}.held"
        until(lambda held=held, server=server: held.exists() or not server.running)
        server.kill()
        assert len(fedtide.ledger()) == 1, server.output
        held.unlink()
        server = fedtide.server(path, "--certs", certs / "server", "--resume")
    server.succeeds()
    assert [list(line["weights"]) for line in fedtide.ledger()] == [list("012")] * 2
    assert bowls.point(tmp_path / "run") == pytest.approx([7 / 3])


def test_a_sites_budget_holds_across_runs_and_folders_and_other_data_takes_another_site(fedtide, tmp_path):
    """Its budget lasts for three turns. The first run takes two."""
    tables = experiment(EXAMPLE, 1, 12, strategy={"name": "fedavg"})
    path = tmp_path / "experiment.toml"
    path.write_text(tomli_w.dumps(tables | {"privacy": EXAMPLE | {"turns": 12}, "rounds": 2}))

    def study(name, *options, server=()):
        (own := tmp_path / f"{name}-site").mkdir()
        (own / "experiment.toml").write_text(tomli_w.dumps(tables | {"privacy": EXAMPLE | {"epsilon": 2}}))
        site, lead = fedtide.client(own, "0", *options), fedtide.server(path, *server, out=name)
        lead.wait()
        site.wait()
        return site, lead, [line["missed"] for line in fedtide.ledger(name)]

    site, _, missed = study("first")
    assert missed == [{}, {}]
    assert "has spent 0 of ε = 2 at δ = 1e-05 for each example, and 2 is left" in site.succeeds()

    site, lead, missed = study("second", server=["--set", "rounds=12"])
    assert missed == [{}, {"0": "budget-spent"}]
    assert "spent its privacy budget" in lead.output
    assert "Other data takes another --site" in site.output
    assert (
        metadata(tmp_path / "first")["privacy"]["epsilon"]
        < metadata(tmp_path / "second")["privacy"]["epsilon"]
        < 2
    )

    site, lead, missed = study("third", server=["--set", "privacy.delta=0.01"])
    assert missed == [{"0": "budget-spent"}]
    site.refuses("privacy budget is spent", "--site")
    assert lead.wait() != 0
    assert "its privacy budget of ε = 2 at δ = 1e-05 for each example is spent" in lead.output

    site, _, missed = study("fourth", "--site", tmp_path / "other")
    assert missed == [{}, {}]
    assert (tmp_path / "other").stat().st_mode & 0o077 == 0
    [account] = Path(os.environ["XDG_STATE_HOME"]).glob("fedtide/site/privacy-accounts/*.jsonl")
    runs = [metadata(tmp_path / name)["privacy"]["plan"]["run"] for name in ("first", "first", "second")]
    assert [json.loads(line)["run"] for line in account.read_text().splitlines()] == runs


FAILING = """
import pathlib, torch, fedtide

def make_task():
    def loss(output, target):
        if pathlib.Path("run/rounds.jsonl").exists() and pathlib.Path("run/rounds.jsonl").read_text():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return output.mean()

    rows = [(torch.ones(2), 0)] * 8
    return fedtide.Task(model=lambda: torch.nn.Linear(2, 1), loss=loss, client_data=lambda client: rows)
"""


def test_a_site_that_runs_out_of_memory_exits_and_spends_no_further_turn(fedtide, tmp_path):
    (tmp_path / "task.py").write_text(FAILING)
    tables = {"rounds": 9, "task": {"name": "task.py:make_task"}, "clients": {"count": 1}, "privacy": EXAMPLE}
    (path := tmp_path / "experiment.toml").write_text(tomli_w.dumps(tables))
    fedtide.server(path)
    fedtide.client(path, "0", "--site", "site").refuses("ran out of memory")
    [account] = tmp_path.glob("site/privacy-accounts/*.jsonl")
    assert len(account.read_text().splitlines()) == 2
