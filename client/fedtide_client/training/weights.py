"""Keeps a model's weights at x + delta, and takes into delta whatever `forward` writes to them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.optimizer import LocalOptimizer

_AT_ONCE = 2**22
_DRIFTING_STEPS = 32
"""A weight misses every step under half its last bit, so it is set anew after this many."""


class Weights:
    """Sets the weights anew after each step. That suits any precision, layout and placement."""

    def __init__(self, model: LocalModel, optimizer: LocalOptimizer, *, may_write: bool) -> None:
        """Unless `may_write`, the objective is known to leave the weights alone."""
        self._model, self._optimizer, self._may_write = model, optimizer, may_write
        self._written: Tensor | None = None

    def before_step(self, number: int) -> None:
        if number:
            self._optimizer.write(self._model.weights())
        if self._may_write:
            self._written = self._read()

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        if self._written is not None:
            for x, delta, found, written in self._in_parts(self._read(), self._written):
                torch.where(found == written, delta, found - x, out=delta)
        self._optimizer.step(gradients)

    def delta(self) -> Tensor:
        return self._optimizer.delta

    def _in_parts(self, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """x, delta and other vectors, in parts that keep the temporaries small."""
        vectors = self._optimizer.x, self._optimizer.delta, *others
        return zip(*(vector.split(_AT_ONCE) for vector in vectors), strict=True)

    def _read(self) -> Tensor:
        return torch.cat([weight.reshape(-1).to(self._model.device) for weight in self._model.weights()])


class SteppedWeights(Weights):
    """Lets the weights take each step themselves, as under torch.optim, and compares them only now and then.

    That saves most passes over them. It needs weights as precise as delta.
    """

    def before_step(self, number: int) -> None:
        if number and not number % _DRIFTING_STEPS:
            self.delta()
            self._optimizer.write(self._model.parameters)

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        self._optimizer.step(gradients, self._model.parameters)

    def delta(self) -> Tensor:
        for x, delta, found in self._in_parts(self._read()) if self._may_write else ():
            # If rounding alone parts the two by more than this, the weight has outgrown x and is as precise.
            moved, rounding = found.sub_(x), _DRIFTING_STEPS * torch.finfo(x.dtype).eps
            torch.where((moved - delta).div_(x).abs_() > rounding, moved, delta, out=delta)
        return self._optimizer.delta
