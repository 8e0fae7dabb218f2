"""Lists the torch calls that a trace may hold, by name without leading or trailing underscores.

None of them passes a tensor's values to Python or takes a shape from them. Only dropout draws random numbers.
"""

from collections.abc import Mapping
from typing import Any


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUERIES = _names("size shape dim ndim numel len dtype device is_floating_point")
"""Their results follow from the batch's signature."""

POINTWISE = _names(
    "relu relu6 leaky_relu elu selu gelu silu mish hardtanh hardswish hardsigmoid softplus sigmoid tanh "
    "exp log sqrt square abs neg float double long contiguous"
)
RESHAPES = _names("view reshape flatten unflatten squeeze unsqueeze")
DROPOUTS = _names("dropout dropout2d")

TRACEABLE = (
    POINTWISE
    | RESHAPES
    | DROPOUTS
    | _names("add sub rsub mul div rdiv pow clamp matmul sum mean cat stack getitem transpose permute to")
    | _names("linear layer_norm batch_norm softmax log_softmax")
    | _names("cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss")
    | _names("binary_cross_entropy binary_cross_entropy_with_logits")
)
"""These run well on a stack of clients. Convolutions, pooling and embeddings do not."""


def is_traceable(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Check that a call is listed, and that these arguments keep it within the rules above."""
    if name not in TRACEABLE or not args:
        return False
    first, rest = args[0], (*args[1:], *kwargs.values())
    if name in RESHAPES or name == "getitem":
        items = [item for arg in rest for item in (arg if isinstance(arg, tuple | list) else [arg])]
        items += [bound for s in items if isinstance(s, slice) for bound in (s.start, s.stop, s.step)]
        return all(isinstance(item, int | slice | None) or item is ... for item in items)
    if name in DROPOUTS:
        # Masks are drawn as torch draws them for a contiguous tensor on the CPU.
        shaped = name == "dropout" or first.ndim == 4
        return bool(shaped and first.is_cpu and first.is_contiguous() and kwargs.get("p", 1) < 1)
    if name in ("softmax", "log_softmax") and "dim" in kwargs:
        return kwargs["dim"] is not None
    return "out" not in kwargs
