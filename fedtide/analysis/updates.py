"""What a ledger says about each client's updates: their norms, losses and delays, and which stand out."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fedtide.analysis.stored_run import StoredRun
from fedtide_strategies.round import Floats, Indices

OUTLIER_RATIO = 10.0
"""The default ratio of screening."""
_BATCH = 20_000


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
        self._count, self._sum = np.zeros((2, len(position)))
        self._first, self._latest, self._largest = np.full((3, len(position)), np.nan)

    def add(self, by_id: Mapping[str, float]) -> None:
        self._clients.extend(map(self._position.__getitem__, by_id))
        self._values.extend(map(float, by_id.values()))
        if len(self._values) > _BATCH:
            self._summarise()

    def summary(self) -> dict[str, Floats]:
        self._summarise()
        mean = self._sum / np.where(self._count > 0, self._count, np.nan)
        columns = self._count, mean, self._first, self._latest, self._largest
        return dict(zip(("count", "mean", "first", "latest", "largest"), columns, strict=True))

    def _summarise(self) -> None:
        clients, values = np.array(self._clients, np.intp), np.array(self._values).clip(-1e200, 1e200)
        self._clients, self._values = [], []
        seen, first = np.unique(clients, return_index=True)
        self._first[seen] = np.where(self._count[seen] > 0, self._first[seen], values[first])
        self._latest[seen] = values[::-1][np.unique(clients[::-1], return_index=True)[1]]
        np.add.at(self._count, clients, 1)
        np.add.at(self._sum, clients, values)
        np.fmax.at(self._largest, clients, values)


class ClientUpdates:
    def __init__(self, run: StoredRun, examples: Indices) -> None:
        """`examples` are each client's count, which the caller keeps up to date."""
        self.norms, self.losses, self.delays = (ClientValues(run.roster.position) for _ in range(3))
        self.outliers: dict[str, Outlier] = {}
        self.set_aside: list[str] = []
        """The clients that are set aside after the last round."""
        self.first_set_aside: dict[str, int] = {}
        self.has_norms = self.has_late_updates = False
        screen = run.experiment.strategy.screen
        self._ratio = OUTLIER_RATIO if screen is None or isinstance(screen, bool) else screen
        self._examples = examples if run.experiment.local.epochs else None
        self._position = run.roster.position
        self._usual = self._usual_per_work = 0.0
        """The largest norm that was no outlier: as it is, and divided by the step size and local work."""

    def add(self, record: Mapping[str, Any]) -> None:
        if norms := record.get("norms"):
            self.has_norms = True
            self.norms.add(norms)
            self._find_outliers(record, norms)
        if losses := record.get("losses"):
            self.losses.add(losses)
        if delays := record.get("staleness"):
            self.has_late_updates = True
            self.delays.add(delays)
        self.set_aside = record.get("set_aside", [])
        for id in self.set_aside:
            self.first_set_aside.setdefault(id, record["round"])

    def outliers_in_hindsight(self, model_learnt: bool) -> dict[str, Outlier]:
        """The outliers, except harmless ones whose size other clients' updates reached later."""
        return {
            id: found
            for id, found in self.outliers.items()
            if not (model_learnt and found.alone and found.norm <= self._ratio * self._usual)
        }

    def _find_outliers(self, record: Mapping[str, Any], norms: Mapping[str, float]) -> None:
        """Check the updates from the smallest up, as screening does. Each normal one raises the bound."""
        lr, examples = record.get("lr") or 1.0, self._examples
        if examples is None and max(norms.values()) <= min(self._usual, self._usual_per_work * lr):
            return
        # Under local.epochs a client with more examples takes more steps.
        work = repeat(1) if examples is None else (max(examples[self._position[id]], 1) for id in norms)
        sizes = sorted((norms[id], norms[id] / (lr * own), id) for id, own in zip(norms, work, strict=False))
        sizes = [size for size in sizes if size[0] > 0 and size[2] in record["weights"]]
        for place, (norm, per_work, id) in enumerate(sizes):
            # The lower half of a round is normal. A lone update is compared with earlier ones, unless an
            # outlier has spoilt the model, after which everybody's updates may be large.
            judged = place > (len(sizes) - 1) // 2 or (len(sizes) == 1 and not self.outliers)
            ratio = min(norm / self._usual, per_work / self._usual_per_work) if self._usual_per_work else 0.0
            if judged and ratio > self._ratio:
                found = Outlier(record["round"], float(min(ratio, 1e300)), len(sizes) == 1, norm)
                self.outliers.setdefault(id, found)
            elif id not in self.outliers:
                self._usual = max(self._usual, norm)
                self._usual_per_work = max(self._usual_per_work, per_work)
