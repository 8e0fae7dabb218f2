"""The terms of a private run, and what a client says under them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from flwr.app import MetricRecord, RecordDict

from fedtide_proto.errors import FedtideError, InputError, MismatchError

log = logging.getLogger("fedtide")

Disclosure = Literal["counts", "evaluations", "summaries", "descriptions"]

BUDGET_SPENT = 101
NOT_FINITE = 102
TOO_LARGE = 103

CLIPPED = "clipped"
"""The metric in a secure sum that is 1 if a client's update was longer than the round's clip norm."""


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
    """Infinity if the server chooses it anew for each round."""
    turns: int = 0
    """Over how many turns a site spreads its budget."""
    disclose: Sequence[Disclosure] = ()
    secure_aggregation: bool = False
    min_cohort: int = 0
    max_update_norm: float | None = None
    """Under secure aggregation, only the client can check this."""
    run: str = ""
    """The name under which sites put the run in their accounts. A run that release 0.2.0 began has none."""

    @property
    def guarantee(self) -> str:
        return f"ε = {self.epsilon:g} at δ = {self.delta:g} for each {self.unit}"

    @property
    def protects_updates(self) -> bool:
        return bool(self.unit) or self.secure_aggregation

    def discloses(self, what: Disclosure) -> bool:
        """Whether a client may send this. Under secure aggregation alone, evaluations are sent as sums."""
        covered = what == "evaluations" and self.unit is None
        return covered or what in self.disclose or not self.protects_updates

    def check_offer(self, offer: "Terms") -> None:
        """Refuse a server that promises less than these terms. DP-SGD enforces the budget for examples."""
        clip = min(offer.clip, 1.0) if offer.unit == "client" else offer.clip
        numbers = offer.epsilon, offer.delta, clip, offer.turns
        if offer.unit and not (all(0 < number < math.inf for number in numbers) and offer.delta < 1):
            raise MismatchError("The server's [privacy] table has values that give no guarantee.")
        weaker = {
            "secure_aggregation": self.secure_aggregation and not offer.secure_aggregation,
            "unit": self.unit not in (None, offer.unit),
            "epsilon": self.unit == "client" and offer.epsilon > self.epsilon,
            "delta": self.unit == "client" and offer.delta > self.delta,
            "disclose": not all(map(self.discloses, offer.disclose)),
        }
        for key in filter(weaker.get, weaker):
            raise MismatchError(
                f"It insists on privacy.{key} = {getattr(self, key)!r}, and the server has "
                f"{getattr(offer, key)!r}. Change the [privacy] table of one of them."
            )


def apart_from(disclosed: Sequence[str]) -> str:
    """The words that follow an ε, to name what it does not cover."""
    return f", apart from the disclosed {' and '.join(disclosed)}" if disclosed else ""


def check_delta(delta: float, count: int, what: str) -> None:
    """A method that publishes each of `count` units whole, with a chance of δ, has an ε of 0."""
    if delta <= 1 / count:
        return
    problem = (
        f"privacy.delta = {delta:g} is too large for the {count:,} {what}: it would allow about "
        f"{delta * count:.2g} of them to be published whole. Set it well under 1 / {count:,}."
    )
    if delta > 10 / count:
        raise InputError(problem)
    log.warning("%s", problem)


def with_clip(request: RecordDict, clip: float) -> None:
    request["privacy"] = MetricRecord({"clip": clip})


def read_clip(request: RecordDict) -> float | None:
    """This round's clip norm, if the server leaves the clipping to the client and changes the norm."""
    clip = (request.get("privacy") or MetricRecord()).get("clip")
    return clip if isinstance(clip, float) and clip > 0 else None


def with_epsilon(reply: RecordDict, epsilon: float) -> RecordDict:
    reply["privacy"] = MetricRecord({"epsilon": epsilon})
    return reply


def read_epsilon(reply: RecordDict) -> float:
    """What the site has spent so far, or 0 if it does not say."""
    epsilon = reply["privacy"].get("epsilon") if "privacy" in reply else None
    return epsilon if isinstance(epsilon, float) and 0 < epsilon < math.inf else 0.0
