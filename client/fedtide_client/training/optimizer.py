"""The local update rule: SGD, Adam or AdamW, with clipping, weight decay, a proximal term and a shift."""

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
        self._work, self._stack = work, stack
        self.delta = x.new_zeros(*stack, len(x))
        specs = layout.having("parameters")

        def split(vector: Tensor) -> list[Tensor]:
            parts = vector.split([spec.size for spec in specs], dim=-1)
            return [p.view((*p.shape[:-1], *spec.shape)) for p, spec in zip(parts, specs, strict=True)]

        adam = work.optimizer != "sgd"
        self._steps = [0] * len(specs)
        self._x, self._delta = split(x), split(self.delta)
        self._shift = [] if shift is None else split(shift.to(x))
        self._velocity = split(torch.zeros_like(self.delta)) if adam or work.momentum else []
        self._square = split(torch.zeros_like(self.delta)) if adam else []
        self._plain_sgd = not (self._shift or self._velocity or work.mu or work.weight_decay or work.clip)

    def write(self, parameters: Sequence[Tensor]) -> None:
        """Set `parameters` to y, rounded to their own precision."""
        for parameter, x, delta in zip(parameters, self._x, self._delta, strict=True):
            torch.add(x, delta, out=parameter)

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Copy into `delta` any change that the model itself has made to `parameters`."""
        for parameter, x, delta in zip(parameters, self._x, self._delta, strict=True):
            written = (x + delta).to(parameter.dtype)
            if not torch.equal(parameter, written):
                torch.where(parameter == written, delta, parameter - x, out=delta)

    def step(self, gradients: Sequence[Tensor | FactoredGradient | None]) -> None:
        """Take a step. `gradients` has an entry for each parameter, None if unused, and is not written to."""
        work = self._work
        if self._plain_sgd:
            for delta, gradient in zip(self._delta, gradients, strict=True):
                if isinstance(gradient, FactoredGradient):
                    delta.baddbmm_(*gradient, alpha=-work.lr)
                elif gradient is not None:
                    delta.add_(gradient, alpha=-work.lr)
            return
        dense = [torch.bmm(*g) if isinstance(g, FactoredGradient) else g for g in gradients]
        for index, gradient in enumerate(self._clip(dense) if work.clip else dense):
            # torch.optim leaves a parameter that has no gradient alone.
            if gradient is not None or work.mu or self._shift:
                self._move(index, torch.zeros_like(self._delta[index]) if gradient is None else gradient)

    def _move(self, index: int, gradient: Tensor) -> None:
        work, x, delta = self._work, self._x[index], self._delta[index]
        decay = 0.0 if work.optimizer == "adamw" else work.weight_decay
        if decay:
            gradient = gradient.add(x, alpha=decay)
        if work.mu or decay:
            gradient = gradient.add(delta, alpha=work.mu + decay)
        if self._shift:
            gradient = gradient + self._shift[index]
        if work.optimizer == "adamw" and work.weight_decay:
            delta.add_(x + delta, alpha=-work.lr * work.weight_decay)
        if work.optimizer != "sgd":
            gradient = self._adam(gradient, index)
        elif work.momentum:
            gradient = self._velocity[index].mul_(work.momentum).add_(gradient)
        delta.add_(gradient, alpha=-work.lr)

    def _clip(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        # In float64, because the gradients most in need of clipping overflow when squared.
        wide = torch.float32 if self.delta.is_mps else torch.float64
        squares = [g.reshape(*self._stack, -1).to(wide).square().sum(-1) for g in gradients if g is not None]
        if not squares:
            return list(gradients)
        scale = (self._work.clip / torch.stack(squares).sum(0).sqrt()).clamp(max=1).to(self.delta.dtype)
        return [
            None if g is None else (g.reshape(*self._stack, -1) * scale[..., None]).view(g.shape)
            for g in gradients
        ]

    def _adam(self, gradient: Tensor, index: int) -> Tensor:
        """Return Adam's direction (Kingma and Ba, 2015). torch.optim would take seconds to import."""
        beta1, beta2 = self._work.momentum or 0.9, 0.999
        self._steps[index] += 1
        velocity, square, steps = self._velocity[index], self._square[index], self._steps[index]
        velocity.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        scale = (square / (1 - beta2**steps)).sqrt_().add_(1e-8)
        return velocity / scale.mul_(1 - beta1**steps)
