"""Each client's updates in a ledger: their norms, losses, steps and delays, and which stand out."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedtide.analysis.stored_run import StoredRun
from fedtide_server.ledger.record import RoundRecord
from fedtide_strategies.round import Floats, Indices

OUTLIER_RATIO = 10.0
"""The default ratio of screening."""
_BATCH = 20_000
_SUMMARIES = "mean", "first", "latest", "largest"


class Outlier(NamedTuple):
    """A client's first update that was far larger than the others', and yet was counted."""

    round: int
    ratio: float
    alone: bool
    """Whether it was its round's only update, so that it could be compared only with earlier ones."""
    norm: float


class ClientValues:
    """One number of each update, summarised for each client. A client that has none gets NaN."""

    def __init__(self, position: Mapping[str, int]) -> None:
        self._position = position
        self._clients: list[int] = []
        self._values: list[float] = []
        # Zeros take no memory until they are written to.
        self._count, self._sum, self._first, self._latest, self._largest = np.zeros((5, len(position)))

    def add(self, by_id: Mapping[str, float]) -> None:
        self._clients.extend(map(self._position.__getitem__, by_id))
        self._values.extend(map(float, by_id.values()))
        if len(self._values) > _BATCH:
            self._summarise()

    def summary(self) -> dict[str, Floats]:
        self._summarise()
        if not self._count.any():
            return {"count": self._count} | dict.fromkeys(
                _SUMMARIES, np.broadcast_to(np.nan, self._count.shape)
            )
        columns = self._sum / self._count.clip(1), self._first, self._latest, self._largest
        known = (np.where(self._count > 0, column, np.nan) for column in columns)
        return {"count": self._count} | dict(zip(_SUMMARIES, known, strict=True))

    def _summarise(self) -> None:
        clients, values = np.array(self._clients, np.intp), np.array(self._values).clip(-1e200, 1e200)
        self._clients, self._values = [], []
        seen, first = np.unique(clients, return_index=True)
        new = self._count[seen] == 0
        self._first[seen[new]] = self._largest[seen[new]] = values[first[new]]
        self._latest[seen] = values[::-1][np.unique(clients[::-1], return_index=True)[1]]
        np.add.at(self._count, clients, 1)
        np.add.at(self._sum, clients, values)
        np.fmax.at(self._largest, clients, values)


class ClientUpdates:
    def __init__(self, run: StoredRun, examples: Indices) -> None:
        """`examples` are each client's count, which the caller keeps up to date."""
        self.norms, self.losses, self.delays = (ClientValues(run.roster.position) for _ in range(3))
        self.steps = ClientValues(run.roster.position)
        """In the rounds in which they differed."""
        self.lowered = ClientValues(run.roster.position)
        """The share of its weight that the defence against attackers took, where it took any."""
        self.influence_from: int | None = None
        """The first round with `influence`. Releases up to 0.2.0 recorded none."""
        self._spread, self._sums = 0.0, 0
        self.outliers: dict[str, Outlier] = {}
        self.set_aside: list[str] = []
        """The clients that are set aside after the last round."""
        self.first_set_aside: dict[str, int] = {}
        self.has_norms = self.has_late_updates = False
        screen = run.experiment.strategy.screen
        self._ratio = OUTLIER_RATIO if screen is None or isinstance(screen, bool) else screen
        # DP-SGD bounds each site's pull, and what stands out is a small site's noise.
        self._seeks_outliers = run.settings.get("privacy.unit") != "example"
        self._screens = run.screens
        self._starts_trained = bool(run.experiment.start_from)
        self._examples = examples if run.experiment.local.epochs else None
        self._position = run.roster.position
        self._usual = self._usual_per_work = 0.0
        """The largest norm that was no outlier: as it is, and divided by the step size and local work."""

    def add(self, record: RoundRecord) -> None:
        if not self.influence_from and record.influence is not None:
            self.influence_from = record.round
            self._seeks_outliers &= not self._screens  # Such a release's screening judges in hindsight too.
        if record.client_steps:
            self.steps.add(record.client_steps)
        if record.lowered:
            self.lowered.add(record.lowered)
        if record.weights:
            self._spread, self._sums = self._spread + (record.steps_spread or 0.0), self._sums + 1
        if norms := record.norms:
            self.has_norms = True
            self.norms.add(norms)
            if self._seeks_outliers:
                self._find_outliers(record, norms)
        if losses := record.losses:
            self.losses.add(losses)
        if delays := record.staleness:
            self.has_late_updates = True
            self.delays.add(delays)
        self.set_aside = record.set_aside or []
        for id in self.set_aside:
            self.first_set_aside.setdefault(id, record.round)

    @property
    def mean_lowered(self) -> Floats:
        """Over the rounds that had an update."""
        lowered = self.lowered.summary()
        mean: Floats = np.nan_to_num(lowered["mean"]) * lowered["count"] / (self._sums or 1)
        return mean

    @property
    def misplaced_within_sums(self) -> float:
        """The most weight that unequal steps can have moved between the clients of a secure or noisy sum."""
        return min(1.0, self._spread / (self._sums or 1) / 2)

    def misplaced_by_steps(self, target: Floats) -> float:
        """The weight that is misplaced if each client weighs its target times its usual steps."""
        steps = self.steps.summary()["latest"]
        known = target * np.isfinite(steps)
        weights = known * np.nan_to_num(steps)
        moved = (weights * (known.sum() / weights.sum()) - known).clip(0).sum() if weights.any() else 0.0
        return max(float(moved), self.misplaced_within_sums)

    def outliers_in_hindsight(self, model_learnt: bool) -> dict[str, Outlier]:
        """The outliers, except harmless ones whose size other clients' updates reached later.

        At a model that is already trained, the first updates are mere noise, and no measure for a newcomer's.
        """
        return {
            id: found
            for id, found in self.outliers.items()
            if not (model_learnt and (found.alone or self._starts_trained))
            or found.norm > self._ratio * self._usual
        }

    def _find_outliers(self, record: RoundRecord, norms: Mapping[str, float]) -> None:
        """Check the updates from the smallest up, as screening does. Each normal one raises the bound."""
        lr, work = record.lr or 1.0, record.client_steps
        if work is None and self._examples is not None and record.influence is None:
            # Up to 0.2.0 the ledger had no steps, and under local.epochs they follow from the examples.
            work = {id: self._examples[self._position[id]] for id in norms}
        usual = lr * (record.steps or 1)
        if work is None and max(norms.values()) <= min(self._usual, self._usual_per_work * usual):
            return
        sizes = sorted(
            (norm, norm / (lr * max(work[id], 1) if work else usual), id) for id, norm in norms.items()
        )
        sizes = [size for size in sizes if size[0] > 0 and size[2] in record.weights]
        for place, (norm, per_work, id) in enumerate(sizes):
            # The lower half of a round is normal. A lone update is compared with earlier ones, unless an
            # outlier has spoilt the model, after which everybody's updates may be large.
            judged = place > (len(sizes) - 1) // 2 or (len(sizes) == 1 and not self.outliers)
            ratio = min(norm / self._usual, per_work / self._usual_per_work) if self._usual_per_work else 0.0
            if judged and ratio > self._ratio:
                found = Outlier(record.round, float(min(ratio, 1e300)), len(sizes) == 1, norm)
                self.outliers.setdefault(id, found)
            elif id not in self.outliers:
                self._usual = max(self._usual, norm)
                self._usual_per_work = max(self._usual_per_work, per_work)
