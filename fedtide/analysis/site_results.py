"""How each site did with the model that it was given, and against training alone."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any

from fedtide.analysis.formatting import by_reason, format_metric, format_metrics
from fedtide.analysis.stored_run import StoredRun
from fedtide_proto.errors import listing
from fedtide_server.storage.file_names import DELIVERY, SITES

PREFIXES = {"delivered": "", "shared": "shared_", "tuned": "tuned_", "alone": "alone_"}
GIVEN = {"shared": "the shared model", "tuned": "a fine-tuned copy", "alone": "a model trained there alone"}
HEADLINE = ("loss", "accuracy", "auc", "mae")
MOST_NAMED = 100
FAR_BEHIND = 0.25
"""A site loses much if its gain is below minus this share, both of its loss alone and of the mean one."""


class SiteResults:
    """Empty unless the run has ended, and its clients have held-out data and may report on it."""

    def __init__(self, run: StoredRun) -> None:
        self.overall: dict[str, Any] = run.read(DELIVERY, dict[str, Any]) or {}
        self.by_id: dict[str, dict[str, Any]] = run.read(SITES, dict[str, dict[str, Any]]) or {}
        self.scored = {id: own for id, own in self.by_id.items() if "loss" in own}
        self.pooled: dict[str, Any] = self.overall.get("pooled") or {}
        self.metrics = list(dict.fromkeys(name for own in self.scored.values() for name in _metrics(own)))
        if all(own.get("site_auc") == own.get("auc") for own in self.scored.values()):  # A table has both.
            self.metrics = [name for name in self.metrics if name != "site_auc"]

    def means(self, model: str = "delivered") -> dict[str, float]:
        """Over the sites, each of which counts equally."""
        keys = {name: PREFIXES[model] + name for name in self.metrics}
        values = {
            name: [own[key] for own in self.scored.values() if key in own] for name, key in keys.items()
        }
        return {name: fmean(own) for name, own in values.items() if own}

    @property
    def scores(self) -> dict[str, float]:
        """As the columns of a comparison."""
        means = {f"{model}_{name}": own for model in PREFIXES for name, own in self.means(model).items()}
        return means | {f"pooled_{name}": self.pooled[name] for name in _metrics(self.pooled)}

    def outcomes(self, model: str = "delivered") -> dict[str, str]:
        """Against training alone: better or worse beyond the interval, the same model, or unclear."""
        key, outcomes = PREFIXES[model] + "gain", {}
        for id, own in self.scored.items():
            if key in own:
                low, high = own.get("intervals", {}).get(key, (-1, 1))
                same = model == "delivered" and own.get("model") == "alone"
                outcomes[id] = "same" if same else "worse" if high < 0 else "better" if low > 0 else "unclear"
        return outcomes

    def harmed(self, model: str = "delivered") -> list[str]:
        return [id for id, outcome in self.outcomes(model).items() if outcome == "worse"]

    def behind(self, *, far: bool) -> list[str]:
        """The sites at which training alone did better, but within the interval."""
        mean = abs(self.means("alone").get("loss", 0))
        unclear = {id: self.scored[id] for id, outcome in self.outcomes().items() if outcome == "unclear"}
        limits = {id: FAR_BEHIND * max(abs(own["alone_loss"]), mean) for id, own in unclear.items()}
        return [id for id, own in unclear.items() if own["gain"] < 0 and (-own["gain"] > limits[id]) == far]

    def against_alone(self, ids: list[str], model: str = "delivered") -> str:
        """The clients, each with both losses."""
        key, texts = PREFIXES[model] + "loss", []
        for id in ids:
            own, alone = (format_metric("loss", self.scored[id][name]) for name in (key, "alone_loss"))
            texts.append(f"{id} (loss {own} against {alone})")
        return f"client {listing(texts, MOST_NAMED)}"

    def lines(self) -> list[str]:
        lines = [*self._scores(), *self._comparison()]
        if missing := {id: own["missing"] for id, own in self.by_id.items() if "missing" in own}:
            lines.append(f"There are no results for {by_reason(missing)}.")
        if not self.by_id and self.overall.get("scores") and (given := self.overall.get("delivered")):
            lines.append(f"A model went to {_sites(len(given))}. Each one's results stay in its own folder.")
        return lines

    def _scores(self) -> Iterator[str]:
        pooled = {name: self.pooled[name] for name in _metrics(self.pooled)}
        if given := Counter(own.get("model", "shared") for own in self.scored.values()):
            parts = [f"{text} at {_sites(given[model])}" for model, text in GIVEN.items() if given[model]]
            if self.overall.get("round") == 0:
                yield f"The model of start_from was evaluated at {_sites(len(self.scored))}."
            else:
                yield f"The delivered model is {' and '.join(parts).replace(' and ', ', ', len(parts) - 2)}."
            names = [name for name in self.metrics if name in HEADLINE or name not in pooled]
            yield f"The mean over the sites, on their held-out data: {self._describe('delivered', names)}."
        if pooled:
            yield f"Over all sites' held-out examples together: {format_metrics(pooled)}."
        if "sensitivity" in (*self.metrics, *pooled) and "threshold" in self.overall:
            yield f"A score counts as positive from {self.overall['threshold']:g} (evaluation.threshold)."

    def _comparison(self) -> Iterator[str]:
        for model, opening in ("shared", "The shared model at every site"), ("alone", "Each site by itself"):
            if self.means(model) not in ({}, self.means()):
                yield f"{opening} would have {self._describe(model, HEADLINE)}."
        if any("gain" in own.get("intervals", ()) for own in self.scored.values()):
            counts = Counter(self.outcomes().values())
            better, worse = _sites(counts["better"]), _sites(counts["worse"])
            yield f"Beyond chance, what is delivered beats training alone at {better}, and loses at {worse}."
        if behind := self.behind(far=False):
            yield f"Training alone did a little better, perhaps by chance, at {self.against_alone(behind)}."

    def _describe(self, model: str, names: Collection[str]) -> str:
        """A site with few examples of a class lacks some metrics, so those say how many sites they cover."""
        parts = []
        for name, mean in self.means(model).items():
            count = sum(PREFIXES[model] + name in own for own in self.scored.values())
            fewer = f" ({_sites(count)})" if count < len(self.scored) else ""
            parts += [f"{name} {format_metric(name, mean)}{fewer}"] * (name in names)
        return ", ".join(parts)


def _metrics(own: Mapping[str, Any]) -> list[str]:
    """The names of the delivered model's metrics."""
    others = tuple(filter(None, PREFIXES.values()))
    numbers = (name for name, value in own.items() if isinstance(value, int | float))
    return [name for name in numbers if name not in ("examples", "gain") and not name.startswith(others)]


def _sites(count: int) -> str:
    return f"{count:,} site{'s' * (count > 1)}" if count else "no site"
