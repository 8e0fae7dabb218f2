"""A task with known answers, for whole runs: client n has the loss curvature_n |x − centre_n|² / 2."""

import time
from pathlib import Path

import tomli_w
import torch
from safetensors.torch import load_file
from torch import nn

from fedtide import Task


class Point(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.x = nn.Parameter(torch.tensor(start, dtype=torch.float64))

    def forward(self, inputs):
        return self.x.expand(len(inputs), -1)


def make_task(
    centres, start=None, curvatures=None, sizes=None, noise=0.0, wave=0.0, switches: Path | None = None
):
    """`wave` adds ±wave (sin x + cos x), with the sign of the client's parity.

    While the folder `switches` has a file `hang-N`, `fail-N` or `nan-N`, client N does that in training.
    """

    def rows(client):
        n = int(client)
        count = sizes[n] if sizes else 8
        scatter = torch.randn(count, len(centres[n]), generator=torch.Generator().manual_seed(n)).double()
        points = torch.tensor(centres[n], dtype=torch.float64) + noise * (scatter - scatter.mean(0))
        facts = torch.tensor([n, curvatures[n] if curvatures else 1.0], dtype=torch.float64)
        return [(torch.zeros(1), torch.cat([facts, point])) for point in points]

    def loss(x, target):
        sign, curvature, centre = 1 - 2 * (target[:, :1] % 2), target[:, 1:2], target[:, 2:]
        value = (curvature * (x - centre) ** 2 / 2 + sign * wave * (x.sin() + x.cos())).sum(1).mean()
        return obey(value, int(target[0, 0])) if switches and torch.is_grad_enabled() else value

    def obey(value, client):
        while (switches / f"hang-{client}").exists():
            (switches / f"hanging-{client}").touch()
            time.sleep(0.01)
        if (switches / f"fail-{client}").exists():
            raise RuntimeError("a secret row")
        return value * torch.nan if (switches / f"nan-{client}").exists() else value

    return Task(
        model=lambda: Point(start or [0.0] * len(centres[0])),
        loss=loss,
        client_data=rows,
        test_data=lambda: [row for client in range(len(centres)) for row in rows(client)],
    )


def experiment(centres, rounds=10, task=(), **tables):
    """The tables of an experiment on this task."""
    return {
        "rounds": rounds,
        "task": {"name": f"{__file__}:make_task", "centres": centres, **dict(task)},
        "strategy": {"name": "fedavg"},
        **tables,
        "clients": {"count": len(centres), **tables.get("clients", {})},
        "local": {"steps": 2, "batch_size": 4, "lr": 0.05, **tables.get("local", {})},
    }


def write(folder, *arguments, name="experiment.toml", **tables):
    path = folder / name
    path.write_text(tomli_w.dumps(experiment(*arguments, **tables)))
    return path


def point(run, name="model"):
    return load_file(Path(run, f"{name}.safetensors"))["x"].tolist()
