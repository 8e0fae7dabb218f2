"""Finds a classifier's accuracy from the scores and the labels that its loss sees."""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from fedtide_client.model.inspection.watchers import Watcher

_MULTICLASS = (F.cross_entropy, F.nll_loss)
_REGRESSION = (F.mse_loss, F.l1_loss, F.gaussian_nll_loss, F.poisson_nll_loss)
_THRESHOLDS: dict[Any, float] = {F.binary_cross_entropy_with_logits: 0.0, F.binary_cross_entropy: 0.5}


class Accuracy(Watcher):
    """Watches the loss of each batch, however that wraps or reshapes its call of a classification loss."""

    def __init__(self) -> None:
        super().__init__()
        self._correct = self._predictions = 0
        self._is_classifier, self._regression = True, False
        self._call: tuple[Any, Tensor, Tensor, int] | None = None

    @property
    def value(self) -> float | None:
        return self._correct / self._predictions if self._is_classifier and self._predictions else None

    def seen(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if self._call is None and (function in _MULTICLASS or function in _THRESHOLDS):
            self._call = function, args[0], args[1], kwargs.get("ignore_index", -100)
        self._regression |= function in _REGRESSION
        return result

    def end_batch(self, scores: Any, targets: Any, rows: int, loss: float) -> None:
        call, self._call = self._call, None
        correct = None
        if call:
            correct = _from_call(*call, rows)
        elif not self._regression:
            correct = _by_shape(scores, targets)
        if correct is not None:
            self._correct += int(correct.sum())
            self._predictions += correct.numel()
        elif loss and not math.isnan(loss):  # A loss may return at once for a batch with no label.
            self._is_classifier = False


def _from_call(function: Any, scores: Tensor, labels: Tensor, ignored: int, rows: int) -> Tensor | None:
    """Return whether each prediction is correct, or None if this is no classifier's loss."""
    if function in _THRESHOLDS:
        binary = labels.numel() <= rows and bool(((labels == 0) | (labels == 1)).all())
        return (scores > _THRESHOLDS[function]) == labels if binary else None
    classes = min(1, scores.ndim - 1)
    if labels.is_floating_point():
        labels = labels.argmax(classes)
    return (scores.argmax(classes) == labels)[labels != ignored]


def _by_shape(scores: Any, targets: Any) -> Tensor | None:
    """The same for a loss written by hand, in which -100 marks an ignored label as it does in torch."""
    if not isinstance(scores, Tensor) or not isinstance(targets, Tensor) or targets.is_floating_point():
        return None
    if scores.ndim != 2 or scores.shape[1] < 2 or targets.shape != scores.shape[:1]:
        return None
    labelled = targets != -100
    valid = ((targets >= 0) & (targets < scores.shape[1]))[labelled].all()
    return (scores.argmax(1) == targets)[labelled] if valid else None
