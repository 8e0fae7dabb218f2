"""Clients of unequal size, whose epochs or own loops would take unequal steps."""

from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

from support import points
from support.points import point, rows
from support.private import CLIENT, SECURE
from support.processes import ledger

CENTRES, SIZES, EPOCH = [0, 0, 0, 10], [100, 100, 100, 1000], {"epochs": 1}


def whole_passes(model, data, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    for x, centres in DataLoader(data, 32, drop_last=True):
        optimizer.zero_grad()
        points.loss(model(x), centres).backward()
        optimizer.step()


def by_hand(model, data, context):
    for x, centres in DataLoader(data, 32):
        [gradient] = torch.autograd.grad(points.loss(model(x), centres), model.w)
        model.w.data -= context.lr * gradient


def given_steps(model, data, context):
    for _ in range(context.steps or len(data) // 32):
        by_hand(model, torch.utils.data.Subset(data, range(32)), context)


@pytest.mark.parametrize(("target", "optimum"), [("uniform", 2.5), ("examples", 100 / 13)])
@pytest.mark.parametrize("more", [{}, {"large": True}, {"privacy": SECURE | {"disclose": ["counts"]}}])
def test_epochs_give_the_objective(target, optimum, more, tmp_path):
    result = points.simulate(tmp_path, CENTRES, 30, SIZES, local=EPOCH, clients={"target": target}, **more)
    assert (point(result), result.verdict) == (pytest.approx(optimum, abs=0.01), "complete")
    assert ledger(tmp_path)[0]["steps"] == (3 * 4 + 32) / 4


def test_a_secure_sum_finds_the_mean_steps_without_the_counts(tmp_path):
    result = points.simulate(tmp_path, CENTRES, 30, SIZES, local=EPOCH, privacy=SECURE)
    assert (point(result), result.verdict) == (pytest.approx(2.5, abs=0.01), "complete")


@pytest.mark.parametrize("sizes", [[70], [70, 70, 70]])
def test_equal_sizes_take_whole_epochs_as_under_fedavg(sizes, tmp_path):
    def final(name):
        data = {"client_data": lambda id: DataLoader([(0.0, float(n)) for n in range(70)], 8, shuffle=True)}
        run = points.simulate(tmp_path / name, sizes, 5, task=data, local=EPOCH, strategy={"name": name})
        return run.state_dict()["w"]

    assert torch.equal(final("auto"), final("fedavg"))


def test_a_published_method_keeps_whole_epochs_and_reports_its_bias(tmp_path):
    result = points.simulate(tmp_path, CENTRES, 30, SIZES, local=EPOCH, strategy={"name": "fedavg"})
    small, large = 1 - 0.95**4, 1 - 0.95**32
    assert point(result) == pytest.approx(10 * large / (3 * small + large), abs=0.01)
    assert (result.verdict, result.shortfall) == ("complete", pytest.approx(32 / 44 - 1 / 4, abs=0.01))


@pytest.mark.parametrize("in_order", [False, True])
def test_a_large_clients_pass_goes_on_across_rounds(in_order, tmp_path):
    seen = Counter()

    class Watched(torch.utils.data.TensorDataset):
        def __getitem__(self, row):
            seen[row] += 1
            return super().__getitem__(row)

    def data(id):
        own = Watched(*rows(0, 48).tensors) if id == "2" else rows(0, 6)
        return DataLoader(own, 2) if in_order else own

    def reads(rounds):
        seen.clear()
        local = EPOCH | {"batch_size": 2, "engine": "single"}
        points.simulate(tmp_path / str(rounds), [0] * 3, rounds, task={"client_data": data}, local=local)
        return seen.copy()

    # Ten steps a round, so twelve rounds are five passes over the 24 batches. Trials read some rows too.
    assert reads(24) - reads(12) == dict.fromkeys(range(48), 5)


@pytest.mark.parametrize("train", [whole_passes, by_hand])
def test_an_own_loops_steps_are_corrected_where_its_updates_are_predictable(train, tmp_path):
    result = points.simulate(tmp_path, CENTRES, 100, [64, 64, 64, 640], task={"train": train})
    assert (point(result), result.verdict) == (pytest.approx(2.5, abs=0.02), "complete")


@pytest.mark.parametrize(
    "more",
    [{"large": True}, {"privacy": SECURE}, {"privacy": CLIENT | {"disclose": ["counts"], "epsilon": 1e6}}],
)
def test_otherwise_the_run_is_incomplete_and_its_advice_works(more, tmp_path):
    def run(train):
        keys = {"task": {"train": train}, "local": EPOCH, **more}
        return points.simulate(tmp_path / train.__name__, CENTRES, 40, [64, 64, 64, 640], **keys)

    first = run(whole_passes)
    assert first.verdict == "incomplete"
    assert "`context.steps`" in first.left_out["0"]
    assert run(given_steps).verdict == "complete"


def test_epochs_with_withheld_counts_are_incomplete(tmp_path):
    result = points.simulate(tmp_path, CENTRES, 3, SIZES, local=EPOCH, privacy=CLIENT)
    assert result.verdict == "incomplete"
    assert "Set local.steps" in result.left_out["0"]
    assert not any(line["steps"] for line in ledger(tmp_path))


@pytest.mark.parametrize("name", ["auto", "fedavg"])
def test_a_client_that_takes_no_step_is_named(name, tmp_path):
    result = points.simulate(
        tmp_path, [0, 10], 20, [10, 64], task={"train": whole_passes}, strategy={"name": name}
    )
    assert (result.verdict, list(result.left_out)) == ("incomplete", ["0"])
    assert "took no step" in result.left_out["0"]


def test_a_loop_with_no_steps_to_count_may_leave_the_model_as_it_is(tmp_path):
    def halfway(model, data, context):
        model.w.data -= 0.5 * (model.w.data - data.tensors[1].mean())

    result = points.simulate(tmp_path, [0, 1, 2], 20, task={"train": halfway}, local=EPOCH)
    assert (point(result), result.verdict) == (1, "complete")
