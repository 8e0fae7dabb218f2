"""The 8×8 handwritten digits that scikit-learn ships. They need no download."""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from fedtide.tasks.images import Images, Split, image_task
from fedtide.tasks.models import Model, classifier
from fedtide.tasks.partitions import Partition
from fedtide_client.task import Task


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
    from sklearn.datasets import load_digits  # Slow to import, and not needed to read an experiment.

    pixels, labels = load_digits(return_X_y=True)
    # Every fifth example of each digit is for testing, whatever the seed.
    held_out = np.zeros(len(labels), dtype=bool)
    held_out[np.argsort(labels, kind="stable")[::5]] = True
    rows = held_out == (split == "test")
    return Images(pixels[rows].reshape(-1, 1, 8, 8).astype(np.uint8), labels[rows], [0.305], [0.376], 16)
