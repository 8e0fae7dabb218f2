"""Layers of many kinds, which all map WIDTH features to WIDTH features."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from fedtide import Task

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


class Layer(nn.Module):
    """A linear layer, around which a subclass does something of its own."""

    def __init__(self):
        super().__init__()
        self.inner = linear()


class Teacher(Layer):
    """A frozen moving average, written through `.data` so that no version counter shows it."""

    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.inner).requires_grad_(False)

    def forward(self, x):
        if self.training:
            for slow, fast in zip(self.teacher.parameters(), self.inner.parameters(), strict=True):
                slow.data = 0.9 * slow.data + 0.1 * fast.data
        return self.inner(x) + self.teacher(x.detach())


class TargetNetwork(Teacher):
    """Copies its weights only on every seventh step, and counts the steps in a plain attribute."""

    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, x):
        self.steps += self.training
        if self.training and self.steps % 7 == 0:
            self.teacher.load_state_dict(self.inner.state_dict())
        return self.inner(x) + self.teacher(x.detach())


class Clamped(Layer):
    def forward(self, x):
        self.inner.weight.data.clamp_(-0.3, 0.3)
        return self.inner(x)


class Unused(Layer):
    def forward(self, x):
        return x


class DataInitialised(nn.Module):
    """Sets a trainable parameter from its first batch, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(WIDTH)), False

    def forward(self, x):
        if self.training and not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready = True
        return x + self.shift


class RunningMean(nn.Module):
    """Its mean starts as `first`, and lives in a buffer of either kind or in a plain attribute."""

    def __init__(self, first, persistent):
        super().__init__()
        if persistent is None:
            self.mean = first
        else:
            self.register_buffer("mean", first, persistent=persistent)

    def forward(self, x):
        unset = self.mean is None or not self.mean.numel()
        if self.training:
            self.mean = x.detach().mean(0) if unset else 0.8 * self.mean + 0.2 * x.detach().mean(0)
        return x if unset and not self.training else x - self.mean


class Resized(nn.Module):
    """Resizes its buffer in place, as quantisation's observers do."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.tensor([]))

    def forward(self, x):
        if self.training:
            if not self.peak.numel():
                self.peak.resize_(WIDTH).fill_(1)
            self.peak.copy_(torch.maximum(self.peak, x.detach().abs().amax(0)))
        return x / self.peak.clone() if self.peak.numel() else x


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = 2.0

    def forward(self, x):
        if self.training:
            self.temperature *= 0.95
        return x / self.temperature


class Logging(Layer):
    """Keeps its activations and a mask, neither of which changes any output."""

    def __init__(self):
        super().__init__()
        self.history, self.rows = [], 0
        self.register_buffer("ones", None, persistent=False)

    def forward(self, x):
        if len(x) != self.rows:
            self.rows, self.ones = len(x), torch.ones_like(x)
        self.last = self.inner(x) * self.ones
        self.history.append(self.last.detach())
        return self.last


class ExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = {"name": "extra", "calls": 0, "totals": [torch.zeros(WIDTH, dtype=torch.float64)]}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, x):
        if self.training:
            self.state["calls"] += 1
            self.state["totals"][0] += x.detach().mean(0)
        return x - (self.state["totals"][0] / (1 + self.state["calls"])).to(x.dtype)


class Graph(nn.Module):
    def __init__(self, place, layout=torch.sparse_coo):
        super().__init__()
        matrix = (torch.eye(WIDTH) + torch.eye(WIDTH).roll(1, 0)).to_sparse(layout=layout) * 0.5
        self.decays = place == "changing buffer"
        if "buffer" in place:
            self.register_buffer("matrix", matrix)
        else:
            self.matrix = nn.Parameter(matrix) if place == "parameter" else matrix

    def forward(self, x):
        if self.decays and self.training:
            self.matrix = self.matrix * 0.9
        return torch.sparse.mm(self.matrix.to(x.dtype), x.T).T


class BuiltOnFirstUse(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = None

    def forward(self, x):
        if self.inner is None:
            self.inner = nn.Linear(x.shape[1], WIDTH, dtype=x.dtype)
        return self.inner(x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        if self.training:
            self.calls = self.calls + 1
        return x * (1 + 1 / (1 + self.calls))


class Words(nn.Module):
    """Looks up the place of each row's largest feature in a table that renormalises what it returns."""

    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, **options)

    def forward(self, x):
        return x + self.table(x.argmax(1))


class Sequence(nn.Module):
    """Reads each row as two steps of three features."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        output = self.inner(x.reshape(-1, 2, 3))
        return (output[0] if isinstance(output, tuple) else output).flatten(1)


class Hooked(Layer):
    """Reads an activation that a hook has put into a dict."""

    def __init__(self):
        super().__init__()
        self.features = features = {}
        self.inner.register_forward_hook(lambda _, __, output: features.update(inner=output))

    def forward(self, x):
        return self.inner(x).tanh() + self.features["inner"]


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Checkpointed(nn.Module):
    """Its BatchNorm runs again in the backward pass, and so moves its statistics twice."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH))

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class Force(Layer):
    """Returns the gradient of an energy, as physics-informed models do."""

    def forward(self, x):
        return torch.func.grad(lambda place: self.inner(place).tanh().sum())(x)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def normalised():
    return nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))


TRACEABLE = {
    "linear": linear,
    "tanh": nn.Tanh,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "dropout": lambda: nn.Dropout(0.3),
    "frozen": lambda: normalised().requires_grad_(False),
    "frozen in eval mode": lambda: normalised().requires_grad_(False).eval(),
    "tied": tied,
    "unused": Unused,
    "centred": Centred,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d()),
    "convolution": lambda: Sequence(nn.Conv1d(2, 2, 3, padding=1)),
}
LAYERS = TRACEABLE | {
    "teacher": Teacher,
    "target network": TargetNetwork,
    "clamped": Clamped,
    "initialised from data": DataInitialised,
    "buffer": lambda: RunningMean(torch.zeros(WIDTH), True),
    "buffer that starts as a number": lambda: RunningMean(torch.zeros(()), True),
    "buffer that starts empty": lambda: RunningMean(torch.empty(0), True),
    "buffer that starts as None": lambda: RunningMean(None, True),
    "non-persistent buffer": lambda: RunningMean(torch.zeros(WIDTH), False),
    "plain tensor": lambda: RunningMean(None, None),
    "resized buffer": Resized,
    "annealed": Annealed,
    "logging": Logging,
    "extra state": ExtraState,
    "sparse buffer": lambda: Graph("buffer"),
    "compressed sparse buffer": lambda: Graph("buffer", torch.sparse_csr),
    "changing sparse buffer": lambda: Graph("changing buffer"),
    "sparse attribute": lambda: Graph("attribute"),
    "built on first use": BuiltOnFirstUse,
    "renormalised": lambda: Words(max_norm=1.0),
    "frozen and renormalised": lambda: Words(max_norm=1.0).requires_grad_(False),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(linear()),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(linear()),
    "hook": Hooked,
    "checkpointed": Checkpointed,
    "gradient of its input": Force,
    "compiled": lambda: torch.compile(normalised(), backend="eager"),
    "lazy instance norm": lambda: Sequence(nn.LazyInstanceNorm1d()),
    "recurrent": lambda: Sequence(nn.GRU(3, 3, batch_first=True)),
    "attention": lambda: Sequence(nn.TransformerEncoderLayer(3, 1, 4, batch_first=True)),
    "batch statistics": lambda: nn.BatchNorm1d(WIDTH, track_running_stats=False),
}
if hasattr(torch.jit, "script"):  # The newest torch has none.
    LAYERS |= {
        "scripted": lambda: torch.jit.script(normalised()),
        "scripted in eval mode": lambda: torch.jit.script(normalised().requires_grad_(False).eval()),
        "scripted counter": lambda: torch.jit.script(Counting()),
    }


def make_task(kinds: list[str]):
    """A model with these kinds of layer, for whole runs."""

    def points(client):
        inputs = torch.randn(20, WIDTH, generator=torch.Generator().manual_seed(sum(client.encode())))
        return TensorDataset(inputs, inputs[:, :3].argmax(1))

    return Task(
        model=lambda: nn.Sequential(*(LAYERS[kind]() for kind in kinds), nn.Linear(WIDTH, 3)),
        loss=F.cross_entropy,
        client_data=points,
        test_data=lambda: points("test"),
    )
