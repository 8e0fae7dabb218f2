"""What a client is asked to do in a round, and what it answers."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class LocalWork:
    """`steps` times y ← y − lr (∇f(y) + mu (y − x) + shift), from the server's model x."""

    round: int
    steps: int
    batch_size: int | Literal["full"]
    lr: float
    mu: float = 0.0
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 0.0
    """The largest norm of a minibatch gradient; 0 leaves gradients as they are."""


@dataclass(frozen=True)
class Update:
    """One client's answer. The tensors are flat, on the CPU and in the layout's travelling precision."""

    delta: Tensor
    """y − x over the trainable parameters."""
    statistics: Tensor
    counters: Tensor
    examples: int
    loss: float
    """The mean training loss over the local steps."""
