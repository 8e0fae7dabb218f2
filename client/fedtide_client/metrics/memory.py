"""Estimates how much memory a computation needs, from the tensors that it makes on a few examples."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import strided

from fedtide_client.metrics.joining import map_tensors
from fedtide_client.model.arguments import tensors_in
from fedtide_client.model.module_state import address
from fedtide_client.training.watching import Watcher

MOST_BYTES = 4 * 10**9
"""The most that a loss or a metric which needs all examples at once may take."""
_SAMPLE = 1024


class Allocations(Watcher):
    """Records the size in bytes of each tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = address(args[0]) if args else None
        for tensor in result if isinstance(result, tuple) else [result]:
            if address(tensor) not in (None, source):
                self.sizes.append(tensor.nbytes)
        return result


def bytes_of(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value).values() if tensor.layout == strided)


def bytes_needed(function: Callable[[Any, Any], Any], outputs: Any, targets: Any, rows: int) -> float:
    """Extrapolate from two samples, since a function of all pairs of rows grows with their square."""
    stride, totals = rows // _SAMPLE, []
    if stride < 4:
        return 0
    with suppress(Exception):
        for step in 2 * stride, stride:
            sample = map_tensors(lambda t, step=step: t[::step] if t.ndim else t, (outputs, targets))
            with Allocations() as made:
                function(*sample)
            totals.append(sum(made.sizes))
        return extrapolate(totals[0], totals[1], stride)
    return 0


def extrapolate(half: float, sample: float, times: float) -> float:
    """From the bytes for half a sample and for the sample, to those for so many times the sample."""
    quadratic = max(0, 2 * sample - 4 * half)
    return (sample - quadratic) * times + quadratic * times**2
