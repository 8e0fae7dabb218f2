"""Watches the sums and means inside a loss or a metric, so that batches can be pooled exactly.

A mean over labels or class weights is not a mean over examples: each batch has its own denominator.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtide_client.training.watching import Watcher

_SUMS = {torch.sum, Tensor.sum, torch.nansum, Tensor.nansum, torch.count_nonzero, Tensor.count_nonzero}
_MEANS = {torch.mean, Tensor.mean}
_DIVISIONS = {torch.div, Tensor.div, Tensor.div_, torch.true_divide, Tensor.__truediv__}
_BY_CLASS = {F.cross_entropy, F.nll_loss}
_BY_ELEMENT = {
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div, F.soft_margin_loss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.gaussian_nll_loss, F.poisson_nll_loss),
}


class ScalarReduction(NamedTuple):
    """A reduction to one number."""

    value: Tensor
    denominator: float | None
    """What a mean divided by. None for a sum."""


class Reductions(Watcher):
    """Records each reduction to one number, or replaces their results in turn with `substitutes`."""

    def __init__(self, substitutes: Iterable[float] | None = None) -> None:
        super().__init__()
        self.terms: list[ScalarReduction] = []
        self.divided_by_zero = False
        """Whether a count of labels, as opposed to anything that the model computed, was 0."""
        self._substitutes = None if substitutes is None else iter(substitutes)

    def denominator_of(self, result: Any) -> float | None:
        """If `result` is itself a mean, what that divided by."""
        return next((term.denominator for term in self.terms if term.value is result), None)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if type(result) is not Tensor or not args:
            return result
        if func in _DIVISIONS and len(args) == 2 and not getattr(args[1], "requires_grad", False):
            self.divided_by_zero |= not torch.as_tensor(args[1]).any()
        if result.ndim or not (func in _SUMS or func in _MEANS or func in _BY_CLASS or func in _BY_ELEMENT):
            return result
        if self._substitutes is not None:
            return result.new_tensor(next(self._substitutes))
        self.terms.append(ScalarReduction(result, _denominator(func, args, kwargs)))
        return result


def _denominator(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    reduction = kwargs.get("reduction", "mean")
    if function in _SUMS or reduction == "sum":
        return None
    if reduction == "batchmean":
        return len(args[0])
    if function not in _BY_CLASS:
        return float(args[0].numel())
    scores, labels = args[:2]
    if labels.is_floating_point():
        return float(scores.numel() // scores.shape[min(1, scores.ndim - 1)])
    labels, weight = labels[labels != kwargs.get("ignore_index", -100)], kwargs.get("weight")
    return float(labels.numel() if weight is None else weight[labels.long()].sum(dtype=torch.float32))
