"""A site's folder, and the accounts that release 0.2.0 kept elsewhere."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import fedtide
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.privacy import own_site_policy
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.site.folder import SiteFolder
from support.processes import ledger
from support.scripted import ScriptedRun

STORED = Path(__file__).parent / "stored/run-0.2.0"
"""It has taken four of its six turns. Its δ is one that a new run would refuse."""
OSLO = "oslo-8e016391.jsonl"


def test_the_default_is_in_the_users_state_directory():
    assert SiteFolder.at(None).path == Path(os.environ["XDG_STATE_HOME"], "fedtide/site")


@pytest.mark.parametrize(("before", "mode"), [(None, 0o700), ([], 0o700), (["notes"], 0o755)])
def test_only_the_owner_can_read_what_it_holds(before, mode, tmp_path):
    if before is not None:
        (tmp_path / "site").mkdir()
        (tmp_path / "site").chmod(0o755)
    for name in before or ():
        (tmp_path / "site" / name).touch()
    assert SiteFolder.at(tmp_path / "site").part("things").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "site").stat().st_mode & 0o777 == mode


def test_a_stored_run_takes_its_remaining_turns_with_the_same_noise_and_no_more(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    result = fedtide.simulate(run, overrides={"rounds": 9}, resume=True)
    assert [len(line["weights"]) for line in ledger(run)] == [2] * 6 + [0]
    assert 0.99 < result.privacy["epsilon"] <= 1
    text = (run / "privacy-accounts" / OSLO).read_text()
    assert text.startswith((STORED / "privacy-accounts" / OSLO).read_text())
    assert {json.loads(line)["noise_multiplier"] for line in text.splitlines()} == {1.03271484375}


@pytest.fixture
def turns(tmp_path):
    """Counts the turns that oslo gives a new run, with its experiment file in the folder of that name."""

    def count(folder, rounds=9, site=None, **own):
        (tmp_path / folder).mkdir(exist_ok=True)
        file = shutil.copy(STORED / "experiment.toml", tmp_path / folder)
        # With this noise the site's own budget lasts for six turns, or twelve by the tighter accountant.
        terms = {"rounds": rounds, "privacy.delta": 1e-5, "privacy.epsilon": 4.5, "privacy.rounds": 20}
        out = tmp_path / f"run-{len(list(tmp_path.glob('run-*')))}"
        scripted = ScriptedRun(load_experiment(STORED, terms).to_dict(), out)
        policy = own_site_policy(load_experiment(file, {"privacy": own}), site and tmp_path / site)
        task = scripted.prepared.task
        scripted.grid.app = client_app(Handlers(task.source, task.shared, "cpu", policy))
        with suppress(fedtide.FedtideError):  # No update is counted.
            scripted.run()
        assert ledger(out)
        return sum("oslo" in line["weights"] for line in ledger(out))

    return count


def keep_old_accounts(folder):
    shutil.copytree(STORED / "privacy-accounts", folder)


def test_an_old_account_beside_the_file_counts_from_any_folder_under_its_own_accountant(turns, tmp_path):
    keep_old_accounts(tmp_path / "old/privacy-accounts")
    assert [turns("old", 1), turns("new"), turns("old"), turns("new", 3, site="other")] == [1, 1, 0, 3]


def test_an_old_account_counts_once_though_it_moves_and_goes_on_though_the_sites_folder_is_lost(
    turns, tmp_path
):
    keep_old_accounts(tmp_path / "old/privacy-accounts")
    assert turns("old", 1) == 1
    (tmp_path / "old").rename(tmp_path / "moved")
    assert turns("moved") == 1
    shutil.rmtree(SiteFolder.at(None).path)
    assert turns("moved") == 0


def test_two_old_accounts_of_one_id_add_up(turns, tmp_path):
    for folder in "ab":
        keep_old_accounts(tmp_path / folder / "privacy-accounts")
    assert [turns("a", 1), turns("b")] == [1, 0]


@pytest.mark.parametrize("site", [None, "site"])
def test_an_old_account_in_a_named_folder_goes_on(site, turns, tmp_path):
    keep_old_accounts(tmp_path / "named")
    own = {"accounts": str(tmp_path / "named")}
    assert [turns("a", site=site, **own), turns("b", **own)] == [2, 0]
