"""FashionMNIST (Xiao, Rasul and Vollgraf, 2017): 28×28 grey pictures of ten kinds of clothing."""

import gzip
import zlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedtide.tasks import with_keys_of
from fedtide.tasks.images import ImageOptions, Images, Split, download, image_task
from fedtide.tasks.models import CLASSES, classifier
from fedtide_client.task import Task
from fedtide_proto.errors import InputError

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the files at URL. Debian compresses the same contents again, so its files have other sums.
SHA256 = {
    "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
    "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
    "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


@dataclass(frozen=True, kw_only=True)
class Options(ImageOptions):
    data_dir: Path | None = None
    zero_biases: bool | None = None


@with_keys_of(Options)
def make_task(options: Options) -> Task:
    build = partial(classifier, options.model, (1, 28, 28), zero_biases=bool(options.zero_biases))
    return image_task(options, partial(_load, options.data_dir), build)


@cache
def _load(data_dir: Path | None, split: Split) -> Images:
    prefix = "train" if split == "train" else "t10k"
    images_file = _find(data_dir, f"{prefix}-images-idx3-ubyte")
    labels_file = _find(data_dir, f"{prefix}-labels-idx1-ubyte")
    pixels, labels = _read(images_file, (28, 28)), _read(labels_file, ())
    if len(pixels) != len(labels) or (labels >= CLASSES).any():
        raise InputError(f"{labels_file} does not hold the labels of {images_file}. Fetch both again.")
    # MNIST's mean and deviation, which the published experiments use for FashionMNIST too.
    return Images(pixels[:, None], labels, [0.1307], [0.3081])


def _find(data_dir: Path | None, name: str) -> Path:
    folder = data_dir or DEBIAN
    for path in (folder / f"{name}.gz", folder / name):
        if path.is_file():
            return path
    if data_dir:
        raise InputError(
            f"{data_dir} has no {name}.gz. Set task.data_dir to the folder with FashionMNIST's four "
            "files, or leave it out to have them downloaded."
        )
    return download(f"{URL}/{name}.gz", SHA256[name])


def _read(path: Path, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Read an IDX file: four bytes for the type, a big-endian length for each axis, then the values."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        header = np.frombuffer(content, ">u4", 2 + len(shape))
        return np.frombuffer(content, np.uint8, offset=header.nbytes).reshape(header[1], *shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} cannot be read as a FashionMNIST file ({error}). Fetch it again.") from None
