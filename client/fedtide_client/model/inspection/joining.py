"""Joins the outputs or the targets of several batches into those of one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtide_client.data.nested import map_leaves, plain_or_none, tensors_in


def join(batches: Sequence[Any], rows: Sequence[int], padding: int = 0) -> Any:
    """Concatenate tensors, padding the shorter ones. A single number becomes its mean over the rows."""

    def joined(*parts: Any) -> Any:
        first = parts[0]
        if isinstance(first, Tensor) and first.ndim:
            shape = [max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True)]
            return torch.cat([_padded(part, shape, padding) for part in parts])
        if isinstance(first, Tensor):
            return torch.stack(
                [part * (own / sum(rows)) for part, own in zip(parts, rows, strict=True)]
            ).sum()
        if type(first) not in (list, tuple):
            return plain_or_none(first)
        if list(map(len, parts)) == list(rows) and (len(set(rows)) > 1 or not isinstance(first[0], Tensor)):
            return type(first)(item for part in parts for item in part)  # An item for each example.
        return type(first)(join(items, rows, padding) for items in zip(*parts, strict=True))

    return map_leaves(joined, *batches, is_leaf=lambda node: type(node) in (list, tuple))


def differing(whole: Any, batches: Sequence[Any], rows: Sequence[int]) -> list[Tensor]:
    """The tensors of `whole` that differ from the joined batches, beyond rounding and padding.

    Raises ValueError if they differ in shape.
    """
    expected, lows, highs = map(tensors_in, (whole, join(batches, rows, 0), join(batches, rows, 1)))
    if shapes(expected) != shapes(lows):
        raise ValueError("the shapes differ")
    together = zip(expected, lows, highs, strict=True)
    return [tensor for tensor, low, high in together if not close(tensor.where(low == high, low), low)]


def shapes(value: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(value)]


def close(first: Tensor, second: Tensor) -> bool:
    """Allow for the rounding by which two sizes of batch differ."""
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, tolerance * scale, equal_nan=True)


def _padded(tensor: Tensor, shape: Sequence[int], value: int) -> Tensor:
    missing = [size - own for size, own in zip(shape[1:], tensor.shape[1:], strict=True)]
    if not any(missing):
        return tensor
    return F.pad(tensor, [n for size in missing[::-1] for n in (0, size)], value=value)
