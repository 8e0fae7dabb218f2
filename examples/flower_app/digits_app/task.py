"""The model and the data."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

Examples = tuple[Tensor, Tensor]


def build_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


def load_partition(partition: int, partitions: int) -> tuple[Examples, Examples]:
    """A node's training and test examples."""
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images[partition::partitions] / 16, dtype=torch.float32)
    y = torch.tensor(labels[partition::partitions])
    held_out = torch.arange(len(y)) % 5 == 0
    return (x[~held_out], y[~held_out]), (x[held_out], y[held_out])
