"""The round loop, which is the same for every transport and can start from any checkpoint."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord

from fedtide_proto.errors import DivergenceError
from fedtide_server.clients.late_updates import LateUpdates
from fedtide_server.clients.membership import Membership
from fedtide_server.clients.roster import Roster
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.monitoring.record import RoundRecord, changed_settings, describe_round
from fedtide_server.monitoring.recorder import Recorder
from fedtide_server.storage.file_names import MODEL
from fedtide_server.storage.run_directory import Snapshot
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.strategy import RecipeStrategy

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
    evaluate_on_clients: bool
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
    callbacks: Sequence[Callback] = ()
    late_updates: LateUpdates | None = None

    def run(self) -> None:
        """Run the remaining rounds. However that ends, the directory can be resumed."""
        self._lap_began = self.grid.clock()
        self._carried = 0, 0
        self._run_began = self._lap_began - self.snapshot.elapsed
        self._arrays = self._last_good = self.strategy.format.write_model(self.snapshot.state.model)
        self.grid.on_save_request = self._save
        try:
            self._run_rounds()
        except DivergenceError:
            self.recorder.save_model(MODEL, self.strategy.format.read_model(self._last_good))
            raise

    def _run_rounds(self) -> None:
        try:
            while not (
                self.config.is_over(self.snapshot.state.round, self.snapshot.elapsed)
                or self.recorder.stopped_improving
            ):
                self._round(self.snapshot.state.round + 1)
        except BaseException as error:
            if error is self.grid.interruption:
                self.recorder.finish(self.snapshot)
            raise
        finally:
            self.recorder.drain()
        self.recorder.finish(self.snapshot)
        self.divergence.check_end(self.snapshot.state)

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
        if self.late_updates:
            replies = self.late_updates.gather(number, requests)
        else:
            replies = self.grid.gather(requests, self.config.deadline, self.strategy.accept)
        exchange = self._lap()
        arrays, _ = self.strategy.aggregate_train(number, replies)
        del requests, replies
        result = self.strategy.take_result()
        if self.divergence.check_round(result):
            self._last_good = self._arrays
        self._arrays = arrays
        record = describe_round(result, self.roster, self.snapshot.examples)
        changes, self.membership.changes = self.membership.changes, {}
        if self.snapshot.settings is not self.config.settings:
            changes |= changed_settings(self.snapshot.settings, self.config.settings)
        record.changes = changes or None
        seconds["aggregate"] = self._lap()

        elapsed = self._lap_began - self._run_began
        record.add_timing(elapsed, seconds, exchange, self.grid.traffic.trips)
        evaluate = number % self.config.evaluate_every == 0 or self.config.is_over(number, elapsed)
        interruption = self._after_round(result, record, arrays, evaluate)
        carried, self._carried = self._carried, (self.grid.traffic.sent, self.grid.traffic.received)
        record.bytes = {"sent": self._carried[0] - carried[0], "received": self._carried[1] - carried[1]}
        examples = self.roster.examples.copy() if record.examples or changes else self.snapshot.examples
        self.snapshot = Snapshot(
            result.state,
            examples,
            self.roster.connected.copy(),
            elapsed,
            self.config.settings,
            self.membership.state,
        )
        del result  # It holds the old model.
        self.recorder.submit(record, self.snapshot, evaluate=evaluate)
        if interruption:
            raise interruption
        self._lap()

    def _after_round(
        self, result: RoundResult, record: RoundRecord, arrays: ArrayRecord, evaluate: bool
    ) -> BaseException | None:
        """A round that was applied in place cannot be undone, so an interruption is returned, not raised."""
        try:
            if evaluate and self.config.evaluate_on_clients:
                self._evaluate_on_clients(record, arrays)
            for callback in self.callbacks:
                callback(result, record)
        except BaseException as error:
            if error is not self.grid.interruption or not result.plan.round.in_place:
                raise
            return error
        return None

    def _evaluate_on_clients(self, record: RoundRecord, arrays: ArrayRecord) -> None:
        requests = self.strategy.configure_evaluate(record.round, arrays, ConfigRecord(), self.grid)
        replies = self.grid.gather(requests, self.config.deadline)
        by_client = self.strategy.client_metrics(replies)
        self.divergence.check_client_losses(record.round, by_client)
        if means := self.strategy.aggregate_evaluate(record.round, replies):
            record.add_client_metrics(means, {self.roster.ids[n]: own for n, own in by_client.items()})
        record.seconds["evaluate"] = round(self._lap(), 6)

    def _lap(self) -> float:
        began, self._lap_began = self._lap_began, self.grid.clock()
        return self._lap_began - began
