"""Copies, compares and restores everything that a module holds, inside and outside its `state_dict`."""

import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map

from fedtide_client.model.module_state import SPARSE_PARTS, dense_tensors

ABSENT = object()
"""The value of an attribute that a module does not have."""

# By exact type, since a subclass may forbid changes.
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_SEQUENCES = (list, deque, set)
_PLAIN = (int, float, str, bytes, set, np.generic)
_INTERNAL = frozenset(vars(nn.Module()))
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        refill(own, value)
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

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if is_lazy(leaf) or address(leaf) in shared else leaf.detach().clone()
        return leaf.copy() if isinstance(leaf, np.ndarray | set | Counter) else leaf

    return tree_map(of_leaf, value)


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


def checksums(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Sum the bits of each tensor's halves. That shows a change at the speed of memory, and needs no copy."""
    on_device: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for number, tensor in enumerate(tensors):
        bits = tensor.detach().contiguous().view(-1).view(_INTEGERS[tensor.itemsize])
        halves = [half.sum(dtype=bits.dtype) for half in bits.tensor_split(2)]
        on_device[tensor.device][number] = torch.stack(halves).long()
    found: dict[int, list[int]] = {}
    for sums in on_device.values():  # Each device is waited for once.
        found.update(zip(sums, torch.stack([*sums.values()]).tolist(), strict=True))
    return [found[number] for number in range(len(tensors))]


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
                refill(container, content)
        for module, own in self._scripted:
            for name, value in own.items():
                setattr(module, name, value)
        for tensor, data, requires_grad in self._tensors:
            if tensor.layout == torch.strided:
                tensor.data = data
            tensor.grad, tensor.requires_grad = None, requires_grad
        for value, initial in self._values:
            if isinstance(value, Tensor) and not value.is_cpu and address(value) and all(value.stride()):
                value.copy_(initial, non_blocking=True)  # To compare them would wait for the device.
            elif not same(value, initial):  # An expanded constant cannot be written to.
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


def refill(container: Any, content: Any) -> None:
    """In place, because hooks and their handles refer to the container itself."""
    container.clear()
    if isinstance(container, list | deque):
        container.extend(content)
    else:
        container.update(content)
