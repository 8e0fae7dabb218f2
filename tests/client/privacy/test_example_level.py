"""Example-level privacy trains the task's own objective, or refuses it before round 1."""

import errno

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fedtide
from fedtide_client.model.inspection.finding import warn_once
from support.private import EXAMPLE
from support.processes import ledger
from support.scripted import ScriptedRun

WEIGHTS = torch.tensor([1.0, 1.0, 10.0])
INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(INPUTS, torch.arange(60) % 3)
TOKENS = TensorDataset(INPUTS, torch.where(INPUTS[:, :2] > 0.5, -100, 1))


def over_pairs(output, target):
    return (output[:, 0].logcumsumexp(0) - output[:, 0]).mean()


def over_tokens(output, target):
    return F.cross_entropy(output[:, :, None].expand(-1, -1, 2), target)


def train(folder, loss, data, privacy=EXAMPLE, rounds=1, **local):
    task = fedtide.Task(
        model=lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 3)), loss=loss, client_data=lambda id: data
    )
    experiment = {
        "rounds": rounds,
        "clients": {"count": 1},
        "local": {"steps": 1, **local},
        "privacy": privacy,
    }
    return fedtide.simulate(experiment, task=task, out=folder, workers=1)


@pytest.mark.parametrize(
    ("loss", "data", "cause"),
    [
        (nn.CrossEntropyLoss(WEIGHTS), ROWS, "class weights"),
        (lambda output, target: F.cross_entropy(output, target, WEIGHTS), ROWS, "class weights"),
        (over_pairs, ROWS, "over pairs"),
        (over_pairs, TOKENS, "over pairs"),
        (F.cross_entropy, DataLoader(ROWS, 8, sampler=WeightedRandomSampler(range(60), 60)), "sampler"),
    ],
)
def test_an_objective_that_single_examples_would_change_is_refused(tmp_path, loss, data, cause):
    with pytest.raises(fedtide.InputError, match=cause):
        train(tmp_path, loss, data)


@pytest.mark.parametrize(
    ("loss", "data"),
    [
        (
            lambda output, target: (
                WEIGHTS[target] * F.cross_entropy(output, target, reduction="none")
            ).mean(),
            ROWS,
        ),
        (nn.CrossEntropyLoss(ignore_index=0), ROWS),
        (nn.CrossEntropyLoss(reduction="sum"), ROWS),
        (over_tokens, TOKENS),
    ],
)
def test_a_mean_over_examples_or_tokens_trains_and_its_account_is_the_owners_alone(tmp_path, loss, data):
    assert train(tmp_path, loss, data).verdict == "complete"
    assert (tmp_path / "privacy-accounts").stat().st_mode & 0o077 == 0


def spoilt(count, value=torch.nan):
    return TensorDataset(torch.cat([torch.full((count, 4), value), INPUTS[count:]]), ROWS.tensors[1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (spoilt(60), "60 of the 60 examples .* give NaN"),
        (spoilt(40, torch.inf), "40 of the 60 examples .* give NaN or infinity"),
        (TensorDataset(INPUTS, torch.arange(60)), "57 of the 60 examples .* out of bounds"),
    ],
)
def test_data_that_is_mostly_unusable_is_refused_before_anything_is_spent(tmp_path, data, cause):
    with pytest.raises(fedtide.InputError, match=cause):
        train(tmp_path, F.cross_entropy, data)
    assert not list(tmp_path.glob("privacy-accounts/*.jsonl"))


def test_a_few_bad_rows_do_not_hide_class_weights(tmp_path):
    with pytest.raises(fedtide.InputError, match="class weights"):
        train(tmp_path, nn.CrossEntropyLoss(WEIGHTS), spoilt(10))


def test_a_loss_that_cannot_be_compared_with_its_examples_own_gets_a_warning(tmp_path, caplog):
    warn_once.cache_clear()
    train(tmp_path, lambda output, target: F.cross_entropy(output + torch.randn(3), target), ROWS)
    assert "was not compared with its examples' own" in caplog.text


def test_a_few_bad_rows_are_left_out_and_the_log_says_so_and_states_the_rule(tmp_path, caplog):
    with caplog.at_level("INFO", "fedtide"):
        assert train(tmp_path, F.cross_entropy, spoilt(3)).verdict == "complete"
    assert "leaves out bad examples: 3 of the 60" in caplog.text
    assert "statistics of this site's own rows" in caplog.text


def test_the_server_learns_that_a_site_cannot_join_and_nothing_of_its_data(tmp_path):
    task = fedtide.Task(
        model=lambda: nn.Linear(4, 3), loss=F.cross_entropy, client_data={"0": spoilt(47), "1": ROWS}.get
    )
    tables = {"rounds": 1, "task": {"name": "digits"}, "clients": {"count": 2}, "privacy": EXAMPLE}
    scripted = ScriptedRun(tables | {"server": {"start_with": 1, "patience": 0}}, tmp_path / "run", task=task)
    told = []
    scripted.grid.tamper = lambda id, request, reply: (
        told.extend([reply.error.reason] if reply.has_error() else []) or reply
    )
    assert scripted.run().never_counted == ["0"]
    assert told == ["it could not use its data or settings, as its log explains"]


@pytest.mark.parametrize(("delta", "warns"), [(1 / 60, False), (0.02, True), (10 / 60, True)])
def test_a_delta_over_one_in_the_rows_is_warned_of(tmp_path, caplog, delta, warns):
    train(tmp_path, F.cross_entropy, ROWS, EXAMPLE | {"delta": delta})
    assert ("too large for the 60 examples" in caplog.text) == warns


def test_a_delta_over_ten_in_the_rows_is_refused(tmp_path):
    with pytest.raises(fedtide.InputError, match=r"delta = 0\.17 is too large for the 60 examples"):
        train(tmp_path, F.cross_entropy, ROWS, EXAMPLE | {"delta": 0.17})


def wrapped():
    error = ValueError("the layer failed")
    error.__cause__ = MemoryError()
    return error


@pytest.mark.parametrize(
    ("error", "cause", "engine"),
    [
        (torch.OutOfMemoryError("Tried to get 2 GiB"), "ran out of memory.*2 GiB", "auto"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory", "single"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "its device failed", "auto"),
        (OSError(errno.EIO, "Input/output error"), "its device failed", "auto"),
        (wrapped(), "ran out of memory", "auto"),
        (RuntimeError("a fault of no known kind"), "60 of the 60 .* no known kind", "single"),
    ],
)
def test_a_failure_of_the_machine_stops_the_site_in_that_turn(tmp_path, error, cause, engine):
    def loss(output, target):
        if len(ledger(tmp_path)) == 2:
            raise error
        return F.cross_entropy(output, target)

    with pytest.raises(fedtide.InputError, match=cause):
        train(tmp_path, loss, ROWS, rounds=9, engine=engine, batch_size=8, steps=3)
    [account] = tmp_path.glob("privacy-accounts/*.jsonl")
    assert (len(ledger(tmp_path)), len(account.read_text().splitlines())) == (2, 3)


def test_a_site_whose_large_state_changes_in_a_turn_takes_no_further_one(tmp_path):
    """The next turn would take that state for the task's own, and every gradient would depend on it."""
    bank = torch.ones(100_000)

    def loss(output, target):
        if len(ledger(tmp_path / "run")) == 1:
            bank[0] = 1000
        return F.cross_entropy(output, target) / bank[0]

    task = fedtide.Task(model=lambda: nn.Linear(4, 3), loss=loss, client_data=lambda client: ROWS)
    tables = {"rounds": 4, "task": {"name": "digits"}, "clients": {"count": 3}, "privacy": EXAMPLE}
    scripted = ScriptedRun(tables | {"local": {"steps": 1, "engine": "single"}}, tmp_path / "run", task=task)
    scripted.run()
    assert ["0" in line["weights"] for line in scripted.ledger] == [True, False, False, False]
    [account] = tmp_path.glob("privacy-accounts/0-*.jsonl")
    assert len(account.read_text().splitlines()) == 2
