"""The local update rule: SGD or Adam, with clipping, weight decay, a proximal term and a shift."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import Layout


class FactoredGradient(NamedTuple):
    """A stack of gradients, `left @ right`. Plain SGD applies it without building it."""

    left: Tensor
    right: Tensor


class LocalOptimizer:
    """Takes local steps from the server's model x, for one client or for a stack of clients.

    It holds y − x and never y itself: a step of 1e-5 added to a float32 weight would keep few digits.
    """

    def __init__(
        self, layout: Layout, work: LocalWork, x: Tensor, shift: Tensor | None, stack: tuple[int, ...] = ()
    ) -> None:
        """`stack` is () or (clients,). It comes before the shape of every tensor except x."""
        self._work, self._stack, self._steps = work, stack, 0
        self.delta = x.new_zeros(*stack, len(x))
        specs = layout.having("parameters")

        def split(vector: Tensor) -> list[Tensor]:
            parts = vector.split([spec.size for spec in specs], dim=-1)
            return [p.view((*p.shape[:-1], *spec.shape)) for p, spec in zip(parts, specs, strict=True)]

        adam = work.optimizer == "adam"
        self._x, self._delta = split(x), split(self.delta)
        self._shift = [] if shift is None else split(shift.to(x))
        self._velocity = split(torch.zeros_like(self.delta)) if adam or work.momentum else []
        self._square = split(torch.zeros_like(self.delta)) if adam else []
        self._plain_sgd = not (self._shift or self._velocity or work.mu or work.weight_decay or work.clip)

    def write(self, parameters: Sequence[Tensor]) -> None:
        """Set `parameters` to y, rounded to their own precision."""
        for parameter, x, delta in zip(parameters, self._x, self._delta, strict=True):
            torch.add(x, delta, out=parameter)

    def step(self, gradients: Sequence[Tensor | FactoredGradient]) -> None:
        """Take a step. `gradients` has one entry for each parameter, and is not written to."""
        work = self._work
        self._steps += 1
        if self._plain_sgd:
            for delta, gradient in zip(self._delta, gradients, strict=True):
                if isinstance(gradient, FactoredGradient):
                    delta.baddbmm_(*gradient, alpha=-work.lr)
                else:
                    delta.add_(gradient, alpha=-work.lr)
            return
        dense = [torch.bmm(*g) if isinstance(g, FactoredGradient) else g for g in gradients]
        for index, gradient in enumerate(self._clip(dense) if work.clip else dense):
            if work.weight_decay:
                gradient = gradient.add(self._x[index], alpha=work.weight_decay)
            if work.mu or work.weight_decay:
                gradient = gradient.add(self._delta[index], alpha=work.mu + work.weight_decay)
            if self._shift:
                gradient = gradient + self._shift[index]
            if work.optimizer == "adam":
                gradient = self._adam(gradient, self._velocity[index], self._square[index])
            elif work.momentum:
                gradient = self._velocity[index].mul_(work.momentum).add_(gradient)
            self._delta[index].add_(gradient, alpha=-work.lr)

    def _clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        # In float64, because the gradients most in need of clipping overflow when squared.
        squares = [g.reshape(*self._stack, -1).double().square().sum(-1) for g in gradients]
        scale = (self._work.clip / torch.stack(squares).sum(0).sqrt()).clamp(max=1).to(self.delta.dtype)
        return [(g.reshape(*self._stack, -1) * scale[..., None]).view(g.shape) for g in gradients]

    def _adam(self, gradient: Tensor, velocity: Tensor, square: Tensor) -> Tensor:
        """Return Adam's direction (Kingma and Ba, 2015). torch.optim would take seconds to import."""
        beta1, beta2 = self._work.momentum or 0.9, 0.999
        velocity.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        scale = (square / (1 - beta2**self._steps)).sqrt_().add_(1e-8)
        return velocity / scale.mul_(1 - beta1**self._steps)
