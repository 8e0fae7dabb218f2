"""Finds the metrics that need a class which a data set lacks.

Libraries give 0 for the recall or the AUC of a site with no positive, and that would drag the mean down.
A metric does not say what it needs, so it is tried on made-up rows, with and without the lacking classes.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtide_client.data.nested import map_tensors
from fedtide_client.errors import Attempt
from fedtide_client.model.arguments import scores
from fedtide_client.model.inspection.finding import Finding

Values = Mapping[str, float]
Metric = Callable[[Any, Any], Values]
"""Maps outputs and targets to its values by name."""

MOST_CLASSES = 1_000
"""The made-up rows grow with the square of the classes. More are the tokens of a language model."""
_COPIES = 4
"""Rows of each class, of which one is predicted wrongly."""
_LOGIT = 10.0
_TOLERANCE = 1e-3
"""For the small numbers that metrics add to their denominators."""


class Classes:
    """The classes among a set's targets. Give it each batch."""

    def __init__(self) -> None:
        self._present: Tensor | None = None
        """By class. If each output is a question of yes or no, by its answer and then by output."""
        self._is_classifier = self._probabilities = True

    def update(self, outputs: Any, targets: Any) -> None:
        given = scores(outputs)
        present = _present(given, targets) if self._is_classifier else None
        if present is None or (self._present is not None and present.shape != self._present.shape):
            self._is_classifier = False
            return
        self._present = present if self._present is None else self._present | present
        self._probabilities &= bool(((given >= 0) & (given <= 1)).all())
        # Only their form is kept.
        self._scores, self._targets = given[:0].clone(), targets[:0].clone()
        self._outputs = map_tensors(lambda t: self._scores if t is given else t.new_empty(0), outputs)

    @property
    def lacking(self) -> tuple[int, ...]:
        """The same for two sets that lack the same classes, and empty if none is lacking."""
        if not self._is_classifier or self._present is None or not self._present.any():
            return ()
        return tuple((~self._present).flatten().nonzero().flatten().tolist())

    @property
    def is_binary(self) -> bool:
        return self._present is not None and len(self._present) == 2

    def batch(
        self, *, every: bool, wrong: bool = False, tilt: bool = False, times: int = 1
    ) -> tuple[Any, Tensor]:
        """Confident predictions on rows of `every` class, or of the set's own. `tilt` doubles the first."""
        assert self._present is not None
        present = self._present | every
        if present.ndim == 1:
            kinds = F.one_hot(present.nonzero().flatten(), len(present))
        else:
            kinds = torch.stack([~present[0], present[1]]).long()
        truth = torch.cat([kinds] * _COPIES + [kinds[:1]] * _COPIES * tilt)
        predicted = truth.clone()
        if wrong:
            predicted[: len(kinds)] = 1 - kinds
        truth, predicted = truth.repeat(times, 1), predicted.repeat(times, 1)
        made = _shaped(predicted if self._probabilities else _LOGIT * (2 * predicted - 1), self._scores)
        targets = _shaped(truth.argmax(1, keepdim=True) if present.ndim == 1 else truth, self._targets)
        return map_tensors(lambda tensor: made if tensor is self._scores else tensor, self._outputs), targets


class ClassNeeds:
    """What one metric needs."""

    def __init__(self, name: str, metric: Metric) -> None:
        self._name, self._metric = name, metric
        self._ideal: Values | None = None
        self._rates: list[str] = []
        self._known: dict[tuple[int, ...], dict[str, bool]] = {(): {}}

    def unmet(self, classes: Classes) -> Finding[dict[str, bool]]:
        """For each of the metric's values, whether it needs a lacking class."""
        if (lacking := classes.lacking) not in self._known:
            if self._ideal is None:
                self._ideal = self._find_ideal(classes)
            own = self._try(*classes.batch(every=False)) if self._ideal else {}
            flawed = self._try(*classes.batch(every=False, wrong=True)) if self._rates else {}
            self._known[lacking] = {
                name: not math.isnan(ideal)
                and (not _same(own, name, ideal) or (name in self._rates and _same(flawed, name, 0)))
                for name, ideal in self._ideal.items()
            }
        if lacking and not self._ideal:
            return Finding(
                {},
                untried=f"Some data lacks a class, and the metric {self._name!r} rejects the made-up rows "
                "that show whether it needs that class. It is reported there as it is.",
            )
        return Finding(self._known[lacking])

    def _find_ideal(self, classes: Classes) -> Values:
        """The values for right predictions, or NaN for one that describes the rows, such as a prevalence."""
        ideal, tilted = (self._try(*classes.batch(every=True, tilt=tilt)) for tilt in (False, True))
        if classes.is_binary:
            # A rate of errors is 0 at its best too, so only wrong predictions show that it is 0/0.
            once, twice = (self._try(*classes.batch(every=True, wrong=True, times=n)) for n in (1, 2))
            self._rates = [
                name for name in once if _same(twice, name, once[name]) and not _same(once, name, 0)
            ]
        return {name: value if _same(tilted, name, value) else math.nan for name, value in ideal.items()}

    def _try(self, outputs: Any, targets: Tensor) -> Values:
        with warnings.catch_warnings(action="ignore"), Attempt(made_up_on=targets.device):
            return self._metric(outputs, targets)
        return {}


def _same(values: Values, name: str, expected: float) -> bool:
    return math.isclose(values.get(name, math.nan), expected, abs_tol=_TOLERANCE)


def _present(scores: Any, targets: Any) -> Tensor | None:
    """None unless these are a classifier's scores and labels."""
    if not (isinstance(scores, Tensor) and isinstance(targets, Tensor) and scores.ndim and targets.ndim):
        return None
    width = scores.shape[1] if scores.ndim > 1 else 1
    if width > MOST_CLASSES or not scores.numel():
        return None
    if width > 1 and not targets.is_floating_point() and targets.shape == (len(scores), *scores.shape[2:]):
        return torch.isin(torch.arange(width, device=targets.device), targets.long()).cpu()
    if targets.numel() != scores.numel() or not ((targets == 0) | (targets == 1)).all():
        return None
    flags = targets.reshape(len(scores), width, -1).bool()
    return torch.stack([(~flags).any(2).any(0), flags.any(2).any(0)]).cpu()


def _shaped(rows: Tensor, like: Tensor) -> Tensor:
    """A matrix in the form of a batch, in which an image has one pixel."""
    first = rows.shape if rows.shape[1] > 1 else rows.shape[:1]
    return rows.reshape(*first, *[1] * (like.ndim - len(first))).to(like)
