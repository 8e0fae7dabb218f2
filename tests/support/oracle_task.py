"""The toy task of the oracle test. Client n's loss is Σ_i a_ni (w_i − c_ni)² / 2, plus noise of mean 0."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedtide import Task

IDLE_PARAMETERS = 4_200
"""Enough to make `auto` treat the model as a large one."""


class Bowl(nn.Module):
    """A row is √a, and then the first coordinate of the client's centre, which the buffer follows."""

    def __init__(self, start, large, has_buffer):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(start, dtype=torch.float32))
        self.idle = nn.Parameter(torch.zeros(IDLE_PARAMETERS)) if large else None
        self.register_buffer("level", torch.zeros(()) if has_buffer else None)

    def forward(self, rows):
        if self.level is None:
            return rows * self.w
        if self.training:
            self.level.lerp_(rows[:, -1].mean(), 0.5)
        return rows[:, :-1] * self.w


class PersonalBowl(Bowl):
    """It has one more output, which each client fits by itself."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.own = nn.Parameter(torch.zeros(1))

    def forward(self, rows):
        return torch.cat([super().forward(rows), self.own.expand(len(rows), 1)], 1)


def own_target(client):
    return (-1) ** int(client)


def loss(outputs, targets):
    return nn.functional.mse_loss(outputs, targets) * (outputs.shape[-1] / 2)


def _train(model, batches, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    for rows, targets in batches:
        optimizer.zero_grad()
        loss(model(rows), targets).backward()
        optimizer.step()


def takes_its_steps(model, data, context):
    steps = context.steps or context.epochs * -(-len(data) // context.batch_size)
    drawn = torch.randint(len(data), (steps, context.batch_size), generator=context.generator)
    _train(model, (data[rows] for rows in drawn), context)


def takes_one_pass(model, data, context):
    order = torch.randperm(len(data), generator=context.generator)
    _train(model, (data[rows] for rows in order.split(context.batch_size)), context)


def make_task(draw):
    def rows(client):
        n = int(client)
        roots, count = np.sqrt(draw.curvatures[n]), draw.sizes[n]
        noise = np.random.default_rng(n).normal(0, draw.noise, (count, len(roots)))
        inputs = np.tile(np.r_[roots, draw.centres[n, : int(draw.has_buffer)]], (count, 1))
        return torch.tensor(inputs).float(), torch.tensor(
            roots * (draw.centres[n] + noise - noise.mean(0))
        ).float()

    def with_own(inputs, targets, value):
        return TensorDataset(inputs, nn.functional.pad(targets, (0, int(draw.has_personal)), value=value))

    def client_data(client):
        data = with_own(*rows(client), own_target(client))
        return DataLoader(data, draw.loader_batch) if draw.loader_batch else data

    def test_data():
        """The optimum itself, so that the evaluation loss measures the distance to it."""
        best = torch.tensor(draw.optimum()[None]).float()
        return with_own(torch.ones(1, best.shape[1] + draw.has_buffer), best, 0)

    return Task(
        model=lambda: (PersonalBowl if draw.has_personal else Bowl)(draw.start, draw.large, draw.has_buffer),
        loss=loss,
        client_data=client_data,
        test_data=test_data,
        train={"steps": takes_its_steps, "pass": takes_one_pass}.get(draw.own_loop),
    )
