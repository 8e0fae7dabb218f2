"""Reads, writes and restores everything that a module holds, inside and outside its `state_dict`."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtide_proto.errors import MismatchError, listing
from fedtide_proto.model_layout import SPARSE_PARTS, buffer_role, dense_tensors

ABSENT = object()
"""The value of an attribute that a module does not have."""

# By exact type, since a subclass may forbid changes.
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, deque, set)
_PLAIN = (int, float, str, bytes, set, np.generic)
_INTERNAL = frozenset(vars(nn.Module()))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's `state_dict` as dense tensors, which may share the model's memory."""
    tensors = dense_tensors(model.state_dict(keep_vars=True))
    return {name: tensor if is_lazy(tensor) else tensor.detach() for name, tensor in tensors.items()}


@torch.no_grad()
def write_tensors(model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The inverse of `read_tensors`. What `tensors` lacks stays as it is."""
    state = model.state_dict(keep_vars=True)
    device = next(model.parameters()).device
    for name, tensor in tensors.items():
        if name in state and is_lazy(state[name]):
            state[name].materialize(tensor.shape)
        owner, attribute = (None, "") if _fits(state.get(name), tensor) else find_owner(model, name)
        if owner is not None and attribute != "_extra_state":  # A buffer that takes its shape on first use.
            owner.register_buffer(attribute, tensor.to(device, copy=True))
            state[name] = tensor
    for name, entry in state.items():
        state[name] = _rebuilt(entry, name, tensors)
    model.load_state_dict(state, strict=False)


def frozen_parameters(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def unfrozen_error(names: Iterable[str]) -> MismatchError:
    return MismatchError(
        f"Training unfreezes {listing(sorted(map(repr, names)))}, but which parameters train is fixed before "
        "round 1. Build the model with them trainable and detach them while they should not move, or "
        "unfreeze them in a new run with `start_from`."
    )


def find_owner(model: nn.Module, name: str) -> tuple[nn.Module | None, str]:
    """Split a dotted name into its module and its last part. The module is None if there is none."""
    path, _, attribute = name.rpartition(".")
    try:
        return model.get_submodule(path), attribute
    except AttributeError:
        return None, attribute


def attributes(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers and plain attributes."""
    own = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    if isinstance(module, torch.jit.ScriptModule):
        # TorchScript does not list its attributes, but its code names those that it assigns.
        names = re.findall(r"self\.(\w+) = ", getattr(module, "code", ""))
        return {name: getattr(module, name) for name in names} | own
    return {name: value for name, value in vars(module).items() if name not in _INTERNAL} | own


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    own = vars(module).get(name)
    if type(own) is type(value) and type(own) in (*_DICTS, *_SEQUENCES):
        _refill(own, value)
    elif value is not ABSENT:
        setattr(module, name, value)
    elif name in vars(module):
        delattr(module, name)
    else:
        setattr(module, name, None)  # A buffer that was registered without a value.


def address(value: Any) -> int | None:
    """Where a dense tensor's memory starts, which is the same for all its views."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value)
    try:
        return (value.untyped_storage().data_ptr() or None) if dense else None
    except (NotImplementedError, RuntimeError):  # Inside torch.func's transforms, a tensor has no memory.
        return None


def copied(value: Any, shared: Collection[int] = ()) -> Any:
    """Copy tensors, arrays and the containers around them, but not the tensors at `shared` addresses."""
    if isinstance(value, Tensor):
        return value if is_lazy(value) or address(value) in shared else value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    return map_items(lambda _, item: copied(item, shared), value)


def map_items(change: Callable[[Any, Any], Any], value: Any) -> Any:
    """Rebuild a container from `change(key, item)`. Anything else is returned as it is."""
    if type(value) in _DICTS:
        changed = copy(value)
        for key, item in value.items():
            changed[key] = change(key, item)
        return changed
    if type(value) is set:
        return set(value)
    if isinstance(value, tuple) or type(value) in _SEQUENCES:
        items = [change(key, item) for key, item in enumerate(value)]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def same(first: Any, second: Any) -> bool:
    """Compare nested values exactly, with NaN equal to itself. Other objects are equal only to themselves."""
    if first is second:
        return True
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.tobytes() == second.tobytes()
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if first.layout in SPARSE_PARTS or second.layout in SPARSE_PARTS:
            return same(dense_tensors({"": first}), dense_tensors({"": second}))
        second = second.to(first.device)
        if first.shape != second.shape or torch.equal(first, second):
            return bool(first.shape == second.shape)
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple | deque) and isinstance(second, list | tuple | deque):
        return len(first) == len(second) and all(map(same, first, second))
    if not (isinstance(first, _PLAIN) and isinstance(second, _PLAIN)):
        return False
    return bool(first == second) or (first != first and second != second)


def checksum(tensor: Tensor) -> list[int]:
    """Sum the bits of each half. It shows a change at the speed of memory, and needs no copy."""
    bits = tensor.detach().contiguous().view(-1).view(_INTEGERS[tensor.itemsize])
    return [int(half.sum(dtype=bits.dtype)) for half in bits.tensor_split(2)]


class RestorePoint:
    """Puts modules back as they were: their attributes, the containers among those, and their tensors."""

    def __init__(self, modules: Iterable[nn.Module], unsaved: Collection[Tensor] = ()) -> None:
        """The values of `unsaved` tensors are not copied, and are left to the caller."""
        self._unsaved = set(map(id, unsaved))
        self._seen: set[int] = set()
        self._containers: list[tuple[nn.Module, Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool]] = []
        self._values: list[tuple[Any, Any]] = []
        self._scripted: list[tuple[nn.Module, dict[str, Any]]] = []
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):
                own = attributes(module) | {"training": module.training}
                self._scripted.append((module, own))
                self._add(module, (*own.values(), *module.parameters(recurse=False)))
            else:
                self._add(module, vars(module))

    @torch.no_grad()
    def restore(self, keep: Collection[nn.Module] = ()) -> None:
        """The modules in `keep` keep their attributes, though not the values of their earlier tensors."""
        for module, container, content in self._containers:
            if (container or content) and module not in keep:
                _refill(container, content)
        for module, own in self._scripted:
            for name, value in own.items():
                setattr(module, name, value)
        for tensor, data, requires_grad in self._tensors:
            if tensor.layout == torch.strided:
                tensor.data = data
            tensor.grad, tensor.requires_grad = None, requires_grad
        for value, initial in self._values:
            if not same(value, initial):  # An expanded constant cannot be written to.
                (Tensor.copy_ if isinstance(value, Tensor) else np.copyto)(value, initial)

    def _add(self, module: nn.Module, value: Any) -> None:
        if id(value) in self._seen and not isinstance(value, tuple):
            return
        if isinstance(value, tuple):
            for item in value:
                self._add(module, item)
        elif type(value) in _DICTS or type(value) in _SEQUENCES:
            self._seen.add(id(value))
            self._containers.append((module, value, copy(value)))
            self._add(module, tuple(value.values() if isinstance(value, dict) else value))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._seen.add(id(value))
            self._values.append((value, value.copy()))
        elif isinstance(value, Tensor) and not is_lazy(value) and value.is_leaf:
            self._seen.add(id(value))
            self._tensors.append((value, value.detach(), value.requires_grad))
            if id(value) not in self._unsaved:
                self._values.append((value, value.detach().to("cpu", copy=True)))


def _refill(container: Any, content: Any) -> None:
    """In place, because hooks and their handles refer to the container itself."""
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)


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
    if name not in tensors:
        return map_items(lambda key, item: _rebuilt(item, f"{name}.{key}", tensors), entry)
    tensor = tensors[name]
    if isinstance(entry, np.ndarray):
        return tensor.numpy(force=True).astype(entry.dtype)
    if isinstance(entry, int | float | np.generic):
        return tensor.item()
    # A module may keep the very tensor that `set_extra_state` gets, and write to it.
    return tensor.to(getattr(entry, "device", None), copy=True) if "_extra_state" in name else tensor
