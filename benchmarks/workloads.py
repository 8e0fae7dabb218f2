"""The models and data of the simulator's benchmark. But for the built-in tasks, the data is random."""

import multiprocessing
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from fedtide.tasks.fashion_mnist import make_task

CLIENTS, CLASSES, WORDS = 250, 10, 1000
IDS = [str(number) for number in range(CLIENTS)]


def mlp():
    """McMahan and others' 2NN, with 199,210 parameters."""
    layers = nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, CLASSES)
    return nn.Sequential(nn.Flatten(), *layers)


def cnn():
    """Their CNN, with 1,663,370 parameters."""
    first = nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(
        *first, *second, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, CLASSES)
    )


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        first = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after))
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1, stride)

    def forward(self, x):
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet():
    """ResNet-8 for CIFAR."""
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    return nn.Sequential(*stem, Residual(16, 16), Residual(16, 32), Residual(32, 64), *head)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(WORDS, 64), nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, x):
        return self.head(self.body(self.embed(x))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, 128), nn.Parameter(torch.zeros(32, 128))
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, x):
        return self.head(self.body(self.embed(x) + self.places).mean(1))


def images(*shape):
    return lambda count: torch.randn(count, *shape)


def words(count):
    return torch.randint(WORDS, (count, 32))


class Workload(NamedTuple):
    model: object
    inputs: object
    """Makes so many. None stands for the built-in FashionMNIST task."""
    rounds: int
    epochs: bool = False

    def tensors(self):
        """Every client's examples as float tensors, which is the best case for the peers."""
        if self.inputs is None:
            subsets = map(make_task(clients=IDS, seed=0).client_data, IDS)
            return [subset.dataset.take(torch.from_numpy(subset.indices)) for subset in subsets]
        torch.manual_seed(0)
        uneven = np.random.default_rng(0).lognormal(4.0, 0.9, CLIENTS).clip(8, 600).astype(int)
        counts = uneven.tolist() if self.epochs else [80] * CLIENTS
        return [(self.inputs(count), torch.randint(CLASSES, (count,))) for count in counts]


def built_in(model):
    return make_task(clients=IDS, seed=0, model=model).model()


def both_ways(**models):
    return {
        f"{name}-{way}": Workload(*own, epochs=way == "epochs")
        for name, own in models.items()
        for way in ("steps", "epochs")
    }


BUILT_IN = {
    name: Workload(partial(built_in, name), None, rounds)
    for name, rounds in (("linear", 100), ("mlp", 60), ("cnn", 6))
}
OWN = both_ways(
    mlp=(mlp, images(1, 28, 28), 40),
    cnn=(cnn, images(1, 28, 28), 4),
    resnet=(resnet, images(3, 32, 32), 4),
    lstm=(Lstm, words, 12),
    transformer=(Transformer, words, 4),
)


def pin(others):
    """With PIN=1, give this thread and the `others` a core each. A busy machine would put two on one."""
    if os.environ.get("PIN") and others:
        for core, id in enumerate([0, *others]):
            os.sched_setaffinity(id, {core % os.cpu_count()})


def pin_workers(record):
    pin([child.pid for child in multiprocessing.active_children()])
