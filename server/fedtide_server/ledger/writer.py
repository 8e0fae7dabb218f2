"""Evaluates, writes the ledger and checkpoints, in round order and on a thread beside the rounds."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from fedtide_proto.model_layout import Layout, ModelState
from fedtide_server.best import Best, Sites
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.storage.file_names import AVERAGED, BEST, CONFIRMED_BEST, MODEL, attributes_of
from fedtide_server.storage.run_directory import Checkpoint, RunDirectory, Snapshot
from fedtide_strategies.state import State

log = logging.getLogger("fedtide")

Observer = Callable[[RoundRecord], object]

CHECKPOINT_SECONDS = 5.0
CHECKPOINT_SHARE = 1 / 40
"""Checkpoints are spaced so that they take at most this share of the time."""
TEST_DATA = Sites()
_SNAPSHOTS_HELD = 2


@dataclass(frozen=True)
class WriterConfig:
    """What is kept of a run, and how."""

    layout: Layout
    frozen: Mapping[str, Tensor] | str
    """The frozen tensors, or their digest if the model files should hold only that."""
    evaluate: Callable[[ModelState], Mapping[str, float]] | None
    checkpoint_every: int | None
    background: bool
    keep_best: bool = False
    stop_after: int | None = None
    best: Best | None = None
    """The best evaluation so far, if the run looks for one."""


class Writer:
    is_final = False
    """Whether a round can never be computed again once it is stored."""

    def __init__(
        self,
        directory: RunDirectory,
        config: WriterConfig,
        divergence: DivergenceCheck,
        observers: Sequence[Observer],
        on_failure: Callable[[BaseException], None],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self.metrics = checkpoint.metrics if checkpoint else {}
        """The latest evaluation."""
        self.unwritten = checkpoint.unwritten if checkpoint else None
        self.best = config.best
        self._divergence = divergence
        self._unsaved: dict[str, ModelState | str] = {}
        """For each file of a best model, the model or the file to copy.

        They are written in order with the next checkpoint, so that they always agree with it.
        """
        self._directory = directory
        self._config = config
        self._observers = observers
        self._on_failure = on_failure
        self._failure: BaseException | None = None
        self._thread = ThreadPoolExecutor(1, "fedtide-writer") if config.background else None
        self._jobs_with_snapshots: deque[Future[None]] = deque()
        self._next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS

    @property
    def stopped_improving(self) -> bool:
        limit = self._config.stop_after
        return bool(self.best and limit and self.best.evaluations_since >= limit)

    def submit(
        self, record: RoundRecord, snapshot: Snapshot, *, evaluate: bool, sites: Sites | None = TEST_DATA
    ) -> None:
        """`sites` are those behind the metric that decides the best model."""
        every = self._config.checkpoint_every
        save = record.round % every == 0 if every else time.monotonic() >= self._next_checkpoint
        save |= evaluate and self.is_final  # A resume does not go back to this round.
        if save:
            self._next_checkpoint = math.inf
        to_evaluate, to_save = snapshot if evaluate else None, snapshot if save else None
        if self._thread is None:
            self._record(record, to_evaluate, to_save, sites)
            return
        job = self._thread.submit(self._record_in_background, record, to_evaluate, to_save, sites)
        if evaluate or save:
            # Rounds may run ahead, but not so far that waiting models fill the memory.
            self._jobs_with_snapshots.append(job)
            if len(self._jobs_with_snapshots) > _SNAPSHOTS_HELD:
                self._jobs_with_snapshots.popleft().result()

    def begin(self, snapshot: Snapshot, *, evaluate: bool) -> None:
        """Write the line of the snapshot's round, if the last process ended before it could."""
        if self.unwritten:
            self.submit(RoundRecord(**self.unwritten), snapshot, evaluate=evaluate)

    def store(self, record: RoundRecord, snapshot: Snapshot, epsilon: float) -> Snapshot:
        """Take a round's training before any job sends its model out. The sites have spent `epsilon`."""
        return snapshot

    def drain(self) -> None:
        """Finish every submitted round, and raise whatever went wrong with one."""
        if self._thread:
            self._thread.shutdown()
        if self._failure:
            raise self._failure

    def finish(self, snapshot: Snapshot) -> None:
        self.drain()
        self.save(snapshot)

    def save_now(self, snapshot: Snapshot) -> None:
        """Save the last round that was submitted, in a run that goes on."""
        if self._thread:
            self._thread.submit(lambda: None).result()
        if not self._failure:
            self.save(snapshot)
            log.info("Saved a checkpoint after round %d, and going on.", snapshot.state.round)

    def save(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        if snapshot.state.round:
            self.save_model(MODEL, snapshot.state.model)
            self.save_model(AVERAGED, snapshot.state.average)
        for name, model in self._unsaved.items():
            if isinstance(model, str):
                self._directory.copy_model(model, name)
            else:
                self.save_model(name, model)
        self._unsaved = {}
        self._save_checkpoint(snapshot)
        cost = time.monotonic() - began
        self._next_checkpoint = began + max(CHECKPOINT_SECONDS, cost / CHECKPOINT_SHARE)

    def save_model(self, name: str, model: ModelState) -> None:
        layout, frozen = self._config.layout, self._config.frozen
        if attributes := layout.attributes(model):
            described = {str(spec): value for spec, value in attributes.items()}
            self._directory.save_model(attributes_of(name), described)
        if isinstance(frozen, str):
            trained = Layout(tuple(spec for spec in layout.specs if spec.role != "frozen"))
            self._directory.save_model(name, trained.unpack(model, {}), {"frozen": frozen})
        else:
            self._directory.save_model(name, layout.unpack(model, frozen))

    def _save_checkpoint(self, snapshot: Snapshot, unwritten: dict[str, Any] | None = None) -> None:
        layout, best = self._config.layout.describe(), asdict(self.best) if self.best else {}
        self._directory.save_checkpoint(snapshot, layout, self.metrics, best, unwritten)

    def _record_in_background(
        self, record: RoundRecord, to_evaluate: Snapshot | None, to_save: Snapshot | None, sites: Sites | None
    ) -> None:
        # After a failure the ledger must not go on, or it would have a hole.
        if self._failure is None:
            try:
                self._record(record, to_evaluate, to_save, sites)
            except Exception as error:
                self._failure = error
                self._on_failure(error)

    def _record(
        self, record: RoundRecord, to_evaluate: Snapshot | None, to_save: Snapshot | None, sites: Sites | None
    ) -> None:
        if to_evaluate and (evaluate := self._config.evaluate):
            began = time.monotonic()
            state, dtype = to_evaluate.state, self._config.layout.dtype
            last, averaged = evaluate(state.model.to(dtype)), evaluate(state.average.to(dtype))
            self._divergence.check_test_loss(record.round, last["loss"])
            metrics = {**last, **{f"averaged_{name}": value for name, value in averaged.items()}}
            record.metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
            record.seconds["evaluate"] = round(time.monotonic() - began, 6)
        self.metrics = record.metrics or self.metrics
        if self.best and to_evaluate and record.metrics:
            self._note_best(self.best, record.metrics, to_evaluate.state, sites)
        self._directory.append(record.line())
        for observer in self._observers:
            observer(record)
        if to_save:
            self.save(to_save)

    def _note_best(
        self, before: Best, metrics: Mapping[str, float], state: State, sites: Sites | None
    ) -> None:
        # A client that has not evaluated yet may be the only one at which the metric has a value.
        if not before.round and math.isclose(metrics.get("coverage", 1), 1):
            before.check(metrics)
        self.best = best = before.after(state.round, metrics, sites)
        if not self._config.keep_best or best.round == before.round:
            return
        if best.confirmed and not before.confirmed:
            self._copy(BEST, CONFIRMED_BEST)
        if best.round == state.round:
            model = state.average if best.metric.startswith("averaged_") else state.model
            self._unsaved[BEST] = model.to(self._config.layout.dtype)
        else:
            self._copy(CONFIRMED_BEST, BEST)

    def _copy(self, source: str, name: str) -> None:
        model = self._unsaved.get(source, source)
        self._unsaved.pop(name, None)
        if not (isinstance(model, str) and model == name):  # Otherwise the file already holds it.
            self._unsaved[name] = model
