"""The accelerated engine gives the results of the model's own code, or leaves the client to that code."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fedtide_client.training.fast import fourier, kernels, products
from fedtide_client.training.reference import REFERENCE
from fedtide_proto.messages.training import LocalWork
from support.training import Net, bits, distance, points, task_of, train

WORK = LocalWork(round=1, steps=0, epochs=1, batch_size=8, lr=0.05)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@given(pairs(1, 4), pairs(1, 7), pairs(0, 8), pairs(0, 4), st.integers(1, 3))
def test_the_transform_gives_the_direct_convolution_and_its_gradients(
    channels, kernel, beyond, padding, batch
):
    torch.manual_seed(0)
    size = [max(1, side + more - 2 * pad) for side, more, pad in zip(kernel, beyond, padding, strict=True)]
    images = torch.randn(batch, channels[0], *size, requires_grad=True)
    weight = torch.randn(channels[1], channels[0], *kernel, requires_grad=True)
    expected, found = (
        F.conv2d(images, weight, padding=padding),
        fourier.Convolution.apply(images, weight, padding),
    )
    error = torch.randn_like(expected)
    both = [(own, *torch.autograd.grad(own, (images, weight), error)) for own in (found, expected)]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("images", "kernel", "pays"),
    [
        ((16, 32, 14, 14), (32, 32, 5, 5), True),
        ((16, 1, 28, 28), (32, 1, 5, 5), False),
        ((16, 32, 28, 28), (64, 32, 3, 3), False),
    ],
)
def test_the_transform_is_chosen_for_wide_kernels_over_many_channels(images, kernel, pays):
    assert (fourier.saving(images, kernel, (kernel[2] // 2,) * 2) > kernels.FOURIER_SAVING) == pays


def around(change, **parts):
    """A task whose model applies `change(net, images)` to the 4 channels of a convolution."""

    def forward(net, x):
        return net.last(change(net, net.first(x)).view(len(x), -1))

    def model():
        own = {name: make() for name, make in parts.items()}
        return Net(forward, first=nn.Conv2d(2, 4, 3, padding=1), last=nn.Linear(144, 3), **own)

    return task_of(model, client_data=lambda client: points(client, (2, 6, 6)))


def layers(*makers):
    return around(lambda net, h: net.body(h), body=lambda: nn.Sequential(*(make() for make in makers)))


def through_a_view(_, h):
    h.view(len(h), -1)[:, :50].mul_(0)
    return h


def through_a_copy(_, h):
    return h + h.permute(0, 2, 3, 1).contiguous().mul_(2).mean()


def penalty(net, h):
    (slope,) = torch.autograd.grad(net.inner(h).tanh().sum(), h, create_graph=True)
    return h + slope


def checkpointed(reentrant):
    return around(lambda _, h: checkpoint(lambda own: F.dropout(own, 0.3), h, use_reentrant=reentrant))


ACCELERATED = {
    "paddings": layers(
        lambda: nn.Conv2d(4, 4, 5, padding="same"),
        lambda: nn.ReLU(inplace=True),
        lambda: nn.Conv2d(4, 4, (3, 5), padding=(1, 2), padding_mode="reflect", bias=False),
        lambda: nn.Conv2d(4, 4, 1, padding="valid"),
    ),
    "strides, groups and dilation": layers(
        lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=2),
        lambda: nn.Upsample(6),
        lambda: nn.Conv2d(4, 4, 3, 1, 2, 2),
    ),
    "norms and pools": layers(
        lambda: nn.BatchNorm2d(4), lambda: nn.MaxPool2d(3, 1, 1), lambda: nn.GroupNorm(2, 4)
    ),
    "dropouts": layers(nn.Dropout, lambda: nn.Dropout(0.2, inplace=True), lambda: nn.Dropout2d(0.2)),
    "noise": around(lambda _, h: h + torch.randn_like(h) * torch.rand_like(h)),
    "dropout on patches": around(lambda _, h: F.dropout(h.flatten(2).mT).contiguous()),
    "branch on data": around(lambda _, h: h if h.sum() > 0 else -h),
    "keywords": around(lambda net, h: F.conv2d(h, weight=net.first.weight.repeat(1, 2, 1, 1), padding=1)),
    "weights written to": around(lambda net, h: h + 0 * net.last.bias.data.mul_(0.5).sum()),
}
LEFT_ALONE = {
    "view written to": around(through_a_view),
    "copy written to": around(through_a_copy),
    "second derivative": around(penalty, inner=lambda: nn.Conv2d(4, 4, 3, padding=1)),
    "strides assumed": around(lambda _, h: h.as_strided(h.shape, (144, 36, 6, 1))),
    "strides read": around(lambda _, h: h * h.stride(1)),
    "alpha dropout": layers(lambda: nn.AlphaDropout(0.3)),
    "noise in place": around(lambda _, h: h + torch.empty_like(h).normal_()),
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


def assert_accelerated(task, monkeypatch):
    expected = train(task, WORK, engine="single")[1]
    monkeypatch.setattr(REFERENCE, "train", None)
    engine, updates = train(task, WORK)
    assert engine == "accelerated"
    for update, reference in zip(updates, expected, strict=True):
        assert distance(update.delta, reference.delta) < 1e-4
        torch.testing.assert_close(update.float_buffers, reference.float_buffers)


@pytest.mark.parametrize("saving", [-1, 99], ids=["transform", "direct"])
@pytest.mark.parametrize("name", ACCELERATED)
def test_the_kernels_agree_with_the_models_own(name, saving, monkeypatch):
    monkeypatch.setattr(kernels, "FOURIER_SAVING", saving)
    assert_accelerated(ACCELERATED[name], monkeypatch)


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_a_model_that_the_kernels_would_get_wrong_runs_as_it_is(name, monkeypatch):
    monkeypatch.setattr(kernels, "FOURIER_SAVING", -1)
    found, expected = (train(LEFT_ALONE[name], WORK, engine=engine)[1] for engine in ("auto", "single"))
    assert list(map(bits, found)) == list(map(bits, expected))


def test_products_go_through_onednn_only_in_float32_and_torchs_setting_comes_back(monkeypatch):
    def model():
        layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, activation="gelu")
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(256, 3))

    task, before = (
        task_of(model, client_data=lambda client: points(client, (4, 64))),
        torch.backends.mkldnn.matmul.fp32_precision,
    )
    monkeypatch.setattr(products, "BREAK_EVEN", 0)
    monkeypatch.setattr(products, "_is_faster", products.keeps_every_digit)
    if products.keeps_every_digit():
        assert_accelerated(task, monkeypatch)
    else:  # On Intel's AMX.
        assert train(task, WORK)[0] == "single"
    assert torch.backends.mkldnn.matmul.fp32_precision == before
