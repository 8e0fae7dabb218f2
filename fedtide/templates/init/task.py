"""Your model, your loss and each client's data. As it stands, it learns which quadrant a point lies in."""

import zlib

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedtide import Task


def make_task(hidden: int = 32) -> Task:
    """The keys under [task] in experiment.toml arrive as arguments."""
    return Task(
        # A function that builds a new torch.nn.Module.
        model=lambda: nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 4)),
        # (output, target) to the mean loss of a batch.
        loss=nn.functional.cross_entropy,
        # Each is called only where that client runs, so the data stays there.
        client_data=lambda client: load(client, "train"),
        client_test_data=lambda client: load(client, "test"),
        # If the server has test data of its own, add: test_data=lambda: your_dataset
    )


def load(client: str, split: str) -> TensorDataset:
    """Replace this with your own: any Dataset, or list, of (input, target) pairs."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{client}/{split}".encode()))
    angle = torch.tensor(sum(client.encode()) * torch.pi / 2 + torch.pi / 4)
    centre = torch.stack([angle.cos(), angle.sin()])  # Each client sees mostly one quadrant.
    points = centre + 0.7 * torch.randn(400 if split == "train" else 100, 2, generator=generator)
    return TensorDataset(points, 2 * (points[:, 0] > 0) + (points[:, 1] > 0))
