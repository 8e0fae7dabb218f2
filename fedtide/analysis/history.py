"""One reading of a ledger for all but the weights: curves, time, misses and the cycle."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fedtide.analysis.ledger import MISSHAPEN, Run
from fedtide_server.clients.target import target_weights
from fedtide_strategies.periods.history import cycle_of
from fedtide_strategies.round import Floats, Mask


class History:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.rounds = 0
        self.elapsed = 0.0
        self.asked = 0
        self.missed: Counter[str] = Counter()
        """How many orders went uncounted, by reason."""
        self.windows = self.last_window_end = 0
        """How many windows have closed since the warm-up, and when the last did."""
        self.basis: str | None = None
        """Where the inclusion probabilities last came from, for a strategy that uses them."""
        self.probes: list[Mapping[str, Any]] = []
        self._steps = 0
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._examples = np.zeros(len(run.ids), np.int64)
        self.cycle = cycle_of(self._read())

    @property
    def target(self) -> Floats:
        """p as the roster last had it. Earlier ones were guesses."""
        return target_weights(self.run.experiment.clients.target, self._examples)

    @property
    def finished(self) -> bool:
        experiment = self.run.experiment
        return self.rounds >= experiment.rounds or self.elapsed >= (experiment.time_limit or np.inf)

    @property
    def curves(self) -> dict[str, Floats]:
        """For each metric and `train_loss`, rows of round, all local steps so far, time and value."""
        return {name: np.frombuffer(points).reshape(-1, 4) for name, points in self._points.items()}

    @property
    def metrics(self) -> dict[str, float]:
        """The latest evaluation."""
        return {name: points[-1] for name, points in self._points.items() if name != "train_loss"}

    @property
    def seconds(self) -> dict[str, float]:
        """Where the time went. Evaluation counts only as far as it held up the rounds."""
        seconds = {phase: spent for phase, spent in self._seconds.items() if phase != "evaluate"}
        rest = max(0.0, self.elapsed - sum(seconds.values()))
        seconds["evaluate"] = min(rest, self._seconds.get("evaluate", 0.0))
        return seconds | {"other": rest - seconds["evaluate"]}

    def _read(self) -> Iterator[Mask]:
        """Who was online in each round, while everything else is noted on the way."""
        online, position = np.zeros(len(self.run.ids), bool), self.run.position.__getitem__
        for record in self.run.records():
            try:
                self._note(record)
                if record["online"] or record["offline"]:
                    online = online.copy()
                    online[np.fromiter(map(position, record["online"]), np.intp)] = True
                    online[np.fromiter(map(position, record["offline"]), np.intp)] = False
            except MISSHAPEN as error:
                raise self.run.damaged(record["round"], error) from None
            yield online

    def _note(self, record: Mapping[str, Any]) -> None:
        self.rounds, self.elapsed = record["round"], float(record["time"])
        self.asked += len(record["asked"])
        self._steps += record["steps"] * len(record["asked"])
        for phase, spent in record["seconds"].items():
            self._seconds[phase] += spent
        if record["missed"]:
            self.missed.update(record["missed"].values())
        if "train_loss" in record:
            self._points["train_loss"].extend((self.rounds, self._steps, self.elapsed, record["train_loss"]))
        for name, value in record.get("metrics", {}).items():
            self._points[name].extend((self.rounds, self._steps, self.elapsed, value))
        for id, count in record.get("examples", {}).items():
            self._examples[self.run.position[id]] = count
        if "window" in record and self.rounds > self.run.experiment.warmup.rounds:
            self.windows, self.last_window_end = self.windows + 1, self.rounds
        if "probe" in record:
            self.probes.append(record["probe"])
        self.basis = record.get("probabilities", self.basis)
