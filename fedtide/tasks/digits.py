"""The 8×8 handwritten digits that scikit-learn ships. They need no download."""

from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedtide.tasks.images import Images, Split, image_task
from fedtide.tasks.models import Model, classifier
from fedtide.tasks.partitions import Partition
from fedtide_client.task import Task
from fedtide_proto.errors import InputError


def make_task(
    *,
    clients: Sequence[str],
    seed: int,
    model: Model = "linear",
    partition: Partition = "majority-label",
    alpha: float = 0.5,
    examples_per_client: int | None = None,
) -> Task:
    build = partial(classifier, model, (1, 8, 8))
    return image_task(_load, build, clients, seed, partition, alpha, examples_per_client)


@cache
def _load(split: Split) -> Images:
    # The file is read directly, because importing scikit-learn takes as long as importing torch.
    package = find_spec("sklearn")
    if not (package and package.origin):
        raise InputError("The digits come with scikit-learn. Install it: pip install scikit-learn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    pixels, labels = table[:, :-1], table[:, -1].astype(np.int64)
    # Every fifth example of each digit is for testing, whatever the seed.
    held_out = np.zeros(len(labels), dtype=bool)
    held_out[np.argsort(labels, kind="stable")[::5]] = True
    rows = held_out == (split == "test")
    return Images(pixels[rows].reshape(-1, 1, 8, 8), labels[rows], [0.305], [0.376], 16)
