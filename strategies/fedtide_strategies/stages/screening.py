"""Which replies count. A bad one costs its sender the round, and nobody else anything."""

import math
from enum import StrEnum

from flwr.app import Error
from torch import Tensor

from fedtide_proto.flower_internals import ErrorCode
from fedtide_proto.messages.training import Code, Update
from fedtide_strategies.stages.aggregation import norm


class Missed(StrEnum):
    """Why an asked client was not counted."""

    DEADLINE = "deadline"
    DISCONNECTED = "disconnected"
    LOST = "lost"
    SURPLUS = "surplus"
    TOO_FEW = "too-few"
    ERROR = "error"
    MALFORMED = "malformed"
    NON_FINITE = "non-finite"
    EXAMPLES = "example-count"
    TOO_LARGE = "too-large"


REJECTIONS = frozenset({Missed.ERROR, Missed.MALFORMED, Missed.NON_FINITE, Missed.EXAMPLES, Missed.TOO_LARGE})
"""The client answered, but with something unusable."""

_BY_CODE: dict[int, Missed] = {
    ErrorCode.NODE_UNAVAILABLE: Missed.DISCONNECTED,
    ErrorCode.MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: Missed.DEADLINE,
    Code.LOST: Missed.LOST,
    Code.SURPLUS: Missed.SURPLUS,
}


class RejectedError(Exception):
    def __init__(self, reason: Missed, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason

    @classmethod
    def of(cls, error: Error) -> "RejectedError":
        return cls(_BY_CODE.get(error.code, Missed.ERROR), error.reason or "no reason given")


def screen(update: Update, float_buffers: Tensor, examples: int, most_norm: float | None) -> None:
    """Raise RejectedError unless the update is sound. `examples` is 0 for a client not yet heard from."""
    if not 0 < update.examples < 2**53 or examples not in (0, update.examples):
        first = f" after first reporting {examples}" if examples else ""
        raise RejectedError(Missed.EXAMPLES, f"it reported {update.examples} examples{first}")
    size = norm(update.delta)
    # A buffer may hold an infinity by design, but only where the server's model has it too.
    sound = not float_buffers.numel() or bool(
        (update.float_buffers.isfinite() | (update.float_buffers == float_buffers)).all()
    )
    if not (sound and math.isfinite(size) and math.isfinite(update.loss)):
        raise RejectedError(Missed.NON_FINITE, "its update or its loss holds NaN or infinity")
    if most_norm is not None and size > most_norm:
        raise RejectedError(
            Missed.TOO_LARGE, f"its update has norm {size:.3g}, over the bound of {most_norm:g}"
        )
