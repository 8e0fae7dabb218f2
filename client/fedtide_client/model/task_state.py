"""Undoes what a task's code remembers of an example, since that could change another example's gradient.

`LocalModel.load` resets the modules' own attributes. This resets what lies beyond them: objects, closures,
globals, class attributes and gradient hooks. It does not look into what installed libraries keep for
themselves, and `inspection/independence.py` refuses a task whose results show such state.
"""

import argparse
import operator
import site
import sys
import threading
import zlib
from collections import ChainMap, OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from fedtide_client.model.restoring import ABSENT, checksums, refill, same
from fedtide_client.task import Task
from fedtide_proto.errors import InputError

_MANY_ITEMS = 1_000
_MANY_VALUES = 2**16
"""Larger containers and tensors would take too long to compare after each example."""
_CONTAINERS = (dict, list, set, deque)
_HOLDERS = (Dataset, SimpleNamespace, argparse.Namespace, threading.local, UserDict, UserList, ChainMap)
"""Classes of libraries whose attributes are the user's own."""


class Snapshot:
    """All the state that can be reached from some objects, as it is now."""

    def __init__(self, roots: Iterable[Any], modules: Iterable[nn.Module] = ()) -> None:
        """What `modules` hold directly is left to the caller."""
        self._resets: list[Callable[[], None]] = []
        self._unchanged: list[Callable[[], bool]] = []
        self._seen: dict[int, Any] = {}
        pending = [*self._beyond(list(modules)), *roots]
        while pending:
            if id(value := pending.pop()) not in self._seen:
                self._seen[id(value)] = value
                pending += self._keep(value)

    def restore(self) -> None:
        for reset in self._resets:
            reset()

    def check(self) -> None:
        """Raise if something has changed that is too large to restore."""
        if not all(unchanged() for unchanged in self._unchanged):
            raise InputError(
                "The task's code wrote to a large tensor, list or dict that outlasts an example. Under "
                "DP-SGD nothing may pass from one example to another. Remove that state."
            )

    def _beyond(self, modules: list[nn.Module]) -> Iterator[Any]:
        self._seen |= {id(module): module for module in modules}
        own: list[Any] = [vars(module) for module in modules]
        yield from map(type, modules)
        while own:
            if id(value := own.pop()) in self._seen:
                continue
            if type(value) in (*_CONTAINERS, OrderedDict, tuple):
                own += _items(value)
            elif isinstance(value, Tensor | np.ndarray):
                yield from gradient_hooks(value)
            else:
                yield value
                continue
            self._seen[id(value)] = value

    def _keep(self, value: Any) -> Iterable[Any]:
        """Note how to reset a value, and return what it leads to."""
        match value:
            case Tensor() if not is_lazy(value) and value.layout == torch.strided and not value.is_complex():
                self._keep_values(
                    value, value.numel(), lambda t: checksums([t]), lambda t: t.detach().clone()
                )
            case np.ndarray() if value.flags.writeable and not value.dtype.hasobject:
                self._keep_values(value, value.size, lambda array: zlib.adler32(array.tobytes()), np.copy)
            case tuple():
                return value[:_MANY_ITEMS]
            case dict() | list() | set() | deque():
                return [*self._keep_container(value), *self._keep_attributes(value)]
            case CellType():
                return self._keep_names(value, ["cell_contents"])
            case MethodType():
                return value.__self__, value.__func__
            case partial():
                return value.func, value.args, value.keywords
            case property() | staticmethod() | classmethod():
                return [getattr(value, "fget", None) or getattr(value, "__func__", None)]
            case FunctionType():
                own = vars(value), value.__defaults__, value.__kwdefaults__, value.__closure__
                return [*own, *self._keep_globals(value)]
            case type() if not _is_library(value.__module__):
                self._resets.append(partial(_reset_class, value, dict(vars(value))))
                return *vars(value).values(), *value.__bases__
            case type() | ModuleType():
                pass
            case _:
                return self._keep_attributes(value)
        return ()

    def _keep_attributes(self, value: Any) -> list[Any]:
        kind = type(value)
        if _is_library(kind.__module__) and not (callable(value) or isinstance(value, _HOLDERS)):
            return []
        own = [base for base in kind.__mro__ if not _is_library(base.__module__)]
        slots = [
            n for base in own for n, slot in vars(base).items() if isinstance(slot, MemberDescriptorType)
        ]
        return [kind, getattr(value, "__dict__", None), *self._keep_names(value, slots)]

    def _keep_globals(self, function: FunctionType) -> list[Any]:
        space = function.__globals__
        if _is_library(space.get("__name__")):
            return []
        names = list(_names(function.__code__))
        used = [space.get(name) for name in names]
        modules = [vars(m) for m in used if isinstance(m, ModuleType) and not _is_library(m.__name__)]
        found: list[Any] = []
        for namespace in (space, *modules):
            values = {name: namespace.get(name, ABSENT) for name in names}
            self._resets.append(partial(_reset_globals, namespace, values))
            found += values.values()
        return found

    def _keep_names(self, owner: Any, names: list[str]) -> list[Any]:
        values = {}
        for name in names:
            try:
                values[name] = getattr(owner, name)
            except (AttributeError, ValueError):  # An empty slot or cell.
                self._resets.append(partial(_empty, owner, name))
        setter = object.__setattr__  # A frozen dataclass forbids its own.
        self._resets += [partial(setter, owner, name, value) for name, value in values.items()]
        return list(values.values())

    def _keep_container(self, container: Any) -> list[Any]:
        items, content = (
            _items(container),
            dict(container) if isinstance(container, dict) else list(container),
        )
        large = len(content) > _MANY_ITEMS

        def unchanged() -> bool:
            now = _items(container)
            if isinstance(container, set):
                return container == set(content)
            return len(now) == len(items) and all(map(operator.is_, now, items))

        def reset() -> None:
            if len(container) != len(content) or (content and not large and not unchanged()):
                refill(container, content)

        self._resets.append(reset)
        self._unchanged += [unchanged] * large
        return [] if large else items

    def _keep_values(
        self, array: Any, size: int, digest: Callable[[Any], Any], copy: Callable[[Any], Any]
    ) -> None:
        if size > _MANY_VALUES:
            before = digest(array)
            self._unchanged.append(lambda: digest(array) == before)
        else:
            self._resets.append(partial(_reset_values, array, copy(array)))


class Loading:
    """Loading a client's data, and trying the model on it, pass its first rows through the task's code."""

    def __init__(self, task: Task) -> None:
        self._given = task
        self._roots: list[Any] = []
        self._snapshot = Snapshot(())
        self.task = replace(task, client_data=self._client_data, model=self._model)
        """Use this one. What `client_data` and `model` themselves set up is kept."""

    @contextmanager
    def leaving_no_state(self) -> Iterator[None]:
        self._snapshot = Snapshot(())
        try:
            yield
        finally:
            self._snapshot.restore()
        self._snapshot.check()
        self._snapshot = Snapshot(())

    def _client_data(self, client: str) -> Any:
        data = self._given.client_data(client)
        self._roots = code_of(self._given, data)
        self._snapshot = Snapshot(self._roots)
        return data

    def _model(self) -> nn.Module:
        self._snapshot.restore()
        module = self._given.model()
        self._snapshot = Snapshot(self._roots, module.modules() if isinstance(module, nn.Module) else ())
        return module


def code_of(task: Task, data: Any) -> list[Any]:
    """What an example passes through, apart from its data set and the model."""
    return [task.loss, task.collate, task.augment, data.collate_fn if isinstance(data, DataLoader) else None]


def gradient_hooks(tensor: Any) -> list[Any]:
    """A trainable tensor's hooks, as the dicts in which torch keeps them."""
    if not isinstance(tensor, Tensor) or is_lazy(tensor) or not (tensor.requires_grad and tensor.is_leaf):
        return []
    with tensor.register_hook(id) as first, tensor.register_post_accumulate_grad_hook(id) as second:
        return [first.hooks_dict_ref(), second.hooks_dict_ref()]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(part) for part in code.co_consts if isinstance(part, CodeType)))


@cache
def _is_library(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names or package == "fedtide" or package.startswith("fedtide_client"):
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    # An environment may lie over another one, as under Compose or a cluster's modules.
    beneath = (entry for entry in sys.path if str(entry).endswith("site-packages"))
    return file.startswith((*site.getsitepackages(), site.getusersitepackages(), *map(str, beneath)))


def _reset_values(array: Any, values: Any) -> None:
    if same(array, values):
        return
    if isinstance(array, np.ndarray):
        np.copyto(array, values)
    else:
        array.data = array.data.copy_(values) if array.shape == values.shape else values.clone()


def _empty(owner: Any, name: str) -> None:
    with suppress(AttributeError):
        object.__delattr__(owner, name)


def _reset_globals(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name, ABSENT) is not value:
            setattr(kind, name, value)
