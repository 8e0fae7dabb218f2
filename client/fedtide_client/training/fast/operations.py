"""The torch calls that a recording may hold, by name without leading or trailing underscores.

None lets a tensor's values reach Python or decide a shape, and only dropout draws random numbers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUERIES = _names("size shape dim ndim numel len dtype device is_floating_point")
"""Their answers follow from the form of the batch."""

POINTWISE = _names(
    "relu relu6 leaky_relu elu selu gelu silu mish hardtanh hardswish hardsigmoid softplus sigmoid tanh "
    "exp log sqrt square abs neg float double long contiguous"
)
RESHAPES = _names("view reshape flatten unflatten squeeze unsqueeze")
DROPOUTS = _names("dropout dropout2d")

STACKABLE = (
    POINTWISE
    | RESHAPES
    | DROPOUTS
    | _names("add sub rsub mul div rdiv pow clamp matmul sum mean cat stack getitem transpose permute to")
    | _names("linear layer_norm batch_norm softmax log_softmax")
    | _names("cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss")
    | _names("binary_cross_entropy binary_cross_entropy_with_logits")
)
"""These also run well on a stack of clients."""

POOLS = _names("max_pool2d avg_pool2d adaptive_avg_pool2d")
RECORDABLE = STACKABLE | POOLS | _names("conv1d conv2d max_pool1d avg_pool1d group_norm embedding")


def regular(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """False for the uses of a listed call that break the promise above."""
    subject, rest = args[0], (*args[1:], *kwargs.values())
    if name in RESHAPES or name == "getitem":
        items = [item for arg in rest for item in (arg if isinstance(arg, tuple | list) else [arg])]
        items += [bound for item in items if isinstance(item, slice) for bound in (item.start, item.stop)]
        return all(isinstance(item, int | slice | None) or item is ... for item in items)
    if name in DROPOUTS:
        # Masks are drawn as torch draws them for a contiguous tensor on the CPU.
        shaped = name == "dropout" or subject.ndim == 4
        return bool(shaped and subject.is_cpu and subject.is_contiguous() and kwargs.get("p", 1) < 1)
    if name in ("softmax", "log_softmax") and "dim" in kwargs:
        return kwargs["dim"] is not None
    return "out" not in kwargs


def dropout_mask(name: str, like: Tensor, kwargs: Mapping[str, Any], draws: torch.Generator) -> Tensor:
    """The factors that torch's own dropout would apply if `draws` were the global generator."""
    if not kwargs["training"] or not kwargs["p"]:
        return like.new_ones(())
    kept = 1 - kwargs["p"]
    shape = like.shape if name == "dropout" else (*like.shape[:2], 1, 1)
    return like.new_empty(shape).bernoulli_(kept, generator=draws).div_(kept)


def unweighted_mean(options: Mapping[str, Any]) -> bool:
    """Whether a call of `cross_entropy` with these keyword arguments counts all classes alike."""
    defaults = all(options[key] is None for key in ("weight", "size_average", "reduce"))
    return defaults and options["reduction"] == "mean"
