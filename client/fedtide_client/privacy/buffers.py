"""Refuses a model that keeps statistics of the data, since no noise covers them."""

from collections.abc import Sequence

import torch
from torch import nn

from fedtide_client.model.modes import kept_in_eval_mode
from fedtide_proto.errors import MismatchError, listing
from fedtide_proto.model_layout import Layout, ModelState


def check_no_statistics(module: nn.Module) -> None:
    """Refuse the layers that are known to keep statistics, which can be done without any data."""
    fixed = kept_in_eval_mode(module)
    if names := [
        f"{name}.running_mean".lstrip(".")
        for name, layer in module.named_modules()
        if getattr(layer, "track_running_stats", False) and layer not in fixed
    ]:
        raise _changed_buffers(names)


def check_buffers(layout: Layout, before: ModelState | None = None, after: ModelState | None = None) -> None:
    """Refuse a model whose `forward` keeps any state, since no noise covers that."""
    changed = layout.deferred
    if before and after and not (changed or all(map(torch.equal, before[1:], after[1:]))):
        first, second = layout.values(before), layout.values(after)
        buffers = (spec for spec in first if spec.role != "parameters")
        changed = [spec for spec in buffers if not torch.equal(first[spec], second[spec])]
    if changed:
        raise _changed_buffers([spec.names[0] for spec in changed])


def _changed_buffers(names: Sequence[str]) -> MismatchError:
    return MismatchError(
        f"Training changes the model's {listing(names, 3)}, which holds statistics of the data that "
        "[privacy] does not cover. Replace BatchNorm with GroupNorm, or keep such layers in eval mode."
    )
