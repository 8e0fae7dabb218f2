"""How each site did with the model that it was given, and against training alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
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


class SiteResults:
    """Empty unless the run has ended, and its clients have held-out data and may report on it."""

    def __init__(self, run: StoredRun) -> None:
        self.overall: dict[str, Any] = run.read(DELIVERY, dict[str, Any]) or {}
        self.by_id: dict[str, dict[str, Any]] = run.read(SITES, dict[str, dict[str, Any]]) or {}
        self.scored = {id: own for id, own in self.by_id.items() if "loss" in own}
        self.pooled: dict[str, Any] = self.overall.get("pooled") or {}
        self.metrics = list(dict.fromkeys(name for own in self.scored.values() for name in _metrics(own)))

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
            lines.append(f"It went to {_sites(len(given))}. Each one's results stay in its own folder.")
        return lines

    def _scores(self) -> Iterator[str]:
        if given := Counter(own.get("model", "shared") for own in self.scored.values()):
            parts = [f"{text} at {_sites(given[model])}" for model, text in GIVEN.items() if given[model]]
            yield f"The delivered model is {' and '.join(parts).replace(' and ', ', ', len(parts) - 2)}."
            yield f"The mean over the sites, on their held-out data: {format_metrics(self.means())}."
        if pooled := {name: self.pooled[name] for name in _metrics(self.pooled)}:
            yield f"Over all sites' held-out examples together: {format_metrics(pooled)}."
        if "sensitivity" in (*self.metrics, *pooled) and "threshold" in self.overall:
            yield f"A score counts as positive from {self.overall['threshold']:g} (evaluation.threshold)."

    def _comparison(self) -> Iterator[str]:
        for model, opening in ("shared", "The shared model at every site"), ("alone", "Each site by itself"):
            if (means := self.means(model)) and means != self.means():
                brief = {name: own for name, own in means.items() if name in HEADLINE}
                yield f"{opening} would have {format_metrics(brief)}."
        if outcomes := self.outcomes():
            counts = Counter(outcomes.values())
            better, worse = _sites(counts["better"]), _sites(counts["worse"])
            if any("gain" in own.get("intervals", ()) for own in self.scored.values()):
                yield f"It is clearly better than training alone at {better}, and clearly worse at {worse}."
            unclear = [id for id, own in outcomes.items() if own == "unclear" and self.scored[id]["gain"] < 0]
            if unclear:
                yield f"It is worse, though perhaps by chance, at {self.against_alone(unclear)}."


def _metrics(own: Mapping[str, Any]) -> list[str]:
    """The names of the delivered model's metrics."""
    others = tuple(filter(None, PREFIXES.values()))
    numbers = (name for name, value in own.items() if isinstance(value, int | float))
    return [name for name in numbers if name not in ("examples", "gain") and not name.startswith(others)]


def _sites(count: int) -> str:
    return f"{count:,} site{'s' * (count > 1)}" if count else "no site"
