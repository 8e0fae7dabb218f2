"""The round loop, which is the same for every transport and can start from any checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from fedtide_proto.errors import DivergenceError
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.exchange import Exchange
from fedtide_server.jobs import Context, Job, JobState
from fedtide_server.jobs.training import Training
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.verdict import Judge, Verdict
from fedtide_server.ledger.writer import Writer
from fedtide_server.roster.membership import Membership
from fedtide_server.roster.roster import Roster
from fedtide_server.storage.file_names import MODEL
from fedtide_server.storage.run_directory import Snapshot
from fedtide_server.transport.grid import EventGrid, RoundTrip
from fedtide_strategies.algorithm import RoundResult
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.round import Mask
from fedtide_strategies.state import State


class InterruptedRunError(KeyboardInterrupt):
    """A signal asked the run to stop, or `fedtide stop` did, which counts as signal 0."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class Fleet(Protocol):
    """The clients of a run, wherever they are."""

    grid: EventGrid
    roster: Roster
    personal: dict[str, Mapping[str, Any]]
    """By id, the personal tensors of simulated clients. Real ones keep their own."""

    def await_round(self, number: int) -> None:
        """Return when the round may start."""

    def refresh(self) -> None:
        """Bring the roster up to date, without waiting."""

    def note(self, result: RoundResult) -> None:
        """Take note of who has given an update, and who has not."""


@dataclass(frozen=True)
class LoopConfig:
    rounds: int
    time_limit: float | None
    evaluate_every: int
    is_exhausted: Callable[[State], bool]
    """Whether no client can give another update."""


@dataclass
class Loop:
    config: LoopConfig
    fleet: Fleet
    strategy: RecipeStrategy
    training: Training
    jobs: Sequence[Job[JobState, Any]]
    """They run in this order after each round's training."""
    exchange: Exchange
    membership: Membership
    divergence: DivergenceCheck
    writer: Writer
    judge: Judge
    hold: Callable[[Callable[[], None]], float]
    """Waits while an operator has paused the run, calling its argument, and returns for how long."""
    conclude: Callable[[Snapshot], None]
    """Is called once the last round has been saved."""
    snapshot: Snapshot
    """The run after its last whole round."""

    def run(self) -> None:
        """Run the remaining rounds. However that ends, the directory can be resumed."""
        self._grid = self.fleet.grid
        self._lap_began = self._grid.clock()
        self._run_began = self._lap_began - self.snapshot.elapsed
        self._earlier_traffic = 0, 0
        self._last_good = self.strategy.arrays
        self._grid.on_save_request = self._save
        try:
            self.writer.begin(self.snapshot, evaluate=self._evaluates(self.snapshot))
            self._run_rounds()
            self.conclude(self.snapshot)
        except DivergenceError:
            self.writer.save_model(MODEL, self.strategy.format.read_model(self._last_good))
            raise

    def stops_early(self) -> bool:
        """Whether evaluations have stopped improving, with every client given its time to count."""
        if not self.writer.stopped_improving or self.membership.has_pending:
            return False
        return not self.judge.awaits_clients(self.snapshot.state)

    def verdict(self) -> Verdict:
        if not self.config.rounds:  # Nothing was to be trained, so nobody was left out of it.
            return Verdict("complete", {}, 0.0)
        return self.judge.verdict(self.strategy.algorithm, self.strategy.state)

    def counted(self) -> Mask:
        """Who has given an update that counted."""
        return self.strategy.state.history.times_counted > 0

    def _run_rounds(self) -> None:
        try:
            while not (self._is_over(self.snapshot) or self.stops_early()):
                self._round(self.snapshot.state.round + 1)
        except BaseException as error:
            if error is self._grid.interruption:
                self.writer.finish(self.snapshot)
            raise
        finally:
            self.writer.drain()
        self.writer.finish(self.snapshot)
        if self.config.rounds:
            self.divergence.check_end(self.snapshot.state)

    def _round(self, number: int) -> None:
        record = RoundRecord(number, seconds={"wait": self._wait(number)})
        context = Context(self.fleet.roster, record)
        snapshot = self._train(context)
        context.is_last, context.evaluates = self._is_over(snapshot), self._evaluates(snapshot)
        snapshot, interruption = self._run_jobs(snapshot, context)
        self._earlier_traffic = self._count_bytes(record)
        del context.result  # It holds the old model.
        self.snapshot = snapshot
        self.writer.submit(record, snapshot, evaluate=context.evaluates, sites=context.sites)
        if interruption:
            raise interruption
        self._lap()

    def _wait(self, number: int) -> float:
        """Wait until the round may start, and return the seconds that this took, apart from any pause."""
        paused = self.hold(self.fleet.refresh)
        self.fleet.await_round(number)
        paused += self.hold(self.fleet.refresh)
        self._run_began += paused
        return round(max(0.0, self._lap() - paused), 6)

    def _train(self, context: Context) -> Snapshot:
        record, trips, before = context.record, self._grid.traffic.trips, self.strategy.arrays
        trips.clear()
        requests = self.training.plan(self.snapshot, context)
        planning = self._lap()
        replies = self.exchange.collect(requests)
        collecting, epsilon = self._lap(), replies.epsilon
        snapshot = self.training.commit(self.snapshot, context, replies)
        del requests, replies
        seconds = {"plan": planning, "aggregate": self._lap(), **_phases(collecting, trips)}
        snapshot = replace(snapshot, elapsed=self._lap_began - self._run_began)
        if self.fleet.personal:
            snapshot = replace(snapshot, jobs={**snapshot.jobs, "personal": dict(self.fleet.personal)})
        record.time = round(snapshot.elapsed, 6)
        record.seconds |= {phase: round(spent, 6) for phase, spent in seconds.items()}
        self._count_bytes(record)
        snapshot = self.writer.store(record, snapshot, epsilon)
        if self.divergence.check_round(context.result):
            self._last_good = before
        self.fleet.note(context.result)
        return snapshot

    def _run_jobs(self, snapshot: Snapshot, context: Context) -> tuple[Snapshot, BaseException | None]:
        """If the round cannot be undone, an interruption is returned, so that the round is still written."""
        try:
            for job in self.jobs:
                state, began = snapshot.jobs.get(job.name, {}), self._grid.clock()
                if requests := job.plan(state, context):
                    state = job.commit(state, context, self.exchange.collect(requests))
                    snapshot = replace(snapshot, jobs={**snapshot.jobs, job.name: state})
                    context.record.seconds[job.name] = round(self._grid.clock() - began, 6)
        except BaseException as error:
            is_final = self.writer.is_final or context.result.plan.round.in_place
            if error is not self._grid.interruption or not is_final:
                raise
            return snapshot, error
        return snapshot, None

    def _count_bytes(self, record: RoundRecord) -> tuple[int, int]:
        """Record the round's traffic so far, and return that of the whole run."""
        sent, received = totals = self._grid.traffic.sent, self._grid.traffic.received
        record.bytes = {
            "sent": sent - self._earlier_traffic[0],
            "received": received - self._earlier_traffic[1],
        }
        return totals

    def _save(self) -> None:
        if self.snapshot.state.round == self.strategy.state.round:  # Otherwise a round is half recorded.
            self._grid.save_requested = False
            self.writer.save_now(self.snapshot)

    def _is_over(self, snapshot: Snapshot) -> bool:
        config, state = self.config, snapshot.state
        out_of_time = config.time_limit is not None and snapshot.elapsed >= config.time_limit
        return state.round >= config.rounds or out_of_time or config.is_exhausted(state)

    def _evaluates(self, snapshot: Snapshot) -> bool:
        return snapshot.state.round % self.config.evaluate_every == 0 or self._is_over(snapshot)

    def _lap(self) -> float:
        began, self._lap_began = self._lap_began, self._grid.clock()
        return self._lap_began - began


def _phases(seconds: float, trips: Sequence[RoundTrip]) -> dict[str, float]:
    """An exchange's time, as the median reply's round trip and the wait for stragglers."""
    median = sorted(trips, key=sum)[(len(trips) - 1) // 2]._asdict() if trips else {}
    return median | {"stragglers": max(0.0, seconds - sum(median.values()))}
