"""Reads and writes a module's `state_dict` as dense tensors, under the names that model files use."""

from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_client.model import quantised
from fedtide_proto.errors import MismatchError, listing
from fedtide_proto.model_layout import Role

SPARSE_PARTS = {
    torch.sparse_coo: ("indices", "values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def read_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's `state_dict` as dense tensors, which may share the model's memory."""
    tensors = dense_tensors(model.state_dict(keep_vars=True))
    return {name: tensor if is_lazy(tensor) else tensor.detach() for name, tensor in tensors.items()}


@torch.no_grad()
def write_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The inverse of `read_tensors`. What `tensors` lacks stays as it is."""
    state = model.state_dict(keep_vars=True)
    device, modules = next(model.parameters()).device, dict(model.named_modules(remove_duplicate=False))
    scales = {name: state.pop(name) for name in list(state) if quantised.is_scale(name)}
    for name, tensor in tensors.items():
        if name in scales:
            quantised.write_scale(model, name, scales[name], tensor)
            continue
        if name in state and is_lazy(state[name]):
            state[name].materialize(tensor.shape)
        path, _, attribute = name.rpartition(".")
        if not _fits(state.get(name), tensor) and attribute != "_extra_state" and path in modules:
            modules[path].register_buffer(attribute, tensor.to(device, copy=True))  # Shaped on first use.
            state[name] = tensor
    for name, entry in state.items():
        state[name] = _rebuilt(entry, name, tensors)
    model.load_state_dict(state, strict=False)


def entries(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """All that a `state_dict` holds, by its dotted path. Stored runs depend on these names."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from entries(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def dense_tensors(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """A `state_dict` as safetensors can hold it.

    A sparse tensor becomes its indices and values. Extra state becomes the tensors, arrays and numbers
    inside it, and whatever else it holds is left out.
    """
    tensors: dict[str, Tensor] = {}
    for name, leaf in entries(state):
        if isinstance(leaf, Tensor) and leaf.layout in SPARSE_PARTS:
            sparse = leaf.detach().coalesce() if leaf.is_sparse else leaf.detach()
            tensors |= {f"{name}.{part}": getattr(sparse, part)() for part in SPARSE_PARTS[leaf.layout]}
        elif isinstance(leaf, Tensor):
            tensors[name] = leaf
        elif (
            isinstance(leaf, int | float | np.ndarray | np.generic) and np.asarray(leaf).dtype.kind in "biuf"
        ):
            tensors[name] = torch.from_numpy(np.array(leaf))
    return tensors


def buffer_role(tensor: Tensor) -> Role:
    return "float_buffers" if tensor.is_floating_point() else "int_buffers"


def frozen_parameters(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def unfrozen_error(names: Iterable[str]) -> MismatchError:
    return MismatchError(
        f"Training unfreezes {listing(sorted(map(repr, names)))}, but which parameters train is fixed before "
        "round 1. Build the model with them trainable and detach them while they should not move, or "
        "unfreeze them in a new run with `start_from`."
    )


def _fits(entry: Any, tensor: Tensor) -> bool:
    """Whether `load_state_dict` can copy the tensor into this entry."""
    if not isinstance(entry, Tensor):
        return False
    return (entry.shape, buffer_role(entry)) == (tensor.shape, buffer_role(tensor))


def _rebuilt(entry: Any, name: str, tensors: Mapping[str, Tensor]) -> Any:
    """Return a `state_dict` entry of the same form, with the values in `tensors`."""
    if isinstance(entry, Tensor) and entry.layout in SPARSE_PARTS:
        own = dense_tensors({name: entry})
        parts: list[Any] = [*(tensors.get(part, own[part]).to(own[part]) for part in own), entry.shape]
        if entry.is_sparse:
            return torch.sparse_coo_tensor(*parts, check_invariants=True).coalesce()
        return torch.sparse_compressed_tensor(*parts, layout=entry.layout, check_invariants=True)
    if isinstance(entry, dict):
        changed = copy(entry)
        for key, item in entry.items():
            changed[key] = _rebuilt(item, f"{name}.{key}", tensors)
        return changed
    if isinstance(entry, list | tuple):
        items = [_rebuilt(item, f"{name}.{key}", tensors) for key, item in enumerate(entry)]
        return getattr(entry, "_make", type(entry))(items)
    if name not in tensors:
        return entry
    tensor = tensors[name]
    if isinstance(entry, np.ndarray):
        return tensor.numpy(force=True).astype(entry.dtype)
    if isinstance(entry, int | float | np.generic):
        return tensor.item()
    # A module may keep the very tensor that `set_extra_state` gets, and write to it.
    return tensor.to(getattr(entry, "device", None), copy=True) if "_extra_state" in name else tensor
