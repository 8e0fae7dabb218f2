"""The account that a site keeps, and its accountants."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from opacus.accountants import PRVAccountant

from fedtide_client.privacy.account import Account, Turn
from fedtide_client.privacy.accountant import (
    Mechanism,
    noise_multiplier,
    quick_epsilon,
    renyi_epsilon,
    tight_epsilon,
)
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import RefusalError, Terms

TERMS = Terms("example", epsilon=4.0, delta=1e-5, clip=0.8, turns=10)


def test_the_planned_turns_spend_the_budget_with_less_noise_than_under_the_renyi_accountant(tmp_path):
    turn = Turn(noise_multiplier(4.0, 1e-5, 0.05, 50, renyi=False), 0.05, 5)
    assert turn.noise_multiplier < 0.95 * noise_multiplier(4.0, 1e-5, 0.05, 50, renyi=True)
    for _ in range(10):
        Account(tmp_path, "a").charge(turn, [TERMS])
    with pytest.raises(RefusalError, match="ε = 4 at δ = 1e-05 for each example is spent"):
        Account(tmp_path, "a").charge(turn, [replace(TERMS, epsilon=100.0), TERMS])
    assert 3.98 < Account(tmp_path, "a").epsilon(1e-5) <= 4
    assert Account(tmp_path, "A").epsilon(1e-5) == 0


@pytest.mark.parametrize(
    "history",
    [
        {Mechanism(1.0, 0.02): 300},
        {Mechanism(5.0, 1.0): 3},
        {Mechanism(1.2, 0.1): 19, Mechanism(3.0, 0.3): 41},
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_the_tight_epsilon_is_just_above_that_of_opacus_and_of_dp_accounting(history):
    opacus, google = PRVAccountant(), PLDAccountant(value_discretization_interval=2e-3)
    opacus.history = [(*step, times) for step, times in history.items()]
    for (noise, rate), times in history.items():
        google.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)), times)
    found = tight_epsilon(history, 1e-5)
    for theirs in opacus.get_epsilon(1e-5), google.get_epsilon(1e-5):
        assert theirs - 1e-4 <= found < 1.02 * theirs
    assert found <= quick_epsilon(history, 1e-5) < 1.07 * found


@pytest.mark.parametrize(("step", "delta"), [(Mechanism(1.0, 0.1), 1e-20), (Mechanism(1e-4, 0.5), 1e-5)])
def test_where_the_prv_accountant_is_unreliable_the_renyi_bound_holds(step, delta):
    assert tight_epsilon({step: 10}, delta) == renyi_epsilon({step: 10}, delta) > 0


def test_each_entry_has_its_time_and_run_and_two_processes_share_the_budget(tmp_path):
    first, second, turn = Account(tmp_path, "a"), Account(tmp_path, "a"), Turn(1.6, 1.0, 1)
    began = datetime.now(UTC)
    first.charge(turn, [TERMS], "spring", 7)
    second.charge(turn, [TERMS], "autumn", 1)
    with pytest.raises(RefusalError):
        first.charge(turn, [TERMS], "spring", 8)
    entries = [json.loads(line) for line in first.path.read_text().splitlines()]
    assert [(entry["run"], entry["round"]) for entry in entries] == [("spring", 7), ("autumn", 1)]
    assert began <= datetime.fromisoformat(entries[0]["time"]) <= datetime.now(UTC)
    assert first.path.stat().st_mode & 0o077 == 0


def test_an_account_survives_a_line_that_was_cut_short(tmp_path):
    account, turn = Account(tmp_path, "../oslo"), Turn(5.0, 1.0, 1)
    account.charge(turn, [TERMS])
    with account.path.open("a") as file:
        file.write('{"noise_mul')
    account.charge(turn, [TERMS])
    assert account.path.parent == tmp_path
    assert account.epsilon(1e-5) == tight_epsilon({Mechanism(5.0, 1.0): 2}, 1e-5)


@pytest.mark.parametrize(
    "text", ["{}\n", "3\n", "\xff\n", '{"noise_multiplier": 1, "sample_rate": 1, "steps": -9}\n']
)
def test_a_damaged_account_is_refused(text, tmp_path):
    (account := Account(tmp_path, "a")).path.write_text(text)
    with pytest.raises(InputError, match="is damaged"):
        account.charge(Turn(5.0, 1.0, 1), [TERMS])
