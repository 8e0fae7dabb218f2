"""The round loop, which is the same for every transport and can start from any checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedtide_proto.errors import DivergenceError
from fedtide_server.clients.late_updates import LateUpdates
from fedtide_server.clients.membership import Membership
from fedtide_server.clients.roster import Roster
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.monitoring.best import Sites
from fedtide_server.monitoring.client_evaluation import ClientEvaluation
from fedtide_server.monitoring.record import RoundRecord, changed_settings, describe_round
from fedtide_server.monitoring.recorder import Recorder
from fedtide_server.privacy.releases import Releases
from fedtide_server.privacy.secure_rounds import SecureRounds
from fedtide_server.storage.file_names import MODEL
from fedtide_server.storage.run_directory import Snapshot
from fedtide_server.transport.grid import EventGrid
from fedtide_server.verdict import Judge
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.state import State

Callback = Callable[[RoundResult, RoundRecord], None]
"""Runs between two rounds. It may send messages of its own, and add to the round's record."""


class InterruptedRunError(KeyboardInterrupt):
    """A signal asked the run to stop, or `fedtide stop` did, which counts as signal 0."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclass(frozen=True)
class LoopConfig:
    rounds: int
    time_limit: float | None
    deadline: float
    evaluate_every: int
    settings: dict[str, Any]
    """The keys of the experiment that decide the result."""

    def is_over(self, rounds_done: int, elapsed: float) -> bool:
        return rounds_done >= self.rounds or (self.time_limit is not None and elapsed >= self.time_limit)


@dataclass
class Loop:
    config: LoopConfig
    strategy: RecipeStrategy
    grid: EventGrid
    roster: Roster
    divergence: DivergenceCheck
    recorder: Recorder
    membership: Membership
    await_round: Callable[[int], float]
    """Returns when a round may start, with the seconds for which the run was paused."""
    snapshot: Snapshot
    """The run after its last whole round."""
    judge: Judge
    callbacks: Sequence[Callback] = ()
    client_evaluation: ClientEvaluation | None = None
    late_updates: LateUpdates | None = None
    secure: SecureRounds | None = None
    releases: Releases | None = None
    is_spent: Callable[[State], bool] = lambda state: False
    """Whether privacy budgets allow no further update."""
    unwritten: RoundRecord | None = None
    """The record of the snapshot's round, if the last process ended before writing it to the ledger."""

    def run(self) -> None:
        """Run the remaining rounds. However that ends, the directory can be resumed."""
        self._lap_began = self.grid.clock()
        self._earlier_traffic = 0, 0
        self._run_began = self._lap_began - self.snapshot.elapsed
        self._arrays = self._last_good = self.strategy.format.write_model(self.snapshot.state.model)
        self.grid.on_save_request = self._save
        try:
            if self.unwritten:
                self.recorder.submit(self.unwritten, self.snapshot, evaluate=self._evaluates(self.snapshot))
            self._run_rounds()
        except DivergenceError:
            self.recorder.save_model(MODEL, self.strategy.format.read_model(self._last_good))
            raise

    def _run_rounds(self) -> None:
        try:
            while not (self._is_over(self.snapshot) or self.stops_early()):
                self._round(self.snapshot.state.round + 1)
        except BaseException as error:
            if error is self.grid.interruption:
                self.recorder.finish(self.snapshot)
            raise
        finally:
            self.recorder.drain()
        self.recorder.finish(self.snapshot)
        self.divergence.check_end(self.snapshot.state)

    def stops_early(self) -> bool:
        """Whether evaluations have stopped improving, with every client given its time to count."""
        if not self.recorder.stopped_improving or self.membership.has_pending:
            return False
        return not self.judge.awaits_clients(self.snapshot.state)

    def _save(self) -> None:
        if self.snapshot.state.round == self.strategy.state.round:  # Otherwise a round is half recorded.
            self.grid.save_requested = False
            self.recorder.save_now(self.snapshot)

    def _round(self, number: int) -> None:
        paused = self.await_round(number)
        self._run_began += paused
        seconds = {"wait": max(0.0, self._lap() - paused)}
        self.grid.traffic.trips.clear()
        requests = self.strategy.configure_train(number, self._arrays, ConfigRecord(), self.grid)
        seconds["plan"] = self._lap()
        replies = self._exchange(number, requests)
        exchange = self._lap()
        arrays, _ = self.strategy.aggregate_train(number, replies)
        del requests, replies
        result = self.strategy.take_result()
        record = describe_round(result, self.roster, self.snapshot.examples)
        changes, self.membership.changes = self.membership.changes, {}
        if self.snapshot.settings is not self.config.settings:
            changes |= changed_settings(self.snapshot.settings, self.config.settings)
        record.changes = changes or None
        seconds["aggregate"] = self._lap()
        record.add_timing(self._lap_began - self._run_began, seconds, exchange, self.grid.traffic.trips)

        snapshot = self._snapshot_after(result, record)
        if self.releases:
            self._add_bytes_and_redact(record)
            self.recorder.store(record, snapshot)
        if self.divergence.check_round(result):
            self._last_good = self._arrays
        self._arrays = arrays
        evaluate = self._evaluates(snapshot)
        interruption = self._after_round(result, record, arrays, evaluate)
        self._add_bytes_and_redact(record)
        self._earlier_traffic = self.grid.traffic.sent, self.grid.traffic.received
        del result  # It holds the old model.
        self._submit(record, snapshot, evaluate)
        if interruption:
            raise interruption
        self._lap()

    def _submit(self, record: RoundRecord, snapshot: Snapshot, evaluate: bool) -> None:
        sites: Sites | None = Sites()
        if clients := self.client_evaluation:
            snapshot, best = replace(snapshot, evaluations=clients.state), self.recorder.best
            sites = clients.sites(best.metric) if best and record.metrics else None
        self.snapshot = snapshot
        self.recorder.submit(record, snapshot, evaluate=evaluate, sites=sites)

    def _exchange(self, number: int, requests: list[Message]) -> list[Message]:
        if self.secure:
            self.secure.train(number, requests)
            return []
        if self.late_updates:
            return self.late_updates.gather(number, requests)
        return self.grid.gather(requests, self.config.deadline, self.strategy.accept)

    def _snapshot_after(self, result: RoundResult, record: RoundRecord) -> Snapshot:
        if self.releases:
            self.releases.spend(record.round, self.strategy.reported_epsilon)
        return Snapshot(
            result.state,
            self.roster.examples.copy() if record.examples or record.changes else self.snapshot.examples,
            self.roster.connected.copy(),
            self._lap_began - self._run_began,
            self.config.settings,
            self.membership.state,
            self.releases.state if self.releases else {},
            self.snapshot.evaluations,
        )

    def _add_bytes_and_redact(self, record: RoundRecord) -> None:
        """Add the round's traffic so far, and take out whatever may not be released."""
        traffic, (sent, received) = self.grid.traffic, self._earlier_traffic
        record.bytes = {"sent": traffic.sent - sent, "received": traffic.received - received}
        if self.releases:
            self.releases.redact(record)

    def _is_over(self, snapshot: Snapshot) -> bool:
        return self.config.is_over(snapshot.state.round, snapshot.elapsed) or self.is_spent(snapshot.state)

    def _evaluates(self, snapshot: Snapshot) -> bool:
        return snapshot.state.round % self.config.evaluate_every == 0 or self._is_over(snapshot)

    def _after_round(
        self, result: RoundResult, record: RoundRecord, arrays: ArrayRecord, evaluate: bool
    ) -> BaseException | None:
        """Evaluate and run the callbacks. If the round cannot be undone, an interruption is returned."""
        try:
            if self.client_evaluation:
                answers = self.client_evaluation.after_round(record, arrays, due=evaluate)
                self.divergence.check_client_losses(record.round, answers)
                if evaluate:
                    record.seconds["evaluate"] = round(self._lap(), 6)
            for callback in self.callbacks:
                callback(result, record)
        except BaseException as error:
            if error is not self.grid.interruption or not (result.plan.round.in_place or self.releases):
                raise
            return error
        return None

    def _lap(self) -> float:
        began, self._lap_began = self._lap_began, self.grid.clock()
        return self._lap_began - began
