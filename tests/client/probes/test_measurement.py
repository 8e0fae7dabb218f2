from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from fedtide_client.model.built import build_model
from fedtide_client.model.inspection.layout import layout_of
from fedtide_client.probes.curvature import largest_eigenvalue
from fedtide_client.probes.measurement import answer_probe
from fedtide_client.task import Task
from fedtide_proto.errors import FedtideError, InputError
from fedtide_proto.messages import probe, training
from fedtide_proto.messages.training import LocalWork
from support.training import bits, mlp, start, task_of, trainer_of

WORK = LocalWork(1, steps=2, batch_size=8, lr=0.01)


def ask(task, work=WORK, examples=256, seconds=100.0, trainer=None):
    trainer = trainer or trainer_of(task, engine="single")
    format, state = training.NativeFormat(layout_of(build_model(task, 0))), start(task)
    model = format.write_model(state)
    request = probe.write_request(model, work, probe.Request(7, examples, seconds))
    reply = answer_probe(trainer, format, "a", request)
    return probe.read_reading(reply, len(state.parameters)) if reply else None


def classifier(rows, loss=cross_entropy):
    random = torch.Generator().manual_seed(0)
    data = TensorDataset(1 + torch.randn(rows, 10, generator=random), torch.arange(rows) % 3)
    return Task(
        model=lambda: nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 3)),
        loss=loss,
        client_data=lambda client: data,
    )


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_float32_network_reads_as_autograd_says(decay):
    task = classifier(200)
    model, (inputs, labels) = build_model(task, 0), task.client_data("a").tensors
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def losses(x):
        parts = x.split([shape.numel() for shape in shapes.values()])
        named = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        output = torch.func.functional_call(model, named, inputs)
        return cross_entropy(output, labels, reduction="none") + decay * x @ x / 2

    x = nn.utils.parameters_to_vector(model.parameters()).detach()
    each = torch.autograd.functional.jacobian(losses, x)
    hessian = torch.autograd.functional.hessian(lambda x: losses(x).mean(), x)
    sketches, figures = ask(task, replace(WORK, weight_decay=decay))
    assert sketches.gradient.norm().item() == pytest.approx(each.mean(0).norm().item(), rel=1e-4)
    assert figures.smoothness == pytest.approx(torch.linalg.eigvalsh(hessian).abs().max().item(), rel=0.01)
    assert figures.variance == pytest.approx(each.var(0, correction=0).sum().item(), rel=0.2)
    assert figures.loss == pytest.approx(losses(x).mean().item(), rel=0.1)


def test_a_layer_with_no_second_derivative_is_measured_by_differences():
    data = TensorDataset(torch.tensor([[0], [0], [0], [1]]), torch.zeros(4))
    task = Task(
        model=lambda: nn.EmbeddingBag(2, 3),
        loss=lambda y, _: y.square().sum(1).mean(),
        client_data=lambda _: data,
    )
    # The first word is in three of four examples, and y² has curvature 2.
    assert ask(task).metrics.smoothness == pytest.approx(2 * 3 / 4, rel=0.01)


def test_nothing_that_is_sent_is_one_examples_gradient():
    """Each example has a gradient along an axis of its own, so a vector shows which went into it."""

    def task(rows):
        data = TensorDataset(torch.eye(rows), torch.zeros(rows))
        return Task(
            model=lambda: nn.Linear(rows, 1, bias=False),
            loss=lambda y, _: y.mean(),
            client_data=lambda _: data,
        )

    smallest = LocalWork(1, steps=1, batch_size=1, lr=0.1)
    assert ask(task(1), smallest) is None
    assert ask(task(3), smallest) is None
    assert all(sketch.count_nonzero() >= 4 for sketch in ask(task(50), smallest, examples=1).sketches)


def test_the_count_of_gradients_is_what_the_loss_saw():
    seen = []

    def loss(output, target):
        seen.append(len(target))
        return cross_entropy(output, target)

    assert ask(classifier(50, loss)).metrics.evaluations == sum(seen)


def test_a_probe_does_not_change_later_training():
    task = task_of(lambda: mlp(nn.Dropout()))
    trainer = trainer_of(task)
    [before] = trainer.train(start(task), WORK, ["a"])
    assert ask(task, trainer=trainer)
    assert bits(trainer.train(start(task), WORK, ["a"])[0]) == bits(before)


def test_a_client_out_of_time_gives_up():
    with pytest.raises(FedtideError, match=r"probes\.deadline"):
        ask(classifier(50), seconds=-1.0)


def test_invalid_data_fails_the_probe_without_being_bad_input():
    task = classifier(50)
    trainer = trainer_of(replace(task, client_data=lambda _: None))
    with pytest.raises(FedtideError, match="returned NoneType") as failure:
        ask(task, trainer=trainer)
    assert not isinstance(failure.value, InputError)


@given(st.integers(0, 2**32), st.integers(1, 500), st.sampled_from([-3.0, 0.0, 3.0]))
def test_lanczos_comes_close_to_the_largest_eigenvalue_from_below(seed, size, outlier):
    random = np.random.default_rng(seed)
    spectrum = torch.tensor([outlier, *random.uniform(0.1, 1, size + 20)])
    first = torch.tensor(random.choice([-1.0, 1.0], len(spectrum)))
    assert 0.9 <= largest_eigenvalue(spectrum.mul, first) / spectrum.abs().max() <= 1 + 1e-9


def test_a_sketch_keeps_the_distances_of_a_large_structured_model():
    one, other = torch.ones(512, 4096), torch.linspace(0, 1, 4096).expand(512, -1)
    sketch = probe.Sketcher(0, one.numel())
    apart = sketch(one.flatten()) - sketch(other.flatten())
    assert apart.shape == (probe.SKETCH,)
    assert float(apart @ apart) == pytest.approx((one - other).square().sum().item(), rel=0.07)
