"""Whole runs in which client n's rows all hold centres[n], so the optimum is their target-weighted mean."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtide


class Point(nn.Module):
    def __init__(self, start, idle):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([start]))
        self.idle = nn.Parameter(torch.zeros(idle)) if idle else None

    def forward(self, x):
        return self.w.expand(len(x))


def rows(centre, count=4):
    return TensorDataset(torch.zeros(count, 1), torch.full((count,), float(centre)))


def loss(w, centres):
    return ((w - centres) ** 2 / 2).mean()


def simulate(out, centres, rounds, sizes=None, *, start=1.0, large=False, task=(), resume=False, **tables):
    """A `large` model has too many parameters for a table of clients."""
    made = fedtide.Task(
        model=lambda: Point(start, 4200 * large),
        loss=loss,
        **{"client_data": lambda id: rows(centres[int(id)], sizes[int(id)] if sizes else 4), **dict(task)},
    )
    clients = {"count": len(centres), **tables.pop("clients", {})}
    experiment = {"rounds": rounds, "clients": clients, **tables}
    return fedtide.simulate(experiment, task=made, out=out, resume=resume, workers=1)


def point(result):
    return result.state_dict(averaged=True)["w"].item()
