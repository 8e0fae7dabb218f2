"""The local update rule."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import Layout


class Product(NamedTuple):
    """A stack of gradients that is still two factors, `left @ right`."""

    left: Tensor
    right: Tensor


class LocalOptimizer:
    """The way from the server's model x, a step at a time, for one client or for a stack of them.

    It holds y − x and never y itself: a step of 1e-5 added to a float32 weight would keep few digits.
    """

    def __init__(
        self, layout: Layout, work: LocalWork, x: Tensor, shift: Tensor | None, stack: tuple[int, ...] = ()
    ) -> None:
        """`stack` is the shape that precedes every tensor's own, except x's: () or (clients,)."""
        self._work, self._stack, self._steps = work, stack, 0
        self.delta = x.new_zeros(*stack, len(x))
        slots = layout.having("parameters")

        def parts(vector: Tensor) -> list[Tensor]:
            split = vector.split([slot.size for slot in slots], dim=-1)
            return [p.view((*p.shape[:-1], *slot.shape)) for p, slot in zip(split, slots, strict=True)]

        adam = work.optimizer == "adam"
        self._x, self._delta = parts(x), parts(self.delta)
        self._shift = [] if shift is None else parts(shift.to(x))
        self._velocity = parts(torch.zeros_like(self.delta)) if adam or work.momentum else []
        self._square = parts(torch.zeros_like(self.delta)) if adam else []
        self._bare = not (self._shift or self._velocity or work.mu or work.weight_decay or work.clip)

    def write(self, parameters: Sequence[Tensor]) -> None:
        """Set `parameters` to y, rounded to their own precision."""
        for parameter, start, moved in zip(parameters, self._x, self._delta, strict=True):
            torch.add(start, moved, out=parameter)

    def step(self, gradients: Sequence[Tensor | Product]) -> None:
        """Take a step. `gradients` has one tensor for each parameter, and is not written to."""
        work = self._work
        self._steps += 1
        if self._bare:
            for delta, gradient in zip(self._delta, gradients, strict=True):
                if isinstance(gradient, Product):
                    delta.baddbmm_(*gradient, alpha=-work.lr)
                else:
                    delta.add_(gradient, alpha=-work.lr)
            return
        whole = [
            torch.bmm(*gradient) if isinstance(gradient, Product) else gradient for gradient in gradients
        ]
        for place, gradient in enumerate(self._clipped(whole) if work.clip else whole):
            if work.weight_decay:
                gradient = gradient.add(self._x[place], alpha=work.weight_decay)
            if pull := work.mu + work.weight_decay:
                gradient = gradient.add(self._delta[place], alpha=pull)
            if self._shift:
                gradient = gradient + self._shift[place]
            if work.optimizer == "adam":
                gradient = self._adam(gradient, self._velocity[place], self._square[place])
            elif work.momentum:
                gradient = self._velocity[place].mul_(work.momentum).add_(gradient)
            self._delta[place].add_(gradient, alpha=-work.lr)

    def _clipped(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        # In float64, because the gradients most in need of clipping overflow when squared.
        squares = [g.reshape(*self._stack, -1).double().square().sum(-1) for g in gradients]
        scale = (self._work.clip / torch.stack(squares).sum(0).sqrt()).clamp(max=1).to(self.delta.dtype)
        return [(g.reshape(*self._stack, -1) * scale[..., None]).view(g.shape) for g in gradients]

    def _adam(self, gradient: Tensor, velocity: Tensor, square: Tensor) -> Tensor:
        """Kingma and Ba, 2015. torch.optim is avoided because its first use takes seconds of imports."""
        first, second = self._work.momentum or 0.9, 0.999
        velocity.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        scale = (square / (1 - second**self._steps)).sqrt_().add_(1e-8)
        return velocity / scale.mul_(1 - first**self._steps)
