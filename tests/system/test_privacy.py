"""[privacy] with real processes, which are killed and started again."""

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


def test_a_site_keeps_to_its_own_budget_across_its_processes_and_the_servers_runs(fedtide, tmp_path):
    """Its budget lasts for three turns. The first run takes two."""
    (tmp_path / "site").mkdir()
    path, own = tmp_path / "experiment.toml", tmp_path / "site/experiment.toml"
    tables = experiment(EXAMPLE, 1, 12, strategy={"name": "fedavg"})
    path.write_text(tomli_w.dumps(tables | {"privacy": EXAMPLE | {"turns": 12}, "rounds": 2}))
    own.write_text(tomli_w.dumps(tables | {"privacy": EXAMPLE | {"epsilon": 2}}))
    site = fedtide.client(own, "0")
    fedtide.server(path).succeeds()
    site.succeeds()

    fedtide.client(own, "0")
    server = fedtide.server(path, "--set", "rounds=12", out="second")
    server.says("every site has spent its privacy budget")
    server.wait()
    assert [line["missed"] for line in fedtide.ledger("second")] == [{}, {"0": "budget-spent"}]
    assert (
        metadata(tmp_path / "run")["privacy"]["epsilon"]
        < metadata(tmp_path / "second")["privacy"]["epsilon"]
        < 2
    )
    assert len(list((tmp_path / "site/privacy-accounts").glob("*.jsonl"))) == 1
