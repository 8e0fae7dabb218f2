"""Small fleets whose sites differ in a known way."""

import json

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedtide

OFFSETS = {"a": -3.0, "b": 0.5, "c": 2.0, "d": 5.0}
SLOPE = torch.tensor([2.0, -1.0])


class Line(nn.Module):
    """The offset comes first, so that a splice in the wrong place shows."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(1))
        self.body = nn.Linear(2, 1, bias=False)

    def forward(self, x):
        return self.body(x) + self.offset


def line_rows(client, count=64, seed=0):
    """A site's inputs follow its offset, so one offset for all would bend the slope."""
    x = (
        torch.randn(count, 2, generator=torch.Generator().manual_seed(ord(client) + seed))
        + OFFSETS[client] / 5
    )
    return TensorDataset(x, (x @ SLOPE + OFFSETS[client])[:, None])


def lines(**changes):
    return fedtide.Task(**{"model": Line, "loss": nn.MSELoss(), "client_data": line_rows} | changes)


def lines_experiment(**keys):
    base = {"rounds": 40, "clients.names": list(OFFSETS), "local.personal": ["offset"], "local.lr": 0.05}
    return base | {"local.steps": 4, "local.batch_size": 16} | keys


def labelled(client, count, seed=0):
    """The log odds are 3 x[0], and the opposite at a site whose id begins with "inverted"."""
    draw = np.random.default_rng([seed, *client.encode()])
    x = draw.normal(size=(count, 2)).astype(np.float32)
    y = (draw.logistic(size=count) < 3 * x[:, 0]) ^ client.startswith("inverted")
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y).long())


def classifier(**changes):
    fields = {
        "model": lambda: nn.Linear(2, 2),
        "loss": nn.CrossEntropyLoss(),
        "client_data": lambda client: labelled(client, 150),
        "client_test_data": lambda client: labelled(client, 80, seed=1),
    }
    return fedtide.Task(**fields | changes)


def classifier_experiment(**keys):
    base = {"rounds": 16, "clients.names": ["a", "b", "c", "inverted"], "evaluation.every": 16}
    return base | {"local.steps": 4, "local.lr": 0.3} | keys


def tables(keys):
    """Dotted keys as the tables of an experiment, with a task that is given in Python."""
    nested = {"task": {"name": "<given in Python>"}}
    for key, value in keys.items():
        table, _, name = key.rpartition(".")
        (nested.setdefault(table, {}) if table else nested)[name] = value
    return nested


def simulate(out, task, keys, **options):
    return fedtide.simulate(tables(keys), task=task, out=out, **{"workers": 1} | options)


def stored(run, name="sites.json"):
    return json.loads((run / name).read_bytes())
