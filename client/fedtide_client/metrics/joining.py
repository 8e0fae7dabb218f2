"""Joins the outputs or the targets of several batches into those of one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtide_client.model.arguments import tensors_in


def join(batches: Sequence[Any], rows: Sequence[int], padding: int = 0) -> Any:
    """Concatenate tensors, padding the shorter ones. A single number becomes its mean over the rows.

    Objects that are not tensors or containers, such as a language model's cache, become None.
    """
    first = batches[0]
    if isinstance(first, Tensor):
        if not first.ndim:
            return torch.stack(
                [batch * (own / sum(rows)) for batch, own in zip(batches, rows, strict=True)]
            ).sum()
        shape = [max(sizes) for sizes in zip(*(batch.shape for batch in batches), strict=True)]
        return torch.cat([_padded(batch, shape, padding) for batch in batches])
    if isinstance(first, Mapping) or is_dataclass(first):
        fields = [batch if isinstance(batch, Mapping) else vars(batch) for batch in batches]
        return _like(first, {key: join([own[key] for own in fields], rows, padding) for key in fields[0]})
    if isinstance(first, list | tuple):
        if list(map(len, batches)) == list(rows) and (len(set(rows)) > 1 or not isinstance(first[0], Tensor)):
            return _like(first, [item for batch in batches for item in batch])  # An item for each example.
        return _like(first, [join(items, rows, padding) for items in zip(*batches, strict=True)])
    return first if isinstance(first, str | int | float) else None


def map_tensors(change: Callable[..., Tensor], value: Any) -> Any:
    """Rebuild an output or a target with each of its tensors changed, and without other objects."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping) or is_dataclass(value):
        fields = value if isinstance(value, Mapping) else vars(value)
        return _like(value, {key: map_tensors(change, item) for key, item in fields.items()})
    if isinstance(value, list | tuple):
        return _like(value, [map_tensors(change, item) for item in value])
    return value if isinstance(value, str | int | float) else None


def differing(whole: Any, batches: Sequence[Any], rows: Sequence[int]) -> list[Tensor]:
    """The tensors of `whole` that differ from the joined batches, beyond rounding and padding.

    Raises ValueError if they differ in shape.
    """
    expected, low, high = map(tensors_in, (whole, join(batches, rows, 0), join(batches, rows, 1)))
    if {name: t.shape for name, t in expected.items()} != {name: t.shape for name, t in low.items()}:
        raise ValueError("the shapes differ")
    return [
        t for name, t in expected.items() if not close(t.where(low[name] == high[name], low[name]), low[name])
    ]


def close(first: Tensor, second: Tensor) -> bool:
    """Allow for the rounding by which two sizes of batch differ."""
    if not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    tolerance = max(1e-4, 4 * torch.finfo(first.dtype).eps)
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, tolerance * scale, equal_nan=True)


def _padded(tensor: Tensor, shape: Sequence[int], value: int) -> Tensor:
    missing = [size - own for size, own in zip(shape[1:], tensor.shape[1:], strict=True)]
    if not any(missing):
        return tensor
    return F.pad(tensor, [n for size in missing[::-1] for n in (0, size)], value=value)


def _like(original: Any, content: Any) -> Any:
    """Put the content into a container of the original's type."""
    kind: Any = type(original)
    if hasattr(kind, "__dataclass_fields__"):  # Hugging Face's outputs are dataclasses too.
        return kind(**content)
    if isinstance(original, tuple):
        return kind(*content) if hasattr(original, "_fields") else tuple(content)
    return content
