"""One row moves DP-SGD's clipped sum by at most one clip norm, or the task is refused by name."""

import argparse
import random
import re
import tempfile
import threading
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import fedtide
from fedtide_client.privacy import dp_sgd
from fedtide_proto import secret_randomness
from support.training import Net

INPUTS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
ROWS = [(x, (x[0] > 0).long()) for x in INPUTS]
LARGEST = 1.0


def clipped_sum(count, **fields):
    """Without noise, one full step at lr = 1 is minus the sum over the count."""
    privacy = {"unit": "example", "epsilon": 4, "delta": 1e-5, "clip": 1.0}
    local = {"steps": 1, "batch_size": "full", "lr": 1.0}
    tables = {"rounds": 1, "clients": {"count": 1}, "strategy": {"name": "fedavg"}}
    with (
        patch.object(secret_randomness, "normal", lambda count, _: torch.zeros(count, dtype=torch.float64)),
        patch.object(dp_sgd, "noise_multiplier", lambda *_, **__: 50.0),
        tempfile.TemporaryDirectory() as out,
    ):
        result = fedtide.simulate(
            tables | {"local": local, "privacy": privacy}, task=fedtide.Task(**fields), out=out, workers=1
        )
        return -count * torch.cat([value.flatten() for value in result.state_dict().values()])


def is_wild(tensor):
    return not tensor.detach().abs().max() < 50


class Shifted(nn.Linear):
    """It starts at 0, and its outputs still show its inputs."""

    def __init__(self):
        super().__init__(6, 2, bias=False)
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return super().forward(x[:, :6]) + x[:, :2]


def with_class_attribute():
    class Flipping(Shifted):
        sign = 1

        def forward(self, x):
            sign, Flipping.sign = self.sign, -1 if is_wild(x) else self.sign
            return sign * super().forward(x)

    return Flipping()


def with_helper_object():
    def forward(net, x):
        net.helper.peak.copy_(torch.maximum(net.helper.peak, x.detach().abs().max()))
        return net.inner(x * 50 / net.helper.peak)

    return Net(forward, inner=Shifted(), helper=SimpleNamespace(peak=torch.tensor(50.0)))


MODELS = {
    "plain": Shifted,
    "mixes a batch": lambda: Net(lambda net, x: net.inner(x + net.training * x.mean(0)), inner=Shifted()),
    "branches": lambda: Net(lambda net, x: net.inner(-x if is_wild(x) else x), inner=Shifted()),
    "writes to its input": lambda: Net(lambda net, x: net.inner(x.mul_(2)), inner=Shifted()),
    "class attribute": with_class_attribute,
    "helper object": with_helper_object,
}


def remembering_hook(model):
    seen = []

    def hook(module, inputs):
        seen.extend([1] * is_wild(inputs[0]))
        return inputs[0] * (-1) ** bool(seen)

    model.register_forward_pre_hook(hook)


def hook_that_adds_a_hook(model):
    def hook(module, inputs):
        if is_wild(inputs[0]):
            next(module.parameters()).register_hook(torch.neg)

    model.register_forward_pre_hook(hook)


HOOKS = {
    "none": lambda model: None,
    "masks the gradient": lambda model: next(model.parameters()).register_hook(
        lambda gradient: gradient * (torch.arange(6) > 0)
    ),
    "changes .grad": lambda model: next(model.parameters()).register_post_accumulate_grad_hook(
        lambda parameter: parameter.grad.neg_().is_leaf and None
    ),
    "on the output": lambda model: model.register_forward_hook(lambda module, inputs, output: 2 * output),
    "remembers": remembering_hook,
    "adds a hook": hook_that_adds_a_hook,
}


@dataclass(slots=True)
class RunningScale:
    largest: float = 1.0

    def __call__(self, output, target):
        self.largest = max(self.largest, 1e3 * is_wild(output))
        return F.cross_entropy(output, target) / self.largest


class RunningModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.largest = 1.0

    forward = RunningScale.__call__


def with_closure():
    largest = 1.0

    def loss(output, target):
        nonlocal largest
        largest = max(largest, 1e3 * is_wild(output))
        return F.cross_entropy(output, target) / largest

    return loss


def with_global(output, target):
    global LARGEST
    LARGEST = max(LARGEST, 1e3 * is_wild(output))
    return F.cross_entropy(output, target) / LARGEST


def with_array(scale, output, target):
    scale[0] = max(scale[0], 1e3 * is_wild(output))
    return F.cross_entropy(output, target) / scale[0]


def with_stacked_state():
    """vmap can run it, and would then carry its values into the next call."""
    kept = SimpleNamespace(peak=torch.tensor(50.0))

    def loss(output, target):
        kept.peak = torch.maximum(kept.peak, output.detach().abs().max())
        return F.cross_entropy(output, target) * 50 / kept.peak

    return loss


def with_holder(holder, output, target):
    if is_wild(output):
        holder.largest = 1e3
    return F.cross_entropy(output, target) / getattr(holder, "largest", 1)


class EmptySlot:
    __slots__ = ("largest",)


LOSSES = {
    "plain": lambda: F.cross_entropy,
    "object": RunningScale,
    "module": RunningModule,
    "closure": with_closure,
    "global": lambda: with_global,
    "array": lambda: partial(with_array, np.ones(1)),
    "tensor": with_stacked_state,
    "parsed arguments": lambda: partial(with_holder, argparse.Namespace()),
    "thread-local": lambda: partial(with_holder, threading.local()),
    "empty slot": lambda: partial(with_holder, EmptySlot()),
}


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        if x.isnan().any():
            raise ValueError("an unreadable row")
        return x, y


class ShuffledStream(IterableDataset):
    """It gives every example in the same tensor."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        shared = torch.zeros(0)
        for x, y in random.sample(self.rows, len(self.rows)):
            yield shared.resize_(len(x)).copy_(x), y


def remembering_collate():
    last = {}

    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        last["wild"] = last.get("wild") or is_wild(x)
        return -x if last["wild"] else x, y

    return collate


def as_tensors(rows):
    return TensorDataset(torch.stack([x[:6] for x, _ in rows]), torch.stack([y for _, y in rows]))


DATA = {
    "list": list,
    "tensors": as_tensors,
    "subset": lambda rows: Subset(as_tensors(rows), range(len(rows) - 1, -1, -1)),
    "data set": Rows,
    "stream": ShuffledStream,
    "loader": lambda rows: DataLoader(rows, 8, collate_fn=remembering_collate()),
}
HOSTILE = {
    "huge": (torch.full((6,), 1e4), torch.tensor(1)),
    "NaN": (torch.full((6,), torch.nan), torch.tensor(0)),
    "bad label": (INPUTS[0], torch.tensor(7)),
    "longer": (torch.full((9,), 1e4), torch.tensor(0)),
}


def influence(model="plain", hook="none", loss="plain", data="tensors", row="huge", place=20):
    def build():
        HOOKS[hook](module := MODELS[model]())
        return module

    def total(rows):
        rows = [(x.clone(), y) for x, y in rows]
        return clipped_sum(
            len(rows), model=build, loss=LOSSES[loss](), client_data=lambda _: DATA[data](rows)
        )

    without = total(ROWS)
    assert without.norm() > 2
    return float((total([*ROWS[:place], HOSTILE[row], *ROWS[place:]]) - without).norm())


def drawn(choices):
    """Mostly the first, or one odd part would hide what another does."""
    return st.one_of(st.just(next(iter(choices))), st.sampled_from(list(choices)))


@settings(max_examples=40, phases=[Phase.generate])
@given(*map(drawn, (MODELS, HOOKS, LOSSES, DATA, HOSTILE)), st.sampled_from([0, 3, 20, 40]))
def test_one_row_moves_the_sum_by_at_most_one_clip_norm(model, hook, loss, data, row, place):
    try:
        assert influence(model, hook, loss, data, row, place) <= 1.0001
    except fedtide.InputError as refusal:
        # The checks before round 1 may meet the row, and see what it does.
        if not re.search(r"is not the mean of those|changes '\(loss\)\.largest'", str(refusal)):
            raise
        reject()


@pytest.mark.parametrize(
    "case",
    [
        *({"loss": name} for name in LOSSES),
        *({"model": name, "place": 1} for name in ("class attribute", "helper object")),
        *({"hook": name, "place": 1} for name in ("remembers", "adds a hook")),
        {"hook": "masks the gradient", "row": "bad label"},
        {"hook": "changes .grad", "data": "list", "row": "longer"},
        {"data": "loader", "place": 0},
        {"data": "stream"},
    ],
    ids=lambda case: " ".join(map(str, case.values())),
)
def test_state_that_only_a_rare_row_sets_off_is_reset(case):
    assert influence(**case) <= 1.0001


def test_a_step_draws_each_row_of_a_shuffled_stream_once_and_in_one_pass():
    """Example n has the gradient 0.5 in weight n alone. A few cannot be collated."""
    rows = [(x, torch.tensor(n)) for n, x in enumerate(torch.eye(600))]

    def collate(examples):
        if examples[0][1] % 100 == 99:
            raise ValueError
        return torch.utils.data.default_collate(examples)

    def model():
        nn.init.zeros_((layer := nn.Linear(600, 1, bias=False)).weight)
        return layer

    fields = {"model": model, "loss": lambda output, _: output.mean() / 2, "collate": collate}
    total = clipped_sum(600, **fields, client_data=lambda _: ShuffledStream(rows[:-1] + rows[:1]))
    expected = [2, *(n % 100 != 99 for n in range(1, 600))]
    assert (2 * total).round().tolist() == expected


def test_a_gradient_hook_is_obeyed():
    def model():
        HOOKS["masks the gradient"](layer := Shifted())
        return layer

    total = clipped_sum(40, model=model, loss=F.cross_entropy, client_data=lambda _: ROWS).view(2, 6)
    assert total.ne(0).all(0).tolist() == [False] + [True] * 5


class Balancing(Rows):
    def __getitem__(self, index):
        return random.choice(self.rows)


class Resampling(ShuffledStream):
    def __iter__(self):
        return iter(random.choices(self.rows, k=len(self.rows)))


class Centring(Rows):
    mean = 0.0

    def __getitem__(self, index):
        x, y = self.rows[index]
        self.mean = 0.9 * self.mean + 0.1 * x
        return x - self.mean, y


class Breaking(ShuffledStream):
    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        yield from self.rows[:30]
        raise ValueError("row 31")


def with_average():
    average = [1.0]

    def loss(output, target):
        value = F.cross_entropy(output, target)
        average[0] = 0.9 * average[0] + 0.1 * value.item()
        return value / average[0]

    return loss


def with_generator():
    generator = np.random.default_rng(0)
    return lambda output, target: F.cross_entropy(output, target) * generator.random()


def with_memory_bank():
    bank = torch.zeros(2**17)

    def loss(output, target):
        bank[:2] += output.detach()[0]
        return F.cross_entropy(output, target)

    return loss


@pytest.mark.parametrize(
    ("data", "loss", "cause"),
    [
        (Subset(ROWS, [*range(40), 3]), lambda: F.cross_entropy, "some rows more than once"),
        (Balancing(ROWS), lambda: F.cross_entropy, "some rows more than once"),
        (Resampling(ROWS), lambda: F.cross_entropy, "some rows more than once"),
        (Centring(ROWS), lambda: F.cross_entropy, "data set of client_data.* keeps state"),
        (Breaking(ROWS), lambda: F.cross_entropy, "IterableDataset raised ValueError: row 31"),
        (ROWS, with_average, "loss.* keeps state"),
        (ROWS, with_generator, "has a random generator"),
        (ROWS, with_memory_bank, "wrote to a large tensor"),
    ],
)
def test_what_cannot_be_reset_or_would_train_otherwise_is_refused_by_name(data, loss, cause):
    with pytest.raises(fedtide.InputError, match=cause):
        clipped_sum(40, model=Shifted, loss=loss(), client_data=lambda _: data)


class Jittering(Rows):
    """It caches its rows, and has a random generator of its own."""

    def __init__(self, rows):
        super().__init__(rows)
        self.cache, self.generator = {}, np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = self.cache.setdefault(index, self.rows[index])
        return x + self.generator.normal(0, 1e-6), y


@pytest.mark.parametrize("kind", [Jittering, ShuffledStream])
def test_random_changes_a_cache_and_rows_that_are_merely_equal_are_allowed(kind):
    fields = {"model": Shifted, "loss": F.cross_entropy}
    expected = clipped_sum(40, **fields, client_data=lambda _: ROWS[:4] * 10)
    found = clipped_sum(40, **fields, client_data=lambda _: kind(ROWS[:4] * 10))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
