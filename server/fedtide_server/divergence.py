"""Stops a run that has diverged or whose clients are mostly rejected. One bad client does not stop it."""

import logging
import math
from collections import Counter
from collections.abc import Mapping
from statistics import median_low

import torch

from fedtide_proto.errors import DivergenceError, FedtideError, UnresumableError, listing
from fedtide_proto.model_layout import Layout
from fedtide_proto.rate_limited_log import RateLimitedLog
from fedtide_server.roster.roster import Roster
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.recipes import CLAIMS
from fedtide_strategies.round import REJECTIONS, Miss, Missed
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")

LOSS_GROWTH = 1e6
"""At this many times the first loss, training has diverged although the loss is still finite."""
OUTLIER_RATIO = 10.0
_ENOUGH_CLIENTS = 200
_ROUNDS_IN_A_ROW = 3
_EXPECTED = frozenset({Missed.LOST, Missed.SURPLUS, Missed.DISCONNECTED})


class DivergenceCheck:
    """Each check raises if the run must stop."""

    def __init__(
        self, roster: Roster, layout: Layout, first_test_loss: float | None = None, *, resumable: bool = True
    ) -> None:
        """Rejected replies stop a run that is not `resumable` only until an update has been counted."""
        self._roster = roster
        self._largest = min(torch.finfo(spec.dtype).max for spec in layout.having("parameters"))
        self._first_test_loss = first_test_loss
        self._resumable = resumable
        self._first_loss: float | None = None
        self._rounds_over_limit = 0
        self._rejected: dict[int, Miss] = {}
        """Who has been rejected since anybody last gave a valid update."""
        self._warned: set[tuple[int, Missed]] = set()
        self._log = RateLimitedLog()
        self._set_aside: set[int] = set()
        self._largest_norm = 0.0
        self._outliers: dict[int, None] = {}
        """Clients that were counted with an update far larger than any that the others had sent."""

    @property
    def culprit(self) -> str | None:
        """Who made the run diverge, if it was not the fleet as a whole."""
        if not self._outliers or self._is_most(len(self._outliers)):
            return None
        return listing([self._roster.ids[client] for client in self._outliers])

    def check_round(self, result: RoundResult) -> bool:
        """Whether the round started from a good model: one with at most twice the first training loss."""
        number = result.state.round
        self._note_outliers(result)
        low, high = result.state.model.parameters.aminmax()
        if not -self._largest <= low.item() <= high.item() <= self._largest:
            raise DivergenceError(f"the model overflowed in round {number}")
        self._check_misses(result)
        if not (losses := [own.loss for own in result.believed.values() if not math.isnan(own.loss)]):
            return False
        loss = median_low(losses)
        first = self._first_loss = loss if self._first_loss is None else self._first_loss
        self._rounds_over_limit = self._rounds_over_limit + 1 if _over_limit(loss, first) else 0
        if self._rounds_over_limit == _ROUNDS_IN_A_ROW:
            raise DivergenceError(f"the training loss was {loss:.3g} in round {number}")
        return loss <= first + abs(first)

    def check_test_loss(self, number: int, loss: float) -> None:
        if _over_limit(loss, self._first_test_loss):
            raise DivergenceError(f"the evaluation loss was {loss:.3g} after round {number}")

    def check_client_losses(self, number: int, metrics: Mapping[int, Mapping[str, float]]) -> None:
        """One client's held-out loss says more about its data than about the model, so most must agree."""
        losses = [own.get("loss", math.inf) for own in metrics.values()]
        first = self._first_loss or None  # Under [privacy], training losses are withheld and read as 0.
        if self._is_most(sum(_over_limit(loss, first) for loss in losses)):
            raise DivergenceError(f"the evaluation loss was {median_low(losses):.3g} after round {number}")

    def check_end(self, state: State) -> None:
        heard, attackers = int((state.history.times_counted > 0).sum()), self._roster.attackers
        if 0 < heard <= 2 * attackers and CLAIMS in state.stages:
            raise FedtideError(
                f"Only {heard} clients gave an update, and strategy.attackers = {attackers} needs "
                f"{2 * attackers + 1}, so the model is untrained. Bring in the others, or lower that key."
            )
        if heard:
            return
        if self._rejected:
            raise self._all_rejected(state.round)
        if any(reason == Missed.BUDGET_SPENT for _, reason in self._warned):
            raise UnresumableError("The sites' privacy budgets are spent, so the model is untrained.")
        raise UnresumableError(
            "No update was counted in any round, so the model is untrained. See `missed` in the ledger, "
            "and check server.deadline, server.min_replies, privacy.min_cohort and [availability]."
        )

    def _note_outliers(self, result: RoundResult) -> None:
        """Record outliers in the first round that has any. Later ones only reflect the damaged model."""
        norms = {client: result.reports[client].norm for client in result.weights}
        if self._outliers or not norms:
            return
        usual = max(self._largest_norm, median_low(norms.values()))
        self._outliers = {client: None for client, norm in norms.items() if norm > OUTLIER_RATIO * usual > 0}
        self._largest_norm = max(self._largest_norm, *norms.values())

    def _check_misses(self, result: RoundResult) -> None:
        number, ids = result.state.round, self._roster.ids
        before, self._set_aside = self._set_aside, set(result.set_aside.tolist())
        for client, (reason, detail) in result.missed.items():
            if client in self._set_aside - before:
                self._log.warn(f"Round {number}: client {ids[client]} is set aside, because {detail}.")
            elif reason not in _EXPECTED and (client, reason) not in self._warned:
                self._log.warn(f"Round {number}: client {ids[client]} was not counted: {detail}.")
            self._warned.add((client, reason))
        if back := [ids[client] for client in result.weights if client in before]:
            log.info("Round %d: client %s is counted again.", number, listing(back))
        if result.weights or any(miss.reason == Missed.TOO_FEW for miss in result.missed.values()):
            self._rejected.clear()
            return
        self._rejected |= {
            client: miss for client, miss in result.missed.items() if miss.reason in REJECTIONS
        }
        if self._resumable:
            hopeless = self._is_most(len(self._rejected))
        else:
            untrained = not result.state.history.times_counted.any()
            hopeless = untrained and len(self._rejected) >= max(
                self._roster.attackers + 1, self._roster.connected.sum()
            )
        if hopeless:
            raise self._all_rejected(number)

    def _is_most(self, clients: int) -> bool:
        return clients > max(min(len(self._roster.ids) / 2, _ENOUGH_CLIENTS), self._roster.attackers)

    def _all_rejected(self, number: int) -> FedtideError:
        [(reason, count)] = Counter(miss.reason for miss in self._rejected.values()).most_common(1)
        if reason in (Missed.NON_FINITE, Missed.SET_ASIDE):
            return DivergenceError(
                f"the updates of {count} clients in a row were huge or not finite by round {number}"
            )
        resume = " with --resume" if self._resumable else ""
        example = next(miss.detail for miss in self._rejected.values() if miss.reason == reason)
        return FedtideError(
            f"Stopped at round {number}: the last {len(self._rejected)} clients asked were all rejected, for "
            f"example because {example}. Fix that, then run again{resume}."
        )


def _over_limit(loss: float, first: float | None) -> bool:
    return not math.isfinite(loss) or (first is not None and loss > LOSS_GROWTH * max(1.0, abs(first)))
