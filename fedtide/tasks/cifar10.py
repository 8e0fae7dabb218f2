"""CIFAR-10 (Krizhevsky, 2009): 32×32 colour photographs in ten classes, from the binary release."""

import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from pydantic import PositiveFloat
from torch import Tensor

from fedtide.tasks import with_keys_of
from fedtide.tasks.images import ImageOptions, Images, Split, download, image_task
from fedtide.tasks.models import CLASSES, Model, classifier
from fedtide_client.task import Task
from fedtide_proto.errors import InputError

ARCHIVE = "cifar-10-binary.tar.gz"
URL = f"https://www.cs.toronto.edu/~kriz/{ARCHIVE}"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
RECORD = np.dtype([("label", np.uint8), ("pixels", np.uint8, (3, 32, 32))])
MEAN, DEVIATION = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
PADDING = 4


@dataclass(frozen=True, kw_only=True)
class Options(ImageOptions):
    model: Model = "cnn"
    augment: bool = True
    data_dir: Path | None = None
    zero_biases: bool | None = None
    deviation: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None


@with_keys_of(Options)
def make_task(options: Options) -> Task:
    deviation = options.deviation or DEVIATION
    build = partial(classifier, options.model, (3, 32, 32), (32, 64), (512, 128), bool(options.zero_biases))
    transform = partial(crop_and_flip, deviation=deviation) if options.augment else None
    return image_task(options, partial(_load, options.data_dir, deviation), build, transform)


def crop_and_flip(
    images: Tensor, generator: torch.Generator, deviation: Sequence[float] = DEVIATION
) -> Tensor:
    """Cut each image at random from within a black border, and mirror half of them."""
    count, channels, height, width = images.shape
    black = -torch.tensor(MEAN) / torch.tensor(deviation)
    padded = black.view(channels, 1, 1).repeat(count, 1, height + 2 * PADDING, width + 2 * PADDING)
    padded[..., PADDING:-PADDING, PADDING:-PADDING] = images
    top, left = torch.randint(2 * PADDING + 1, (2, count), generator=generator)
    crops = padded.unfold(2, height, 1).unfold(3, width, 1)[torch.arange(count), :, top, left]
    mirrored = torch.rand(count, 1, 1, 1, generator=generator) < 0.5
    return torch.where(mirrored, crops.flip(3), crops)


@cache
def _load(data_dir: Path | None, deviation: tuple[float, ...], split: Split) -> Images:
    source = _find(data_dir, FILES[split][0]) if data_dir else download(URL, SHA256)
    try:
        records = np.concatenate([np.frombuffer(content, RECORD) for content in _read(source, FILES[split])])
        if (records["label"] >= CLASSES).any():
            raise ValueError("a label is above 9")
    except (OSError, EOFError, ValueError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{source} cannot be read as CIFAR-10 ({error}). Fetch {URL} again.") from None
    return Images(records["pixels"], records["label"], MEAN, deviation)


def _find(data_dir: Path, name: str) -> Path:
    """Find the unpacked folder or the archive."""
    for folder in (data_dir, data_dir / "cifar-10-batches-bin"):
        if (folder / name).is_file():
            return folder
    if not (data_dir / ARCHIVE).is_file():
        raise InputError(
            f"{data_dir} has neither {name} nor {ARCHIVE}. Set task.data_dir to the folder with CIFAR-10's "
            "binary release (the Python release is not read), or leave it out to have it downloaded."
        )
    return data_dir / ARCHIVE


def _read(source: Path, names: list[str]) -> list[bytes]:
    if source.is_dir():
        return [(source / name).read_bytes() for name in names]
    found = {}
    with tarfile.open(source) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and (file := archive.extractfile(member)):
                found[name] = file.read()
    if missing := [name for name in names if name not in found]:
        raise ValueError(f"it lacks {missing[0]}")
    return [found[name] for name in names]
