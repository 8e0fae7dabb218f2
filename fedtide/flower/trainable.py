"""Which arrays of an ArrayRecord are trainable parameters, which the record itself does not say."""

import logging
import re
from collections.abc import Collection
from typing import Literal

import torch
from flwr.app import ArrayRecord
from torch import nn

from fedtide_proto.errors import InputError, listing, suggestion
from fedtide_proto.model_layout import Layout, Role, TensorSpec

log = logging.getLogger("fedtide")

Trainable = nn.Module | Collection[str] | Literal["all"] | None

_PARAMETER = re.compile(r"(.*[._/])?(weight|bias|kernel)(_(ih|hh|hr)(_l\d+)?(_reverse)?)?")
_STATISTIC = re.compile(r"(.*[._/])?(running_(mean|var)|moving_(mean|variance))")
_REMEDY = 'Add trainable=model, or the names of the trainable arrays, or "all" if there are no buffers.'


def layout_of(arrays: ArrayRecord, trainable: Trainable, *, averaged_alike: bool) -> Layout:
    """`averaged_alike` is for a method that treats parameters and buffers in the same way."""
    dtypes = {name: _dtype(name, array.dtype) for name, array in arrays.items()}
    floats = [name for name, dtype in dtypes.items() if dtype.is_floating_point]
    if isinstance(trainable, nn.Module):
        parameters = _of_model(arrays, trainable)
    elif trainable == "all" or (trainable is None and averaged_alike):
        parameters = {name for name in floats if not _STATISTIC.fullmatch(name)}
    elif trainable is None:
        parameters = _by_name(floats)
    else:
        parameters = {trainable} if isinstance(trainable, str) else set(trainable)
        if unknown := sorted(parameters - set(floats), key=str):
            raise InputError(
                f"trainable: there is no float array {unknown[0]!r}. {suggestion(str(unknown[0]), floats)}"
            )

    def role(name: str) -> Role:
        if not dtypes[name].is_floating_point:
            return "int_buffers"
        return "parameters" if name in parameters else "float_buffers"

    layout = Layout(
        tuple(TensorSpec((n,), tuple(array.shape), dtypes[n], role(n)) for n, array in arrays.items())
    )
    if not layout.size("parameters"):
        raise InputError("initial_arrays holds no trainable float array. Give it the model to start from.")
    return layout


def _dtype(name: str, text: str) -> torch.dtype:
    dtype = getattr(torch, text, None)
    if not isinstance(dtype, torch.dtype) or dtype.is_complex:
        raise InputError(f"initial_arrays: {name!r} is {text}, and only real numbers can be averaged.")
    return dtype


def _of_model(arrays: ArrayRecord, model: nn.Module) -> set[str]:
    tensors = model.state_dict(keep_vars=True)
    if list(arrays) == [str(position) for position in range(len(tensors))]:
        # A record made from a list of arrays numbers them.
        tensors = dict(zip(arrays, tensors.values(), strict=True))
    for name, array in arrays.items():
        if name not in tensors or tuple(tensors[name].shape) != tuple(array.shape):
            raise InputError(
                f"trainable: the model has no {name!r} of shape {list(array.shape)}, as initial_arrays has. "
                "Give the model that the arrays came from, or the names of the trainable arrays."
            )
    return {n for n in arrays if isinstance(tensors[n], nn.Parameter) and tensors[n].requires_grad}


def _by_name(floats: list[str]) -> set[str]:
    """What is in doubt counts as a buffer: averaging a parameter is safe, and amplifying a variance not."""
    parameters = {name for name in floats if _PARAMETER.fullmatch(name)}
    doubtful = [name for name in floats if name not in parameters and not _STATISTIC.fullmatch(name)]
    if doubtful and not parameters:
        raise InputError(f"The names {listing(doubtful)} do not tell parameters from buffers. {_REMEDY}")
    if doubtful:
        log.warning("%s may be buffers, and so take a plain average. %s", listing(doubtful), _REMEDY)
    return parameters
