"""What a private run tells the world about each round, and what that has cost."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedtide_proto.messages.privacy import Terms, apart_from
from fedtide_server.ledger.record import Reveals, RoundRecord
from fedtide_server.ledger.writer import Writer
from fedtide_server.storage.file_names import METADATA, MODEL
from fedtide_server.storage.run_directory import Snapshot

log = logging.getLogger("fedtide")


@dataclass
class Spending:
    terms: Terms
    plan: Mapping[str, Any]
    """What was fixed before round 1. The checkpoint keeps it, so that no resume can change it."""
    allowed: Reveals
    """What the records may reveal."""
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

    def announce(self, record: RoundRecord) -> None:
        """Log each tenth of the budget. It observes the ledger, and so runs only once a round is stored."""
        if record.epsilon and (tenths := int(10 * record.epsilon / self.terms.epsilon)) > self._tenths:
            self._tenths = tenths
            log.info("Privacy: %s.", describe_spending(self.state))


class PrivateWriter(Writer):
    """Puts each round on disk before anything about it is released, and withholds what may not be."""

    is_final = True

    def __init__(self, spending: Spending, *arguments: Any) -> None:
        """The other arguments are those of Writer, which must not write in the background."""
        super().__init__(*arguments)
        self._spending = spending
        self._observers = [*self._observers, spending.announce]

    def store(self, record: RoundRecord, snapshot: Snapshot, epsilon: float) -> Snapshot:
        spending = self._spending
        spending.spend(record.round, epsilon)
        snapshot = replace(snapshot, privacy=spending.state)
        record.epsilon = spending.epsilon if spending.terms.unit else None
        record.withhold(spending.allowed)
        self._save_checkpoint(snapshot, record.line())
        if record.round == 1:  # With no model and no ledger, the directory would count as unused.
            self.save_model(MODEL, snapshot.state.model)
        if self._directory.read_json(METADATA)["privacy"] != snapshot.privacy:
            self._directory.add_metadata({"privacy": snapshot.privacy})
        return snapshot

    def submit(self, record: RoundRecord, snapshot: Snapshot, **options: Any) -> None:
        record.withhold(self._spending.allowed)
        super().submit(record, snapshot, **options)


def describe_spending(state: Mapping[str, Any]) -> str:
    spent = "ε = {epsilon:.4g} of {budget:g} spent at δ = {delta:g}, for each {unit}".format_map(state)
    return spent + apart_from(state.get("disclose", ()))
