"""The round loop, which is the same for every carrier and can start from any checkpoint."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flwr.app import ArrayRecord, ConfigRecord, Message

from fedtide_proto import flower_internals
from fedtide_proto.errors import DivergenceError
from fedtide_proto.messages.training import Code
from fedtide_server.clients.roster import Roster
from fedtide_server.divergence import Watchdog
from fedtide_server.monitoring.record import Record, describe_cost, describe_round, split_exchange
from fedtide_server.monitoring.recorder import Recorder
from fedtide_server.storage.file_names import MODEL
from fedtide_server.storage.run_directory import Snapshot
from fedtide_server.transport.grid import EventGrid, failed
from fedtide_strategies.flower.client_metrics import weighted_means
from fedtide_strategies.flower.strategy import RecipeStrategy

WORST_CLIENTS = 5

Extra = Callable[[Record], None]
"""Runs after a round, may send messages of its own, and adds to the round's record."""


class InterruptedRunError(KeyboardInterrupt):
    """A signal asked the run to stop."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


@dataclass(frozen=True)
class LoopConfig:
    rounds: int
    time_limit: float | None
    deadline: float
    evaluate_every: int
    evaluate_on_clients: bool

    def is_over(self, rounds_done: int, elapsed: float) -> bool:
        return rounds_done >= self.rounds or (self.time_limit is not None and elapsed >= self.time_limit)


class Loop:
    def __init__(
        self,
        course: LoopConfig,
        strategy: RecipeStrategy,
        grid: EventGrid,
        roster: Roster,
        recorder: Recorder,
        await_round: Callable[[], None],
        start: Snapshot,
        extras: Sequence[Extra] = (),
    ) -> None:
        self.snapshot = start
        """The run after its last whole round."""
        self._course = course
        self._strategy = strategy
        self._grid = grid
        self._roster = roster
        self._recorder = recorder
        self._await_round = await_round
        self._extras = extras
        self._watchdog = Watchdog(roster)
        self._arrays = strategy.dialect.arrays(start.state.model)
        self._last_good = self._arrays
        """The latest model on which the training loss was at most twice the first."""
        self._clock = self._zero = 0.0

    def run(self) -> None:
        """Run the remaining rounds. However that ends, the directory can be resumed."""
        self._clock = time.monotonic()
        self._zero = self._clock - self.snapshot.elapsed
        try:
            self._run_rounds()
        except DivergenceError:
            model = self._strategy.dialect.weights(self._last_good)
            self._recorder.save_model(MODEL, model)
            raise

    def _run_rounds(self) -> None:
        try:
            while not self._course.is_over(self.snapshot.state.round, self.snapshot.elapsed):
                self._round(self.snapshot.state.round + 1)
        except BaseException as error:
            if error is self._grid.interruption:
                self._save()
            raise
        finally:
            self._recorder.drain()
        self._save()
        state = self.snapshot.state
        self._watchdog.finish(state.round, bool(state.history.times_counted.any()))

    def _save(self) -> None:
        self._recorder.drain()
        self._recorder.save(self.snapshot)

    def _round(self, number: int) -> None:
        self._await_round()
        between = self._grid.take_traffic()
        seconds = {"wait": self._lap()}
        orders = self._strategy.configure_train(number, self._arrays, ConfigRecord(), self._grid)
        seconds["plan"] = self._lap()
        replies = self._exchange(number, orders)
        traffic = self._grid.take_traffic()
        traffic.sent, traffic.received = traffic.sent + between.sent, traffic.received + between.received
        seconds |= split_exchange(self._lap(), traffic.trips)
        arrays, _ = self._strategy.aggregate_train(number, replies)
        del orders, replies
        report, state = self._strategy.report, self._strategy.state
        assert report is not None
        if self._watchdog.trained_well(report):
            self._last_good = self._arrays
        self._arrays = arrays
        self._watchdog.watch(report)
        record = describe_round(report, state, self._roster, self.snapshot.examples)
        examples = self._roster.examples.copy() if "examples" in record else self.snapshot.examples
        seconds["aggregate"] = self._lap()

        elapsed = self._clock - self._zero
        record |= describe_cost(elapsed, seconds, traffic)
        evaluate = number % self._course.evaluate_every == 0 or self._course.is_over(number, elapsed)
        if evaluate and self._course.evaluate_on_clients:
            self._evaluate_on_clients(record, arrays)
        for extra in self._extras:
            extra(record)
        self.snapshot = Snapshot(state, examples, self._roster.connected.copy(), elapsed)
        self._recorder.submit(record, self.snapshot, evaluate=evaluate)
        self._lap()

    def _exchange(self, number: int, orders: list[Message]) -> list[Message]:
        """An order whose reply the schedule would lose is not worth sending."""
        kept, lost = [], []
        for client, order in zip(self._strategy.asked, orders, strict=True):
            if self._roster.schedule.loses(number, self._roster.ids[client]):
                flower_internals.set_id(order, message_id := f"lost-{client}")
                lost.append(failed(message_id, order.metadata.dst_node_id, Code.LOST, "its reply was lost"))
            else:
                kept.append(order)
        return lost + self._grid.gather(kept, self._course.deadline, self._strategy.algorithm.per_round)

    def _evaluate_on_clients(self, record: Record, arrays: ArrayRecord) -> None:
        orders = self._strategy.configure_evaluate(record["round"], arrays, ConfigRecord(), self._grid)
        figures = self._strategy.client_figures(self._grid.gather(orders, self._course.deadline))
        if figures:
            record["metrics"] = weighted_means(figures, self._roster.target)
            worst = sorted(figures, key=lambda client: -figures[client].get("loss", float("inf")))
            record["worst"] = {self._roster.ids[client]: figures[client] for client in worst[:WORST_CLIENTS]}
        record["seconds"]["evaluate"] = round(self._lap(), 6)

    def _lap(self) -> float:
        began, self._clock = self._clock, time.monotonic()
        return self._clock - began
