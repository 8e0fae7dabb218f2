"""The local update rule: SGD, Adam or AdamW, with clipping, weight decay, a proximal term and a shift."""

import math
from collections.abc import Sequence
from copy import copy
from itertools import accumulate, groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import Layout

_NORMED_AT_ONCE = 2**22
"""A norm in float64 copies its values."""


class FactoredGradient(NamedTuple):
    """A stack of gradients, `left @ right`. Plain SGD applies it without building it."""

    left: Tensor
    right: Tensor


class LocalOptimizer:
    """Takes local steps from the server's model x, for one client or for a stack of clients.

    It holds y − x and never y itself: a step of 1e-5 added to a float32 weight would keep few digits.
    Its state is flat, so the torch calls of a step do not grow in number with the model's tensors.
    """

    def __init__(
        self, layout: Layout, work: LocalWork, x: Tensor, shift: Tensor | None, stack: tuple[int, ...] = ()
    ) -> None:
        """`stack` is () or (clients,). It comes before the shape of every tensor except x."""
        self._work, self.x, self._specs = work, x, layout.having("parameters")
        self._sizes = [spec.size for spec in self._specs]
        self._starts = [0, *accumulate(self._sizes)]
        self._steps = [0] * len(self._specs)
        self.delta = x.new_zeros(*stack, len(x))
        adam = work.optimizer != "sgd"
        self._plain_sgd = shift is None and not (
            adam or work.momentum or work.mu or work.weight_decay or work.clip
        )
        needed = {"gradient": not self._plain_sgd, "velocity": adam or work.momentum, "square": adam}
        self._vectors = {name: torch.zeros_like(self.delta) for name in needed if needed[name]}
        if shift is not None:
            self._vectors["shift"] = shift.to(x)
        self._xs: list[Tensor] = []
        self._make_views()

    def part(self, rows: slice, steps_taken: int) -> Self:
        """An optimiser for some clients of a stack, which shares their state with this one."""
        part = copy(self)
        part.narrow(rows, steps_taken)
        return part

    def narrow(self, rows: slice, steps_taken: int) -> None:
        self.delta, self._steps = self.delta[rows], [steps_taken] * len(self._specs)
        self._vectors = {name: vector[rows] for name, vector in self._vectors.items()}
        self._make_views()

    def split(self, vector: Tensor) -> list[Tensor]:
        """A view of a flat vector for each parameter."""
        stack, parts = vector.shape[:-1], vector.split_with_sizes(self._sizes, -1)
        return [part.view((*stack, *spec.shape)) for part, spec in zip(parts, self._specs, strict=True)]

    def write(self, parameters: Sequence[Tensor]) -> None:
        """Set `parameters` to y, rounded to their own precision."""
        if not self.x.is_cpu:  # A GPU pays for each call, and a CPU for each pass over the values.
            torch._foreach_copy_([*parameters], self.split(self.x + self.delta))
            return
        self._xs = self._xs or self.split(self.x)
        for parameter, x, delta in zip(parameters, self._xs, self._deltas, strict=True):
            torch.add(x, delta, out=parameter)

    def step(
        self, gradients: Sequence[Tensor | FactoredGradient | None], weights: Sequence[Tensor] = ()
    ) -> None:
        """Take a step. `gradients` has an entry for each parameter, None if unused, and is not written to.

        Any `weights` stand for y, and take the same step.
        """
        lr, dense = -self._work.lr, {}
        for index, gradient in enumerate(gradients):
            if isinstance(gradient, Tensor):
                dense[index] = gradient
            elif gradient and self._plain_sgd:
                self._deltas[index].baddbmm_(*gradient, alpha=lr)
            elif gradient:
                dense[index] = torch.bmm(*gradient)
        if self._plain_sgd:
            for moved in (self._deltas, weights):
                if moved and dense:
                    torch._foreach_add_([moved[index] for index in dense], [*dense.values()], alpha=lr)
            return
        if len(dense) < len(gradients):
            self._vectors["gradient"].zero_()
        if dense:
            torch._foreach_copy_([self._gradients[index] for index in dense], [*dense.values()])
        if self._work.clip:
            self._clip(self._vectors["gradient"])
        # torch.optim leaves a parameter that has no gradient alone, and does not count that step.
        pulled = self._work.mu or "shift" in self._vectors
        counts = [steps + 1 if pulled or index in dense else 0 for index, steps in enumerate(self._steps)]
        self._steps = list(map(max, counts, self._steps))
        end = 0
        for steps, neighbours in groupby(counts):
            first, end = end, end + len([*neighbours])
            if steps:
                self._move(slice(first, end), steps, weights[first:end])

    def _move(self, which: slice, steps: int, weights: Sequence[Tensor]) -> None:
        """Move some neighbouring parameters, for which this is step number `steps`."""
        work, span = self._work, slice(self._starts[which.start], self._starts[which.stop])
        own = {name: vector[..., span] for name, vector in self._vectors.items()}
        direction, delta = own["gradient"], self.delta[..., span]

        def add_decay() -> None:
            if weights:
                torch._foreach_add_(self._gradients[which], [*weights], alpha=work.weight_decay)
            else:
                direction.add_(self.x[span], alpha=work.weight_decay).add_(delta, alpha=work.weight_decay)

        if work.weight_decay and work.optimizer != "adamw":
            add_decay()
        if work.mu:
            direction.add_(delta, alpha=work.mu)
        if "shift" in own:
            direction.add_(own["shift"])
        if work.optimizer != "sgd":
            _adam(direction, own["velocity"], own["square"], steps, work.momentum or 0.9)
        elif work.momentum:
            direction = torch.add(direction, own["velocity"], alpha=work.momentum, out=own["velocity"])
        if work.weight_decay and work.optimizer == "adamw":
            add_decay()
        delta.add_(direction, alpha=-work.lr)
        if weights:
            torch._foreach_add_([*weights], self._directions[which], alpha=-work.lr)

    def _clip(self, gradient: Tensor) -> None:
        # In float64, because the gradients most in need of clipping overflow when squared.
        wide = torch.float32 if gradient.is_mps else torch.float64
        norms = [part.norm(dim=-1, keepdim=True, dtype=wide) for part in gradient.split(_NORMED_AT_ONCE, -1)]
        scale = self._work.clip / torch.cat(norms, -1).norm(dim=-1, keepdim=True)
        gradient.mul_(scale.clamp_(max=1).to(gradient.dtype))

    def _make_views(self) -> None:
        self._deltas = self.split(self.delta)
        self._directions = self._gradients = [] if self._plain_sgd else self.split(self._vectors["gradient"])
        if self._work.optimizer == "sgd" and self._work.momentum:
            self._directions = self.split(self._vectors["velocity"])


def _adam(gradient: Tensor, velocity: Tensor, square: Tensor, steps: int, beta1: float) -> None:
    """Turn `gradient` into Adam's direction (Kingma and Ba, 2015). torch.optim takes seconds to import."""
    beta2 = 0.999
    velocity.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    correction = math.sqrt(1 - beta2**steps)
    torch.sqrt(square, out=gradient).add_(1e-8 * correction)
    torch.div(velocity, gradient, out=gradient).mul_(correction / (1 - beta1**steps))
