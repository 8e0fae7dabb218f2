"""Walks a batch or a model's output. Torch's pytree lacks only dataclasses and mappings of other types."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def leaves(value: Any) -> Iterator[Any]:
    for leaf in tree_leaves(value):
        yield from [leaf] if (own := _fields(leaf)) is None else leaves(own)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_leaves(change: Callable[..., Any], *values: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Rebuild values of one form as one, from `change` of their leaves. Other mappings become dicts."""

    def visit(first: Any, *others: Any) -> Any:
        if (is_leaf and is_leaf(first)) or _fields(first) is None:
            return change(first, *others)
        content = map_leaves(change, *map(_fields, (first, *others)), is_leaf=is_leaf)
        if isinstance(first, Mapping):
            return content
        rebuilt = copy(first)
        for name, item in content.items():
            object.__setattr__(rebuilt, name, item)  # A frozen dataclass forbids its own.
        return rebuilt

    return tree_map(visit, *values, is_leaf=is_leaf)


def map_tensors(change: Callable[..., Tensor], value: Any) -> Any:
    """Change each tensor. Objects that may hide others, such as a language model's cache, become None."""
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else plain_or_none(leaf), value)


def plain_or_none(leaf: Any) -> Any:
    return leaf if isinstance(leaf, str | int | float) else None


def _fields(leaf: Any) -> dict[Any, Any] | None:
    if isinstance(leaf, Mapping):
        return dict(leaf)
    return (
        {field.name: getattr(leaf, field.name) for field in fields(leaf)}
        if is_dataclass(type(leaf))
        else None
    )
