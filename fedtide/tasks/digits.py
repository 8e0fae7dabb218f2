"""The 8×8 handwritten digits that scikit-learn ships. They need no download."""

from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedtide.tasks import with_keys_of
from fedtide.tasks.images import ImageOptions, Images, Split, image_task
from fedtide.tasks.models import classifier
from fedtide_client.task import Task
from fedtide_proto.errors import InputError


@with_keys_of(ImageOptions)
def make_task(options: ImageOptions) -> Task:
    return image_task(options, _load, partial(classifier, options.model, (1, 8, 8)))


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
