"""Watches the torch calls that a model, a loss or a metric makes."""

import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_SUMS = {torch.sum, Tensor.sum, torch.nansum, Tensor.nansum, torch.count_nonzero, Tensor.count_nonzero}
_DIVISIONS = {torch.div, Tensor.div, Tensor.div_, torch.true_divide, Tensor.__truediv__}
_BY_CLASS = {F.cross_entropy, F.nll_loss}
_REDUCTIONS = {
    *(torch.mean, Tensor.mean, *_SUMS, *_BY_CLASS),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.kl_div, F.soft_margin_loss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.gaussian_nll_loss, F.poisson_nll_loss),
}


def uncompiled() -> AbstractContextManager[Any]:
    """A context in which `torch.compile` does nothing. It would compile anew for each size of a sample."""
    # The compiler takes seconds to import, and nothing is compiled until it has been.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class Watcher(TorchFunctionMode):
    """A context that shows each call to `seen`, also those of a compiled model."""

    def seen(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Return what the caller gets as the result."""
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.seen(func, args, kwargs or {}, func(*args, **(kwargs or {})))

    def __enter__(self) -> Self:
        self._uncompiled = uncompiled()
        self._uncompiled.__enter__()
        TorchFunctionMode.__enter__(self)
        return self

    def __exit__(self, *error: Any) -> None:
        TorchFunctionMode.__exit__(self, *error)
        self._uncompiled.__exit__(*error)


class Term(NamedTuple):
    """A reduction to one number."""

    value: Tensor
    denominator: float | Tensor | None
    """What a mean divided by. None for a sum. A count of labels stays on the device."""


class Reductions(Watcher):
    """Records each reduction to one number, or replaces their results in turn with `substitutes`.

    A mean over labels or class weights is not a mean over examples: each batch has its own denominator.
    """

    def __init__(self, substitutes: Iterable[float] | None = None) -> None:
        super().__init__()
        self.terms: list[Term] = []
        self._substitutes = None if substitutes is None else iter(substitutes)

    def denominator_of(self, result: Any) -> float | Tensor | None:
        """If `result` is itself a mean, what that divided by."""
        return next((term.denominator for term in self.terms if term.value is result), None)

    def seen(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if type(result) is not Tensor or not args or result.ndim or function not in _REDUCTIONS:
            return result
        if self._substitutes is not None:
            return result.new_tensor(next(self._substitutes, math.nan))
        self.terms.append(Term(result, _denominator(function, args, kwargs)))
        return result


class DivisionByZero(Watcher):
    """Notes whether a count of labels, as opposed to anything that the model computed, was 0."""

    found = False

    def seen(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        if function in _DIVISIONS and len(args) == 2 and not getattr(args[1], "requires_grad", False):
            self.found |= not torch.as_tensor(args[1]).any()
        return result


def _denominator(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | Tensor | None:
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
    counted, weight = labels != kwargs.get("ignore_index", -100), kwargs.get("weight")
    total: Tensor = counted if weight is None else weight[labels.long() * counted].float() * counted
    return total.sum()
