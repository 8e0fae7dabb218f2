"""The local update rule, on flat vectors."""

import torch
from torch import Tensor

from fedtide_proto.work import LocalWork


class Descent:
    """One client's way from the server's model x, a step at a time.

    It holds y − x and never y itself: a step of 1e-5 added to a float32 weight would keep few digits.
    """

    def __init__(self, work: LocalWork, x: Tensor, shift: Tensor | None) -> None:
        self.delta = torch.zeros_like(x)
        self._work, self._x, self._shift = work, x, shift
        self._steps = 0
        adam = work.optimizer == "adam"
        self._velocity = torch.zeros_like(x) if adam or work.momentum else x.new_empty(0)
        self._square = torch.zeros_like(x) if adam else x.new_empty(0)

    def step(self, gradient: Tensor) -> None:
        """Take a step. `gradient` is overwritten."""
        work = self._work
        self._steps += 1
        if work.clip:
            gradient *= (work.clip / torch.linalg.vector_norm(gradient, dtype=torch.float64)).clamp(max=1)
        if work.weight_decay:
            gradient.add_(self._x, alpha=work.weight_decay)
        if pull := work.mu + work.weight_decay:
            gradient.add_(self.delta, alpha=pull)
        if self._shift is not None:
            gradient += self._shift
        if work.optimizer == "adam":
            gradient = self._adam(gradient)
        elif work.momentum:
            gradient = self._velocity.mul_(work.momentum).add_(gradient)
        self.delta.add_(gradient, alpha=-work.lr)

    def _adam(self, gradient: Tensor) -> Tensor:
        """Kingma and Ba, 2015. torch.optim is avoided because importing it takes seconds."""
        first, second = self._work.momentum or 0.9, 0.999
        self._velocity.lerp_(gradient, 1 - first)
        self._square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        scale = (self._square / (1 - second**self._steps)).sqrt_().add_(1e-8)
        return torch.div(self._velocity, scale, out=gradient).div_(1 - first**self._steps)
