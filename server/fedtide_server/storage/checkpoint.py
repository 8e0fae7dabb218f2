"""Nested dicts of tensors, arrays and JSON values in one safetensors file, with a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from fedtide_proto.errors import InputError
from fedtide_server.storage.migrations import FORMAT, migrate


class DamagedError(Exception):
    """The file is not what was written."""


def save_tree(path: Path, tree: Mapping[str, Any]) -> None:
    arrays: dict[str, NDArray[Any]] = {}
    outline = json.dumps(_describe(tree, arrays))
    metadata = {"format": str(FORMAT), "outline": outline, "checksum": _checksum(outline, arrays)}
    save_file(arrays, path, metadata)


def load_tree(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["format"]) > FORMAT:
                raise InputError(f"{path} was written by a newer Fedtide. Upgrade to open it.")
            arrays = {str(name): file.get_tensor(str(name)) for name in range(len(file.keys()))}
        if metadata["checksum"] != _checksum(metadata["outline"], arrays):
            raise DamagedError("its checksum does not match")
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(f"it cannot be read ({error})") from error

    return migrate(
        _build(json.loads(metadata["outline"]), arrays), int(metadata["format"]), path.parent.parent
    )


# As closures, these two would refer to themselves, and keep every array alive until a garbage collection.
def _describe(node: object, arrays: dict[str, NDArray[Any]]) -> list[Any]:
    if isinstance(node, Mapping):
        if not all(isinstance(key, str) for key in node):
            raise InputError(f"A stage's state must have text keys, not {list(node)!s:.80}.")
        return ["dict", {key: _describe(value, arrays) for key, value in node.items()}]
    if isinstance(node, torch.Tensor | np.ndarray):
        name = str(len(arrays))
        arrays[name] = np.asarray(node, order="C")
        return ["tensor" if isinstance(node, torch.Tensor) else "array", name]
    return ["value", node.item() if isinstance(node, np.generic) else node]


def _build(node: list[Any], arrays: Mapping[str, NDArray[Any]]) -> Any:
    kind, content = node
    if kind == "dict":
        return {key: _build(value, arrays) for key, value in content.items()}
    if kind == "value":
        return content
    return torch.from_numpy(arrays[content]) if kind == "tensor" else arrays[content]


def _checksum(outline: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    checksum = zlib.crc32(outline.encode())
    for array in arrays.values():
        checksum = zlib.crc32(f"{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return f"{checksum:08x}"
