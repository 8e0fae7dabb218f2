"""A small network that tells malignant tumours from benign ones."""

from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedtide import Task

TYPICAL = torch.tensor([14, 19, 90, 600, 0.1, 0.1, 0.07, 0.04, 0.18, 0.06])
"""Of each measurement. Every site scales by the same numbers."""


def make_task(data: Path, hidden: int = 16) -> Task:
    def load(client: str, held_out: bool) -> TensorDataset:
        rows = pd.read_csv(str(data).replace("{client}", client))
        rows = rows[(rows.index % 5 == 0) == held_out]
        measurements = torch.tensor(rows.drop(columns="diagnosis").to_numpy(), dtype=torch.float32)
        malignant = torch.tensor((rows.diagnosis == "malignant").to_numpy(), dtype=torch.int64)
        return TensorDataset(3 * (measurements / TYPICAL + 0.1).log(), malignant)

    return Task(
        model=lambda: nn.Sequential(nn.Linear(len(TYPICAL), hidden), nn.ReLU(), nn.Linear(hidden, 2)),
        loss=nn.functional.cross_entropy,
        client_data=lambda client: load(client, held_out=False),
        client_test_data=lambda client: load(client, held_out=True),
    )
