"""Treats the scales of a 4-bit or 8-bit bitsandbytes layer as a part of its frozen weight."""

import json
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

_SETTINGS = ".quant_state.bitsandbytes__"
"""Is in the name of a layer's settings, which the `state_dict` holds as the bytes of some JSON."""
_SCALE = re.compile(rf"(^|\.)(SCB|weight_format|weight(\.(nested_)?(absmax|quant_map)|{_SETTINGS}\w+))$")


def is_scale(name: str) -> bool:
    return bool(_SCALE.search(name))


def varies_in_length(name: str) -> bool:
    """The settings hold a mean, whose digits depend on the device that quantised the layer."""
    return _SETTINGS in name


def write_scale(model: nn.Module, name: str, entry: Tensor, value: Tensor) -> None:
    """`load_state_dict` would skip it. `entry` is what the `state_dict` has under that name."""
    if _SETTINGS not in name:
        entry.copy_(value)
    elif (offset := json.loads(bytes(value.tolist())).get("nested_offset")) is not None:
        weight: Any = model.get_parameter(name.partition(_SETTINGS)[0])
        weight.quant_state.offset.fill_(offset)


def prepare(model: nn.Module) -> None:
    """Call it once the model is on its device. The layers then leave their frozen tensors as they are."""
    for layer in _layers(model):
        # For inference on such a CPU it would rearrange its weight.
        layer.support_avx512bf16_for_cpu = False
        for owner in layer.weight, getattr(layer, "state", layer.weight):
            if getattr(owner, "SCB", None) is not None:  # Module.to leaves these behind.
                owner.CB, owner.SCB = layer.weight.data, owner.SCB.to(layer.weight.device)
        if layer.bias is not None:
            bias = _KeptBias()
            layer.register_forward_pre_hook(bias.keep)
            layer.register_forward_hook(bias.restore)


def _layers(model: nn.Module) -> Iterator[Any]:
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and type(layer).__module__.startswith("bitsandbytes."):
            yield layer


class _KeptBias:
    """A layer rounds its own bias to the dtype of its input, as under autocast."""

    def keep(self, layer: Any, *_: Any) -> None:
        self._data = layer.bias.data

    def restore(self, layer: Any, *_: Any) -> None:
        layer.bias.data = vars(self).pop("_data")
