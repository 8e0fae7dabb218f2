"""Tells a bad client, which costs itself a round, from a run that has gone wrong for everybody."""

import logging
from collections import Counter

from fedtide_proto.errors import DivergenceError, FedtideError
from fedtide_server.clients.roster import Roster
from fedtide_strategies.flower.strategy import Report
from fedtide_strategies.stages.screening import REJECTIONS, Missed, RejectedError

log = logging.getLogger("fedtide")

_ENOUGH_CLIENTS = 200
_WARNINGS = 20
_BLOWN_ROUNDS = 3
_EXPECTED = frozenset({Missed.LOST, Missed.SURPLUS, Missed.DISCONNECTED})


def loss_limit(first_loss: float) -> float:
    """Above this, training has diverged although the loss is still finite."""
    return 1e6 * max(1.0, abs(first_loss))


class Watchdog:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._failing: dict[int, RejectedError] = {}
        """Who has been rejected since anybody last gave a sound update."""
        self._warned: set[tuple[int, Missed]] = set()
        self._basis: str | None = None
        self._first_loss: float | None = None
        self._blown_rounds = 0

    def trained_well(self, report: Report) -> bool:
        """Whether the model that this round started from was still sound. Raises once it is far gone."""
        if (loss := report.median_loss) is None:
            return False
        first = self._first_loss = loss if self._first_loss is None else self._first_loss
        self._blown_rounds = self._blown_rounds + 1 if loss > loss_limit(first) else 0
        if self._blown_rounds == _BLOWN_ROUNDS:
            raise DivergenceError(f"the training loss was {loss:.3g} in round {report.plan.round.number}")
        return loss <= first + abs(first)

    def watch(self, report: Report) -> None:
        number = report.plan.round.number
        self._roster.standing.note(report)
        if report.outcome.basis not in (None, self._basis):
            self._basis = report.outcome.basis
            log.info("Inclusion probabilities from round %d: %s.", number, self._basis)
        for client, miss in report.missed.items():
            self._warn(number, client, miss)
        if report.outcome.weights or any(miss.reason == Missed.TOO_FEW for miss in report.missed.values()):
            self._failing.clear()
            return
        self._failing |= {client: miss for client, miss in report.missed.items() if miss.reason in REJECTIONS}
        if len(self._failing) > min(len(self._roster.ids) / 2, _ENOUGH_CLIENTS):
            raise self._verdict(number)

    def finish(self, number: int, anybody_counted: bool) -> None:
        if self._failing and not anybody_counted:
            raise self._verdict(number)
        if not anybody_counted:
            raise FedtideError(
                "No update was counted in any round, so the model is untrained. See `missed` in the ledger, "
                "and check server.deadline, server.min_replies and [availability]."
            )

    def _warn(self, number: int, client: int, miss: RejectedError) -> None:
        if (
            miss.reason in _EXPECTED
            or (client, miss.reason) in self._warned
            or len(self._warned) >= _WARNINGS
        ):
            return
        self._warned.add((client, miss.reason))
        log.warning("Round %d: client %s was not counted: %s.", number, self._roster.ids[client], miss)

    def _verdict(self, number: int) -> FedtideError:
        [(reason, count)] = Counter(miss.reason for miss in self._failing.values()).most_common(1)
        if reason == Missed.NON_FINITE:
            return DivergenceError(
                f"the updates of {count} clients in a row were not finite by round {number}"
            )
        example = next(miss for miss in self._failing.values() if miss.reason == reason)
        return FedtideError(
            f"Stopped at round {number}: the last {len(self._failing)} clients asked were all rejected, "
            f"for example because {example}. Mend that, then run again with --resume."
        )
