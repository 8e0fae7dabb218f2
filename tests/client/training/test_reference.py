"""Batches with no label, mixed precision, full batches and modes."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from fedtide_client.model.built import BuiltModel, build_model
from fedtide_client.model.inspection import memory
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support.layers import Centred
from support.losses import LOSSES
from support.training import Net, distance, mlp, points, task_of, train, trainer_of

FULL = LocalWork(1, 1, "full", 0.1)


def by_hand(output, target):
    labelled = target >= 0
    return (F.cross_entropy(output, target.clamp(min=0), reduction="none") * labelled).sum() / labelled.sum()


def returning_early(output, target):
    return F.cross_entropy(output, target) if (target >= 0).any() else torch.tensor(0.0)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("loss", [F.cross_entropy, by_hand, returning_early])
def test_a_batch_with_no_label_moves_nothing_and_is_not_divergence(loss, together):
    def labelled(count):
        data = TensorDataset(torch.ones(8, 6), torch.tensor([1] * count + [-100] * (8 - count)))
        return task_of(loss=loss, client_data=lambda _: data)

    work = LocalWork(1, 0, 1, 0.1, epochs=1)
    [one], [none] = (train(labelled(count), work, ["a"], together=together)[1] for count in (1, 0))
    [expected] = train(labelled(8), LocalWork(1, 1, 1, 0.1), ["a"])[1]
    assert distance(one.delta, expected.delta) < 1e-5
    assert one.loss == pytest.approx(expected.loss / (8 if loss is returning_early else 1))
    assert (none.delta.count_nonzero(), none.loss) == (0, 0)
    [drawn] = train(labelled(1), LocalWork(1, 20, 1, 0.1), ["a"], together=together)[1]
    assert 0 < drawn.loss < expected.loss


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_is_a_plain_loop_under_autocast(precision):
    task = task_of()
    model, (inputs, targets) = build_model(task, 0), points("a").tensors
    with torch.autocast("cpu", getattr(torch, precision)):
        loss = task.loss(model(inputs), targets)
    expected = parameters_to_vector(torch.autograd.grad(2**14 * loss, list(model.parameters()))) / 2**14
    [found], [exact] = (train(task, replace(FULL, precision=p), ["a"])[1] for p in (precision, "float32"))
    assert distance(found.delta, -0.1 * expected) < 1e-6 < 1e-5 < distance(found.delta, exact.delta)


@pytest.mark.parametrize("size", [1e-7, 100.0])
def test_float16_loses_no_step_to_a_tiny_or_a_large_gradient(size):
    task = task_of(loss=lambda output, target: size * F.cross_entropy(output, target))
    [found], [exact] = (train(task, replace(FULL, precision=p), ["a"])[1] for p in ("float16", "float32"))
    assert distance(found.delta, exact.delta) < 0.01


def many(*middle, loss="cross-entropy"):
    return task_of(
        lambda: mlp(*(kind() for kind in middle)),
        loss=LOSSES[loss],
        client_data=lambda c: points(c, count=513),
    )


@pytest.mark.parametrize("loss", ["cross-entropy", "class weights", "ignored label"])
def test_a_full_batch_of_a_mean_goes_through_the_model_in_chunks(loss):
    sizes = []
    task = replace(
        many(loss=loss),
        model=lambda: Net(lambda net, x: sizes.append(len(x)) or net.body(x), body=mlp(nn.Dropout())),
    )
    train(task, FULL, ["a"])
    assert (sizes[-3:], max(sizes)) == ([171] * 3, 256)


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (many(lambda: nn.BatchNorm1d(8)), "keeps state"),
        (many(nn.Dropout, Centred), "depends on the others"),
        (many(lambda: Net(lambda _, x: x / x.max())), "depends on the others"),
        (many(loss="ranking"), "not a mean"),
    ],
)
def test_a_full_batch_that_cannot_be_split_and_does_not_fit_is_refused_before_training(
    task, cause, monkeypatch
):
    monkeypatch.setattr(memory, "MOST_BYTES", 10_000)
    with pytest.raises(InputError, match=f"all 513 examples of client_data.*{cause}"):
        trainer_of(task).prepare("a", FULL)


def test_a_ranking_loss_is_not_taken_for_a_mean_where_all_outputs_are_alike():
    def faint():
        return Net(lambda net, x: net.body(x) * 1e-7, body=nn.Linear(6, 3, bias=False))

    task = replace(many(loss="ranking"), model=faint)
    model, (inputs, targets) = build_model(task, 0), task.client_data("a").tensors
    [expected] = torch.autograd.grad(task.loss(model(inputs), targets), model.body.weight)
    assert distance(train(task, FULL, ["a"])[1][0].delta, -0.1 * expected.flatten()) < 1e-5


def block():
    return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())


def frozen():
    return block().requires_grad_(False)


def with_new_head():
    pretrained = nn.Sequential(frozen(), block()).eval()
    return pretrained.append(nn.Linear(6, 3))


def with_fixed_statistics():
    model = block()
    model[1].eval()
    return model


@pytest.mark.parametrize(
    ("model", "in_eval_mode"),
    [
        (lambda: nn.Sequential(frozen().eval(), block()), ["0", "0.0", "0.1", "0.2"]),
        (lambda: nn.Sequential(frozen(), block()), []),
        (lambda: nn.Sequential(frozen(), block()).eval(), []),
        (lambda: nn.Sequential(block().eval(), nn.Linear(6, 3)), []),
        (with_new_head, ["0", "0.0", "0.1", "0.2"]),
        (with_fixed_statistics, ["1"]),
        (lambda: nn.Sequential(nn.Dropout().eval(), block()), ["0"]),
    ],
)
def test_only_what_the_user_put_in_eval_mode_stays_in_it(model, in_eval_mode):
    built = BuiltModel(task_of(model), 0, torch.device("cpu"))
    built.set_mode(training=False)
    built.set_mode(training=True)
    assert [name for name, module in built.module.named_modules() if not module.training] == in_eval_mode
