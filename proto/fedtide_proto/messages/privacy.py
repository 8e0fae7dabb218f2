"""The terms of a private run, and what a client says under them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flwr.app import MetricRecord, RecordDict

from fedtide_proto.errors import FedtideError, MismatchError

Disclosure = Literal["counts", "evaluations", "summaries"]

BUDGET_SPENT = 101
NOT_FINITE = 102
TOO_LARGE = 103


class RefusalError(FedtideError):
    """A client gives no update. The server is told the error code and the message."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Terms:
    """What a server's [privacy] table promises, or the least that a client's own accepts."""

    unit: Literal["client", "example"] | None = None
    epsilon: float = 0.0
    delta: float = 0.0
    clip: float = 0.0
    turns: int = 0
    """Over how many turns a site spreads its budget."""
    disclose: Sequence[Disclosure] = ()
    secure_aggregation: bool = False
    min_cohort: int = 0
    max_update_norm: float | None = None
    """Under secure aggregation, only the client can check this."""

    @property
    def protects_updates(self) -> bool:
        return bool(self.unit) or self.secure_aggregation

    def tells(self, what: Disclosure) -> bool:
        """Whether a client may send this. Under secure aggregation alone, evaluations are sent as sums."""
        covered = what == "evaluations" and self.unit is None
        return covered or what in self.disclose or not self.protects_updates

    def check_offer(self, offer: "Terms") -> None:
        """Refuse a server that promises less than these terms. DP-SGD enforces the budget for examples."""
        numbers = offer.epsilon, offer.delta, offer.clip, offer.turns
        if offer.unit and not (all(0 < number < math.inf for number in numbers) and offer.delta < 1):
            raise MismatchError("The server's [privacy] table has values that give no guarantee.")
        weaker = {
            "secure_aggregation": self.secure_aggregation and not offer.secure_aggregation,
            "unit": self.unit not in (None, offer.unit),
            "epsilon": self.unit == "client" and offer.epsilon > self.epsilon,
            "delta": self.unit == "client" and offer.delta > self.delta,
            "disclose": not all(map(self.tells, offer.disclose)),
        }
        for key in filter(weaker.get, weaker):
            raise MismatchError(
                f"It insists on privacy.{key} = {getattr(self, key)!r}, and the server has "
                f"{getattr(offer, key)!r}. Change the [privacy] table of one of them."
            )


def with_epsilon(reply: RecordDict, epsilon: float) -> RecordDict:
    reply["privacy"] = MetricRecord({"epsilon": epsilon})
    return reply


def read_epsilon(reply: RecordDict) -> float:
    """What the site has spent so far, or 0 if it does not say."""
    epsilon = (reply.get("privacy") or MetricRecord()).get("epsilon")
    return epsilon if isinstance(epsilon, float) and 0 < epsilon < math.inf else 0.0
