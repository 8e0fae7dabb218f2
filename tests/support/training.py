"""Small tasks for the tests of local training and evaluation."""

from dataclasses import replace

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedtide.runtime.initial_model import initial_model
from fedtide_client.evaluation.evaluator import Evaluator
from fedtide_client.model.local_model import ModelConfig
from fedtide_client.task import Task
from fedtide_client.training.trainer import Trainer

CLIENTS = ["a", "b", "c"]


class Net(nn.Module):
    """A user's own module: `forward(self, x)` over named parts."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *(middle or [nn.Tanh()]), nn.Linear(8, 3))


def points(client, shape=(6,), count=20):
    generator = torch.Generator().manual_seed(sum(client.encode()))
    return TensorDataset(
        torch.randn(count, *shape, generator=generator), torch.randint(3, (count,), generator=generator)
    )


def task_of(model=mlp, **fields):
    return Task(**{"model": model, "loss": nn.functional.cross_entropy, "client_data": points} | fields)


def start(task, clients=()):
    """The initial state, of the model as built or as tried on the data of `clients`."""
    return initial_model(replace(task, test_data=None), 0, None, clients=clients)[1]


def trainer_of(task, device="cpu", frozen=None, layout=None, **options):
    return Trainer(ModelConfig(task, 0, device, frozen, layout), **options)


def evaluator_of(task, frozen=None, layout=None, training_batch_size=32, batch_size=None):
    return Evaluator(ModelConfig(task, 0, "cpu", frozen, layout, training_batch_size), batch_size)


def train(task, work, clients=CLIENTS, shifts=None, **options):
    """Return the engine that a new Trainer chose, and its updates."""
    trainer = trainer_of(task, **options)
    trainer.prepare(clients[0], work)
    updates = trainer.train(start(task, clients), work, clients, shifts)
    for update in updates:
        if isinstance(update, Exception):
            raise update
    return trainer.engine, updates


def distance(found, expected):
    return float((found.double() - expected).norm() / expected.norm())


def bits(update):
    tensors = update.delta, update.float_buffers, update.int_buffers
    return [tensor.numpy().tobytes() for tensor in tensors], update.loss, update.examples
