"""Epochs, accumulation, DataLoaders, streams and dict rows."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from fedtide_client.data import datasets
from fedtide_client.data.batches import BatchSampler, Examples
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support.losses import LOSSES
from support.training import bits, distance, evaluator_of, mlp, points, start, task_of, train

STEPS, EPOCHS = LocalWork(1, 3, 4, 0.1), LocalWork(1, 0, 4, 0.1, epochs=2)
NUMBERED = TensorDataset(torch.arange(10.0), torch.arange(10))


class Streamed(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def rows_of(data, work, client="a"):
    """Each step's batches, as row numbers."""
    examples = Examples.of_client(task_of(client_data=lambda _: data), 0, client)
    steps = BatchSampler(examples, None, 0, work.round, client).steps(work)
    return [[targets.tolist() for _, (_, targets) in step] for step in steps]


def test_shuffled_steps_take_whole_batches_and_repeat_no_example_within_a_pass():
    batches = [batch for [batch] in rows_of(NUMBERED, replace(STEPS, steps=4, shuffle=True))]
    assert list(map(len, batches)) == [4] * 4
    assert len({*batches[0], *batches[1]}) == len({*batches[2], *batches[3]}) == 8
    assert batches[:2] != batches[2:]


def test_an_epoch_takes_each_example_once_in_an_order_of_its_own():
    orders = set()
    for client, round in ("a", 1), ("a", 2), ("b", 1):
        batches = [batch for [batch] in rows_of(NUMBERED, replace(EPOCHS, round=round), client)]
        assert list(map(len, batches)) == [4, 4, 2] * 2
        orders |= {tuple(np.concatenate(batches[:3])), tuple(np.concatenate(batches[3:]))}
    assert len(orders) == 6
    assert all(sorted(order) == list(range(10)) for order in orders)


@pytest.mark.parametrize(
    ("work", "steps"),
    [
        (STEPS, 3),
        (replace(STEPS, accumulate=2), 3),
        (EPOCHS, 10),
        (replace(EPOCHS, accumulate=2), 6),
        (replace(EPOCHS, batch_size="full"), 2),
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_an_update_reports_the_steps_that_it_took(work, steps, together):
    assert train(task_of(), work, together=together)[1][0].steps == steps


def test_a_lone_last_example_joins_the_batch_before_it_for_batchnorm():
    task = task_of(lambda: mlp(nn.BatchNorm1d(8)), client_data=lambda client: points(client, count=9))
    assert train(task, EPOCHS)[1][0].steps == 4


@pytest.mark.parametrize("loss", ["cross-entropy", "class weights", "ignored label"])
@pytest.mark.parametrize("engine", ["single", "auto"])
def test_accumulated_batches_give_the_step_of_one_large_batch(loss, engine):
    task = task_of(loss=LOSSES[loss])
    for small, large in (
        (replace(STEPS, batch_size=2, accumulate=6), replace(STEPS, batch_size=12)),
        (replace(EPOCHS, batch_size=3, accumulate=7), replace(EPOCHS, batch_size="full")),
    ):
        [found], [expected] = (train(task, work, ["a"], engine=engine)[1] for work in (small, large))
        assert distance(found.delta, expected.delta) < 1e-5
        assert found.loss == pytest.approx(expected.loss)


def test_a_dataloader_keeps_its_own_batches_and_goes_on_where_the_last_round_ended():
    loader = DataLoader(NUMBERED, batch_size=3, drop_last=True)
    first, second, third = [[0, 1, 2]], [[3, 4, 5]], [[6, 7, 8]]
    assert rows_of(loader, EPOCHS) == [first, second, third] * 2
    assert rows_of(loader, replace(STEPS, steps=2, round=2)) == [third, first]
    assert rows_of(loader, replace(STEPS, steps=1, batch_size="full")) == [[list(range(10))]]


def test_a_dataloaders_sampler_decides_which_rows_are_the_clients():
    draws = torch.Generator()
    loader = DataLoader(NUMBERED, batch_size=5, sampler=SubsetRandomSampler([1, 3, 5, 7, 9], draws))
    found = rows_of(loader, EPOCHS)
    assert [sorted(batch) for [batch] in found] == [[1, 3, 5, 7, 9]] * 2
    assert found[0] != found[1]
    assert rows_of(loader, EPOCHS) == found  # Although its generator has moved on.
    task = task_of(
        lambda: nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 10)), test_data=lambda: loader
    )
    assert evaluator_of(task).evaluate(start(task)).examples == 5


def test_a_dataloader_keeps_its_collate_function():
    loader = DataLoader(range(4), 2, collate_fn=lambda rows: (torch.ones(2), 10 * torch.tensor(rows)))
    assert rows_of(loader, replace(EPOCHS, epochs=1)) == [[[0, 10]], [[20, 30]]]


@pytest.mark.parametrize("work", [STEPS, replace(STEPS, batch_size="full"), replace(STEPS, accumulate=2)])
def test_a_stream_gives_the_bits_of_a_list(work):
    examples = list(points("a", count=300))
    tasks = [
        task_of(client_data=lambda _, d=d: d, test_data=lambda d=d: d) for d in (examples, Streamed(examples))
    ]
    assert bits(train(tasks[0], work)[1][0]) == bits(train(tasks[1], work)[1][0])
    first, second = (evaluator_of(task).evaluate(start(task)) for task in tasks)
    assert first == second


def test_an_epoch_of_a_stream_keeps_its_order():
    assert rows_of(Streamed(NUMBERED), EPOCHS) == [[[0, 1, 2, 3]], [[4, 5, 6, 7]], [[8, 9]]] * 2
    assert rows_of(DataLoader(Streamed(NUMBERED), 6), EPOCHS) == [[[0, 1, 2, 3, 4, 5]], [[6, 7, 8, 9]]] * 2


class Endless(IterableDataset):
    def __iter__(self):
        return ((torch.ones(6), number) for number in count())


def test_an_endless_stream_needs_a_length(monkeypatch):
    class WithLength(Endless):
        def __len__(self):
            return 5

    assert rows_of(WithLength(), replace(EPOCHS, epochs=1)) == [[[0, 1, 2, 3]], [[4]]]
    monkeypatch.setattr(datasets, "MOST_COUNTED", 100)
    with pytest.raises(InputError, match="over 100 examples and no __len__"):
        rows_of(Endless(), STEPS)


def test_a_stream_that_can_be_read_only_once_is_refused():
    with pytest.raises(InputError, match="ended before its 10 examples"):
        rows_of(Streamed(iter(NUMBERED)), STEPS)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, features):
        return self.body(features)


class WithLoss(Named):
    def forward(self, features, labels):
        return F.cross_entropy(self.body(features), labels), self.body(features)


class WithPositionalTarget(Named):
    def forward(self, x, truth):
        return F.cross_entropy(self.body(x), truth)


def dict_rows(client):
    return [{"text": "a row", "features": x.tolist(), "label": int(y)} for x, y in points(client)]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": mlp, "client_data": dict_rows},
        {"model": Named, "client_data": lambda client: [row | {"id": 7} for row in dict_rows(client)]},
        {"model": WithLoss, "client_data": dict_rows, "loss": None},
        {"model": WithLoss, "loss": None},
        {"model": WithPositionalTarget, "loss": None},
    ],
)
def test_dict_rows_and_a_models_own_loss_train_and_evaluate_as_pairs_do(fields):
    tasks = [replace(task, client_test_data=task.client_data) for task in (task_of(**fields), task_of())]
    found, expected = (train(task, STEPS, engine="single")[1][0] for task in tasks)
    assert bits(found) == bits(expected)
    found, expected = (evaluator_of(task).evaluate(start(task), "a").metrics for task in tasks)
    assert found == expected
    assert "accuracy" in found
