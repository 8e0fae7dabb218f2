"""Keeps images as bytes, and builds a Task from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import Subset

from fedtide.tasks.models import Model
from fedtide.tasks.partitions import Partition, Partitioner
from fedtide_client.data.datasets import BulkDataset
from fedtide_client.task import Task
from fedtide_proto.errors import InputError

Split = Literal["train", "test"]


class Images(BulkDataset):
    """Holds labelled images. Only a batch's rows become floats, so clients need no memory of their own."""

    def __init__(
        self,
        pixels: NDArray[np.uint8],
        labels: NDArray[np.integer],
        mean: Sequence[float],
        deviation: Sequence[float],
        white: int = 255,
    ) -> None:
        """`mean` and `deviation` are per channel, on a scale where `white` is 1."""
        self.pixels = torch.tensor(pixels)
        self.labels = torch.tensor(labels, dtype=torch.int64)
        self._centre = white * torch.tensor(mean).view(-1, 1, 1)
        self._scale = 1 / (white * torch.tensor(deviation).view(-1, 1, 1))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.pixels.index_select(0, rows).float().sub_(self._centre).mul_(self._scale)
        return inputs, self.labels.index_select(0, rows)


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The keys of [task] that all image tasks have."""

    clients: Sequence[str]
    seed: int
    model: Model = "linear"
    partition: Partition = "majority-label"
    alpha: float = 0.5
    examples_per_client: int | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None


def image_task(
    options: ImageOptions,
    load: Callable[[Split], Images],
    model: Callable[[], nn.Module],
    augment: Callable[[Tensor, torch.Generator], Tensor] | None = None,
) -> Task:
    """Build a classification task that reads no data until a client or an evaluation needs it."""
    alpha, each = options.alpha, options.examples_per_client
    if not 0 < alpha < inf:
        raise InputError(f"task.alpha is {alpha}. Give a number above 0; smaller makes clients differ more.")
    if each is not None and each < 1:
        raise InputError(f"task.examples_per_client is {each}. Give 1 or more.")

    @cache
    def partitioner() -> Partitioner:
        labels = load("train").labels.numpy()
        return Partitioner(labels, options.clients, options.seed, options.partition, alpha, each)

    def data(client: str, *, held_out: bool) -> Subset[tuple[Tensor, Tensor]]:
        rows = partitioner().rows(client)
        if options.holdout:
            rows = partitioner().divided(client, rows, options.holdout)[held_out]
        return Subset(load("train"), rows)  # type: ignore[arg-type]

    return Task(
        model=model,
        loss=nn.functional.cross_entropy,
        client_data=partial(data, held_out=False),
        client_test_data=partial(data, held_out=True) if options.holdout else None,
        test_data=lambda: load("test"),
        augment=augment,
    )


def download(url: str, sha256: str) -> Path:
    """Download a file into the user's cache, unless it is there and intact."""
    import pooch
    from filelock import FileLock

    folder, name = Path(pooch.os_cache("fedtide")), url.rpartition("/")[2]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The client processes of one machine start together, and one download serves them all.
        with FileLock(folder / f"{name}.lock"):
            return Path(pooch.retrieve(url, f"sha256:{sha256}", fname=name, path=folder))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not download {url} into {folder}: {error}\n"
            "Fetch the data set another way and set task.data_dir to its folder."
        ) from None
