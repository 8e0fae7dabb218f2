import random
import traceback

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from fedtide_client.model.built import build_model
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork, Update
from support.training import CLIENTS, Net, bits, distance, mlp, points, start, task_of, train, trainer_of

WORK = LocalWork(round=1, steps=3, batch_size=4, lr=0.1)


class Noisy(Dataset):
    """Draws from all three global generators, as third-party transforms do."""

    def __init__(self, client):
        self.inputs = torch.randn(10, 6)

    def __len__(self):
        return 10

    def __getitem__(self, row):
        return self.inputs[row] + torch.randn(6) + np.random.rand() + random.random(), row % 3


class Forgetful(nn.Module):
    """Keeps state in every place that `state_dict` does not see."""

    def __init__(self):
        super().__init__()
        self.body, self.calls, self.seen, self.total = mlp(), 0, [], torch.zeros(())
        self.register_buffer("trace", torch.zeros(6), persistent=False)
        self.register_buffer("ones", torch.ones(1).expand(6), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.total.add_(x.mean())
        self.trace.add_(x.mean(0))
        return self.body(x * self.ones + self.trace + self.total + self.calls)


def global_states():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


@pytest.mark.parametrize(
    "task",
    [
        task_of(lambda: mlp(nn.BatchNorm1d(8), nn.Dropout())),
        task_of(lambda: mlp(nn.RReLU()), client_data=Noisy),
        task_of(client_data=Noisy, augment=lambda x, draws: x + torch.rand(6, generator=draws)),
        task_of(Forgetful),
    ],
    ids=["dropout", "global generators", "augment", "hidden state"],
)
def test_a_clients_bits_depend_on_neither_the_other_clients_nor_their_order(task):
    found = global_states()
    trainer, state = trainer_of(task), start(task, CLIENTS)
    together = trainer.train(state, WORK, CLIENTS)
    kept = [bits(update) for update in together]
    backwards = trainer.train(state, WORK, CLIENTS[::-1])
    assert global_states() == found
    torch.rand(1), np.random.rand(), random.random()
    alone = [train(task, WORK, [client])[1][0] for client in CLIENTS]
    assert kept == [bits(update) for update in alone] == [bits(update) for update in backwards[::-1]]
    trainer.train(state, LocalWork(2, 1, 4, 1.0), CLIENTS)
    assert [bits(update) for update in together] == kept
    assert all(map(torch.equal, state, start(task, CLIENTS)))


def test_dropout_and_reading_draw_anew_for_each_client_and_round():
    one = TensorDataset(torch.ones(1, 6), torch.tensor([0]))
    for task in (
        task_of(lambda: mlp(nn.Dropout()), client_data=lambda _: one),
        task_of(client_data=lambda _: one, augment=lambda x, draws: x + torch.rand(6, generator=draws)),
    ):
        updates = [update for round in (1, 2) for update in train(task, LocalWork(round, 2, 4, 0.1))[1]]
        assert len({update.loss for update in updates}) == 6


def test_the_initial_model_follows_from_the_seed():
    first, again, other = (build_model(task_of(), seed)[0].weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("together", [False, True])
def test_batchnorm_statistics_and_counter_come_back(together):
    task = task_of(
        lambda: nn.Sequential(nn.BatchNorm1d(6), mlp()),
        client_data=lambda _: TensorDataset(torch.full((2, 6), 5.0), torch.tensor([0, 1])),
    )
    _, updates = train(task, WORK, together=together)
    expected = [5 * (1 - 0.9**3)] * 6 + [0.9**3] * 6
    assert updates[2].float_buffers.tolist() == pytest.approx(expected)
    assert (updates[2].int_buffers.tolist(), updates[2].examples) == ([3], 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models_run_in_their_dtype_and_keep_small_steps(dtype):
    def forward(net, x):
        assert x.dtype == net.body[0].weight.dtype == dtype
        return net.body(x)

    work = LocalWork(1, 3, 4, lr=1e-5)
    _, updates = train(task_of(lambda: Net(forward, body=mlp()).to(dtype)), work)
    assert updates[0].delta.dtype == torch.float32
    assert distance(updates[0].delta, train(task_of(), work)[1][0].delta) < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_numpy_float64_data_trains_a_model_of_any_precision(dtype):
    task = task_of(
        lambda: nn.Linear(1, 1, bias=False).to(dtype),
        loss=nn.functional.mse_loss,
        client_data=lambda _: [(np.ones(1), np.full(1, 2.0))],
    )
    _, updates = train(task, LocalWork(1, 1, 4, lr=0.5))
    assert (start(task).parameters + updates[0].delta).item() == pytest.approx(2.0, rel=1e-3)


@pytest.mark.parametrize("together", [False, True])
def test_scalar_tied_unused_and_frozen_parameters_and_bool_buffers(together):
    def model():
        scale = nn.Parameter(torch.tensor(2.0))
        net = Net(
            lambda net, x: x * net.scale * net.again * net.fixed * net.mask,
            scale=scale,
            again=scale,
            unused=nn.Parameter(torch.ones(2)),
            fixed=nn.Parameter(torch.tensor(1.0), requires_grad=False),
        )
        net.register_buffer("mask", torch.tensor([True, False]))
        return net

    task = task_of(model, loss=lambda y, _: y.mean(), client_data=lambda _: [(torch.ones(2), 0)])
    options = {"together": together, "frozen": {"fixed": torch.tensor(3.0)}}
    _, updates = train(task, LocalWork(1, 1, 4, lr=1.0), **options)
    # The loss is 3 s² / 2, whose slope at s = 2 is 6.
    assert updates[1].delta.tolist() == [-6.0, 0.0, 0.0]
    assert updates[1].int_buffers.tolist() == [1, 0]


def test_a_buffer_that_the_model_replaces_comes_back():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(6, 3)
            self.register_buffer("seen", torch.tensor(10))

        def forward(self, x):
            self.seen = self.seen + len(x)
            return super().forward(x)

    assert [update.int_buffers.item() for update in train(task_of(Counting), WORK)[1]] == [22] * 3


def test_collated_dicts_reach_the_model_as_keyword_arguments():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(128, 3, sparse=True)

        def forward(self, *, letters, offsets):
            return self.bag(letters, offsets)

    def collate(texts):
        letters = torch.tensor(list("".join(texts).encode()))
        offsets = torch.tensor([0, *map(len, texts[:-1])]).cumsum(0)
        return {"letters": letters, "offsets": offsets}, torch.tensor([len(text) for text in texts])

    task = task_of(Text, collate=collate, client_data=lambda client: [client, client + "z"])
    _, (update,) = train(task, LocalWork(1, 2, "full", 0.1), ["a"])
    assert update.delta.view(128, 3).any(1).nonzero().flatten().tolist() == list(b"az")


@pytest.mark.parametrize("together", [False, True])
def test_every_kind_of_data_set_gives_the_same_bits(together):
    class Halved(TensorDataset):
        def __getitem__(self, row):
            inputs, target = super().__getitem__(row)
            return inputs / 2, target

    inputs, targets = points("a").tensors
    backwards = Subset(TensorDataset(inputs.flip(0), targets.flip(0)), range(20))
    kinds = [
        points("a"),
        list(points("a")),
        [(x.numpy(), int(y)) for x, y in points("a")],
        Subset(backwards, [-1 - row for row in range(20)]),
        Subset(Halved(inputs * 2, targets), torch.arange(20)),
    ]
    found = [train(task_of(client_data=lambda _, d=data: d), WORK, together=together) for data in kinds]
    assert all(bits(updates[0]) == bits(found[0][1][0]) for _, updates in found)


def test_a_model_may_write_to_its_input_without_harm_to_the_data():
    data = points("a")

    def shifted():
        return Net(lambda net, x: net.body(x.add_(net.shift)), body=mlp(), shift=nn.Parameter(torch.ones(6)))

    for options in ({"engine": "single"}, {}, {"together": True}):
        train(task_of(shifted, client_data=lambda _: data), WORK, **options)
    assert torch.equal(data.tensors[0], points("a").tensors[0])


def test_only_the_clients_asked_for_are_loaded_and_only_once():
    loaded = []
    task = task_of(client_data=lambda client: loaded.append(client) or points(client))
    trainer = trainer_of(task)
    assert trainer.examples("b") == 20
    trainer.train(start(task_of()), WORK, ["b", "c"])
    assert loaded == ["b", "c"]


@pytest.mark.parametrize("together", [False, True])
def test_a_failure_is_one_clients_alone_and_shows_the_users_frames(together):
    def load(client):
        if client == "a":
            raise FileNotFoundError("a.csv")
        inputs, targets = points(client).tensors
        return TensorDataset(inputs, targets + 7 * (client == "b"))

    def my_loss(output, target):
        return nn.functional.cross_entropy(output, target)

    task = task_of(client_data=load, loss=my_loss)
    trainer = trainer_of(task, together=together)
    missing, mislabelled, good = trainer.train(start(task), WORK, CLIENTS)
    assert "in load" in "".join(traceback.format_exception(missing))
    assert "in my_loss" in "".join(traceback.format_exception(mislabelled))
    assert isinstance(good, Update)
    assert distance(good.delta, train(task_of(), WORK, ["c"])[1][0].delta) < 1e-5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"client_data": lambda _: []}, r"client_data\('a'\) returned no examples"),
        ({"client_data": lambda _: None}, "returned NoneType"),
        ({"client_data": lambda c: DataLoader(points(c), batch_size=None)}, "batch_size=None"),
        ({"client_data": lambda c: iter(points(c))}, "returned iterator"),
        ({"client_data": lambda _: [{"x": [1] * n, "y": 2} for n in range(9)]}, "'x' differ in length"),
        ({"loss": None}, "no `loss`, and the model returned none"),
        ({"client_data": lambda c: points(c).tensors}, "TensorDataset"),
        ({"client_data": lambda c: list(points(c).tensors)}, "TensorDataset"),
        ({"client_data": lambda c: TensorDataset(torch.ones(2, 6))}, r"not \(input, target\) pairs"),
        ({"client_data": lambda _: ["one text", "another"]}, "collate"),
        ({"client_data": lambda _: [(object(), 1)]}, "collate"),
        ({"collate": lambda examples: {}}, "`collate` must return"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"shape \[4\]"),
        ({"loss": lambda output, _: output.sum().item()}, "returned float"),
        ({"loss": lambda output, _: output.sum().detach()}, "does not depend"),
        ({"model": mlp()}, "Give a function"),
        ({"model": lambda: None}, "returned NoneType"),
    ],
)
def test_a_malformed_task_gets_a_message(fields, message):
    with pytest.raises(InputError, match=message):
        train(task_of(**fields), WORK)
