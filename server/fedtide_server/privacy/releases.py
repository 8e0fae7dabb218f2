"""What a private run tells the world about each round, and what that has cost."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from fedtide_proto.messages.privacy import Terms, apart_from
from fedtide_server.monitoring.record import RoundRecord

log = logging.getLogger("fedtide")


@dataclass
class Releases:
    terms: Terms
    plan: Mapping[str, Any]
    """What was fixed before round 1. The checkpoint keeps it, so that no resume can change it."""
    withheld: Collection[str]
    """Keys of the ledger."""
    epsilon_after: Callable[[int], float]
    """For client-level privacy, by the number of rounds."""
    epsilon: float = 0.0
    """Spent so far, rounded up."""
    _tenths = 0

    @property
    def state(self) -> dict[str, Any]:
        """For run.json and the checkpoint."""
        terms = self.terms
        guarantee = {
            "epsilon": self.epsilon,
            "delta": terms.delta,
            "budget": terms.epsilon,
            **({"clip": terms.clip} if math.isfinite(terms.clip) else {}),
        }
        return {
            "unit": terms.unit,
            **(guarantee if terms.unit else {"epsilon": None, "delta": None}),
            "secure_aggregation": terms.secure_aggregation,
            **({"min_cohort": terms.min_cohort} if terms.secure_aggregation else {}),
            "disclose": list(terms.disclose),
            **({"plan": dict(self.plan)} if terms.unit else {}),
        }

    def spend(self, round: int, reported: float) -> None:
        """`reported` is the most that any site says it has spent."""
        exact = self.epsilon_after(round) if self.terms.unit == "client" else reported
        if exact > self.epsilon:
            step = 10.0 ** (math.floor(math.log10(exact)) - 2)
            rounded = float(f"{math.ceil(exact / step) * step:.3g}")
            self.epsilon = max(exact, min(rounded, self.terms.epsilon))

    def redact(self, record: RoundRecord) -> None:
        record.epsilon = self.epsilon if self.terms.unit else None
        for key in self.withheld:
            name, _, part = key.partition(".")
            rest = {k: v for k, v in getattr(record, name).items() if k != part} if part else None
            setattr(record, name, rest)

    def announce(self, record: RoundRecord) -> None:
        """Log each tenth of the budget. It observes the ledger, and so runs only once a round is stored."""
        if record.epsilon and (tenths := int(10 * record.epsilon / self.terms.epsilon)) > self._tenths:
            self._tenths = tenths
            log.info("Privacy: %s.", describe_spending(self.state))


def describe_spending(state: Mapping[str, Any]) -> str:
    spent = "ε = {epsilon:.4g} of {budget:g} spent at δ = {delta:g}, for each {unit}".format_map(state)
    return spent + apart_from(state.get("disclose", ()))
