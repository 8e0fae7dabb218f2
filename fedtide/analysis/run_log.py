"""Totals and learning curves, from one pass over a run's ledger."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from fedtide.analysis.site_results import SiteResults
from fedtide.analysis.stored_run import StoredRun
from fedtide.analysis.updates import ClientUpdates
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.ledger.roster_history import Interval
from fedtide_strategies.periods.history import cycle_of
from fedtide_strategies.round import Floats, Mask


class RunLog:
    def __init__(self, run: StoredRun) -> None:
        self.run, self.sites = run, SiteResults(run)
        self.rounds = self.asked = self.steps = self.bytes = 0
        self.elapsed = 0.0
        self.updated_rounds = self.last_update = 0
        """How many rounds counted any update, and the last that did."""
        self.idle_by_design = 0
        """The rounds in which clients were online, but privacy's limits let none be asked."""
        self.missed: Counter[str] = Counter()
        """The number of requests that gave no counted update, by reason."""
        self.last_miss: dict[str, tuple[int, str]] = {}
        """For each client that has had one, the round and the reason of the latest."""
        self.windows = self.last_window_end = 0
        """How many windows have closed since the warm-up, and the round in which the last one closed."""
        self.probabilities: str | None = None
        """Where the inclusion probabilities last came from, for a strategy that uses them."""
        self.probes: list[Mapping[str, Any]] = []
        self.worst: Mapping[str, Mapping[str, float]] = {}
        """When clients evaluate, the latest metrics of those with the highest loss."""
        self._stale = array("d")
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self._examples, self._first_examples = np.zeros((2, len(run.ids)), np.int64)
        self.recounts: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By round and client, each count of examples that replaced an earlier one."""
        self.updates = ClientUpdates(run, self._examples)
        with run.ledger.blamed():
            self.cycle = cycle_of(self._read())

    def intervals(self) -> Iterator[Interval]:
        """A client's first count of examples also applies to the rounds before the server learnt it."""
        return self.run.roster.intervals(
            self._first_examples, self.recounts, self.run.method.get("attackers", 0)
        )

    def mean_target(self, first_round: int = 1) -> Floats:
        """Each client's target weight p, averaged over the rounds."""
        total, last = np.zeros(len(self.run.ids)), max(self.rounds, first_round)
        ends = [*(own.first for own in self.intervals()), last + 1]
        for own, end in zip(self.intervals(), ends[1:], strict=True):
            total += max(0, end - max(own.first, first_round)) / (last + 1 - first_round) * own.target
        return total

    @property
    def finished(self) -> bool:
        experiment = self.run.experiment
        over = self.rounds >= (experiment.rounds or 1) or self.elapsed >= (experiment.time_limit or np.inf)
        return over or self.run.verdict is not None

    @property
    def declared_cycle(self) -> int | None:
        declared = self.run.experiment.availability
        groups = (declared.groups or 1) if declared.kind == "cycle" else 1
        return groups * declared.rounds_online if groups > 1 and type(declared.rounds_online) is int else None

    @property
    def curves(self) -> dict[str, Floats]:
        """For each metric and `train_loss`, rows of round, all local steps so far, time and value."""
        return {name: np.frombuffer(points).reshape(-1, 4) for name, points in self._points.items()}

    @property
    def metrics(self) -> dict[str, float]:
        """The latest evaluation."""
        return {name: points[-1] for name, points in self._points.items() if name != "train_loss"}

    @property
    def late_metrics(self) -> dict[str, float]:
        """Means over the last tenth of the rounds, because under a cycle one round is not representative."""
        curves, first = {name: self.curves[name] for name in self.metrics}, self.late_from
        late = {name: points[points[:, 0] >= first, 3] for name, points in curves.items()}
        return {name: fmean(values) for name, values in late.items() if len(values)}

    @property
    def scores(self) -> dict[str, float]:
        """What runs are compared by: the late metrics, the best evaluation, and the sites' results."""
        best = self.run.metadata.get("best") or {}
        peak = {} if best.get("value") is None else {f"best_{best['metric']}": best["value"]}
        return self.late_metrics | peak | self.sites.scores

    @property
    def is_examinable(self) -> bool:
        """Whether it has finished a round, or was meant to have none and has ended."""
        return bool(self.rounds or (self.finished and not self.run.experiment.rounds))

    @property
    def best(self) -> dict[str, Any] | None:
        """The `metric`, `round`, `value` and `metrics` of best.safetensors, if the run ended with one."""
        best = self.run.metadata.get("best")
        return best if best and best.get("value") is not None and self.run.keeps_best else None

    def stale(self, first: float, last: float = np.inf) -> dict[str, float] | None:
        """The largest `share` of absent clients in these rounds' evaluations, and their oldest round."""
        rows = np.frombuffer(self._stale).reshape(-1, 3)
        rows = rows[(first <= rows[:, 0]) & (rows[:, 0] <= last)]
        return {"share": float(rows[:, 1].max()), "since": int(rows[:, 2].min())} if len(rows) else None

    @property
    def late_from(self) -> int:
        """The first round of the last tenth, up to the latest evaluation."""
        return int(0.9 * max((self._points[name][-4] for name in self.metrics), default=0)) + 1

    @property
    def has_unrecorded_steps(self) -> bool:
        """Whether unequal steps went into rounds that a release up to 0.2.0 wrote."""
        return self._has_uneven_epochs and self.updates.influence_from != 1

    @property
    def has_hidden_steps(self) -> bool:
        """Whether [privacy] keeps steps from the server that nothing has evened out."""
        run = self.run
        if "privacy.unit" in run.settings:
            return self._has_uneven_epochs and "counts" not in run.settings.get("privacy.disclose", ())
        unseen = not ("stand_ins" in run.method or self.updates.misplaced_within_sums)
        return self._has_uneven_epochs and run.secure_aggregation and unseen

    @property
    def _has_uneven_epochs(self) -> bool:
        """Whether local.epochs may take more steps at some clients than at others."""
        local, counts = self.run.experiment.local, self._examples[self._examples > 0]
        if not local.epochs or local.batch_size == "full" or len(self.run.ids) == 1:
            return False
        return len(np.unique(-(-counts // local.batch_size))) != 1

    @property
    def seconds(self) -> dict[str, float]:
        """The time of each phase. Evaluation counts only as far as it held up the rounds."""
        seconds = {phase: spent for phase, spent in self._seconds.items() if phase != "evaluate"}
        # Late updates travel and train during several rounds, and beside other requests.
        trips = {phase: seconds[phase] for phase in ("download", "train", "upload") if seconds.get(phase)}
        if self.updates.has_late_updates and trips:
            share = max(0.0, 1 - max(0.0, sum(seconds.values()) - self.elapsed) / sum(trips.values()))
            seconds |= {phase: share * spent for phase, spent in trips.items()}
        rest = max(0.0, self.elapsed - sum(seconds.values()))
        seconds["evaluate"] = min(rest, self._seconds.get("evaluate", 0.0))
        # Between its phases, a private run waits until each round's checkpoint is on disk.
        saving = self.run.is_private and not self.run.simulated_clock
        return seconds | {"other": 0.0} | {"save" if saving else "other": rest - seconds["evaluate"]}

    def _read(self) -> Iterator[Mask]:
        """Add each round to the totals, and yield who was online in it."""
        online, position = np.zeros(len(self.run.ids), bool), self.run.roster.position.__getitem__
        for record in self.run.ledger.records():
            self._add(record)
            for ids, is_online in (record.online, True), (record.offline, False):
                if ids:
                    online[np.fromiter(map(position, ids), np.intp)] = is_online
            yield online.copy()

    def _add(self, record: RoundRecord) -> None:
        self.rounds, self.elapsed = record.round, float(record.time)
        self.asked += len(record.asked)
        if record.weights:
            self.updated_rounds, self.last_update = self.updated_rounds + 1, self.rounds
        elif record.epsilon is not None and record.reachable and not record.asked:
            self.idle_by_design += 1
        self.steps += record.steps * len(record.asked)
        self.bytes += sum(record.bytes.values())
        for phase, spent in record.seconds.items():
            self._seconds[phase] += spent
        for id, reason in record.missed.items():
            self.missed[reason] += 1
            self.last_miss[id] = self.rounds, reason
        if record.train_loss is not None:
            self._points["train_loss"].extend((self.rounds, self.steps, self.elapsed, record.train_loss))
        for name, value in (record.metrics or {}).items():
            self._points[name].extend((self.rounds, self.steps, self.elapsed, value))
        if record.stale is not None:
            self._stale.extend((self.rounds, record.stale["share"], record.stale["since"]))
        for id, count in (record.examples or {}).items():
            client = self.run.roster.position[id]
            if not self._first_examples[client]:
                self._first_examples[client] = count
            elif count != self._examples[client]:
                self.recounts[self.rounds][client] = count
            self._examples[client] = count
        self.updates.add(record)
        self.worst = record.worst or self.worst
        if record.window is not None and self.rounds > self.run.experiment.warmup.rounds:
            self.windows, self.last_window_end = self.windows + 1, self.rounds
        if record.probe is not None:
            self.probes.append(record.probe)
        self.probabilities = record.probabilities or self.probabilities
