"""Decides which modules stay in eval mode while the model trains."""

from collections.abc import Iterator

from torch import nn


def kept_in_eval_mode(model: nn.Module) -> list[nn.Module]:
    """Find the modules that the user put in eval mode, as opposed to those that `from_pretrained` did."""
    if not any(module.training for module in model.modules()):
        return []
    return list(_kept(model, parent_trains=False))


def _kept(module: nn.Module, *, parent_trains: bool) -> Iterator[nn.Module]:
    children = list(module.children())
    trainable = any(parameter.requires_grad for parameter in module.parameters())
    if not module.training and hasattr(module, "peft_config") and trainable:
        return  # PEFT freezes the layers of a pretrained model, which still trains in train mode.
    if module.training or (trainable and children):
        for child in children:
            yield from _kept(child, parent_trains=module.training)
    elif parent_trains or (not trainable and [*module.parameters(), *module.buffers()]):
        yield from (part for part in module.modules() if not part.training)
