"""Estimates how much memory a computation needs, from the tensors that it makes on a few examples."""

from collections.abc import Callable
from typing import Any

from torch import device, strided

from fedtide_client.data.nested import tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.inspection.watchers import Watcher
from fedtide_client.model.restoring import address

MOST_BYTES = 4 * 10**9
"""The most that a loss or a metric which needs all examples at once may take."""


class Allocations(Watcher):
    """Records the size in bytes of each tensor that is made."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def seen(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        source = address(args[0]) if args else None
        for tensor in result if isinstance(result, tuple) else [result]:
            if address(tensor) not in (None, source):
                self.sizes.append(tensor.nbytes)
        return result


def bytes_of(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(value) if tensor.layout == strided)


def bytes_needed(
    run: Callable[[int], Any], sample: int, rows: int, made_up_on: device | None = None
) -> float:
    """Extrapolate from two sizes of sample, since a function of all pairs of rows grows with their square."""

    def made_for(size: int) -> int:
        # What it made counts even if it then rejects the sample.
        with Attempt(made_up_on=made_up_on), Allocations() as made:
            run(size)
        return sum(made.sizes)

    half, whole, times = made_for(sample // 2), made_for(sample), rows / sample
    quadratic = max(0, 2 * whole - 4 * half)
    return (whole - quadratic) * times + quadratic * times**2
