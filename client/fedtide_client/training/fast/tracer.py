"""Traces a model's torch calls on a batch of zeros, if repeating them is sure to give its results."""

import gc
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from fedtide_client.errors import without_asserts
from fedtide_client.model.inspection.watchers import uncompiled
from fedtide_client.model.local_model import ROLES, LocalModel
from fedtide_client.seeding import seeded
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.side_effects import find_side_effect
from fedtide_proto.model_layout import ModelState

Signature = tuple[tuple[torch.Size, torch.dtype], ...]
"""The shape and dtype of each tensor of a batch."""


class Untraceable(Exception):
    """Only the model's own code is known to give its results. The message says why."""


@dataclass(frozen=True)
class Value:
    """A tensor that differs between runs. The numbers go: `LocalModel.tensors`, the batch, the results."""

    number: int


class Call(NamedTuple):
    """One torch call and its result's shape. A tensor among the arguments is a constant."""

    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: torch.Size

    def bind(self, values: list[Tensor] | dict[int, Tensor]) -> Any:
        """Return (args, kwargs) with each Value replaced by its tensor."""
        return _replace(Value, lambda value: values[value.number], (self.args, self.kwargs))

    def inputs(self) -> list[Value]:
        found: list[Value] = []
        _replace(Value, found.append, (self.args, self.kwargs))
        return found


class RecordedCalls(NamedTuple):
    """The calls for one signature. The last one gives the result."""

    signature: Signature
    first_result: int
    """The number of the first call's Value."""
    calls: tuple[Call, ...]
    uses: dict[int, int]
    """How many times each Value is an argument, by its number."""

    def but_for_shapes(self) -> Any:
        """It is equal for two traces that differ in nothing but the size of their batches."""
        calls = [
            call[:1] if call.name in operations.RESHAPES else (call.name, *call[2:4]) for call in self.calls
        ]
        return _replace(Tensor, id, calls)


def is_dense(part: Any) -> bool:
    """Only a batch whose input and target are one such tensor each can be traced."""
    return type(part) is Tensor and part.layout == torch.strided


def trace_model(model: LocalModel, signature: Signature) -> RecordedCalls:
    """Trace the calls that compute the loss in training. This overwrites the model's state."""
    if model.input_dtype not in (torch.float32, torch.float64):
        raise Untraceable("it has half or mixed precision")
    if not model.is_plain:
        raise Untraceable("it has state that is not a dense parameter or a buffer of fixed shape")
    zeros = ModelState(*(torch.zeros(()).expand(model.layout.size(role)) for role in ROLES))
    traces, collecting = [], gc.isenabled()
    # A separate thread leaves any profiler on this one alone. A garbage collection would run other code.
    with seeded(0, model.device), uncompiled(), ThreadPoolExecutor(1) as thread:
        gc.disable()
        try:
            for _ in range(2):
                model.load(zeros, training=True)
                traces.append(thread.submit(_Tracer(model).run, signature).result())
        finally:
            if collecting:
                gc.enable()
    # A tensor that TorchScript or an extension makes looks like a constant, but is a new one each time.
    if _replace(Tensor, id, traces[0]) != _replace(Tensor, id, traces[1]):
        raise Untraceable("its calls differ from one batch to the next")
    return traces[0]


class _Tracer(TorchFunctionMode):
    def __init__(self, model: LocalModel) -> None:
        super().__init__()
        self._model = model
        self._calls: list[Call] = []
        self._tensors: list[Tensor] = []  # Kept alive, so that no id is used twice.
        self._values_and_versions: dict[int, tuple[Value, int]] = {}
        self._in_torch = False
        self._refusal: str | None = None

    def run(self, signature: Signature) -> RecordedCalls:
        batch = [torch.zeros(shape, dtype=dtype, device=self._model.device) for shape, dtype in signature]
        for tensor in (*self._model.tensors, *batch):
            self._add_value(tensor)
        first_result = len(self._tensors)
        # A replay would keep the activations that checkpointing or offloading is there to spare.
        no_checkpoints = disable_saved_tensors_hooks("it checkpoints or offloads its activations")
        with without_asserts(self._model.device), self, no_checkpoints:
            sys.setprofile(self._check_python)
            try:
                result = self._model.objective(batch[0], batch[1])
            finally:
                sys.setprofile(None)
        if self._refusal or not self._calls or result is not self._tensors[-1]:
            self._refuse("its result is not that of its last torch call")
        uses = Counter(value.number for call in self._calls for value in call.inputs())
        return RecordedCalls(signature, first_result, tuple(self._calls), dict(uses))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._in_torch = True
        try:
            return self._trace_call(func, args, kwargs or {})
        finally:
            self._in_torch = False

    def _trace_call(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        if name in operations.QUERIES:
            return function(*args, **kwargs)
        if not operations.is_traceable(name, args, kwargs):
            self._refuse(f"it uses {name}")
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self._model.device.type):
            self._refuse("it uses no_grad, autocast or an autograd function of its own")
        traced_args, traced_kwargs = _replace(Tensor, self._value_or_constant, (args, kwargs))
        read_only = [(t, t._version) for t in (*args, *kwargs.values()) if self._is_read_only(t)]
        result = function(*args, **kwargs)
        if type(result) is not Tensor or any(tensor._version != version for tensor, version in read_only):
            self._refuse(f"its {name} writes to a parameter or a constant, or returns no tensor")
        self._calls.append(Call(name, function, traced_args, traced_kwargs, result.shape))
        self._add_value(result)
        return result

    def _value_or_constant(self, tensor: Tensor) -> Value | Tensor:
        if id(tensor) not in self._values_and_versions:
            if tensor.requires_grad:
                self._refuse("it has a backward hook, or a tensor that no traced call made")
            return tensor
        value, version = self._values_and_versions[id(tensor)]
        if tensor._version != version and value.number >= len(self._model.tensors):
            self._refuse("it writes to a tensor through a view")
        return value

    def _is_read_only(self, arg: Any) -> bool:
        """Tell parameters and constants from buffers and activations, which a trace may write to."""
        if not isinstance(arg, Tensor):
            return False
        base = arg if arg._base is None else arg._base
        return id(base) not in self._values_and_versions or isinstance(base, torch.nn.Parameter)

    def _add_value(self, tensor: Tensor) -> None:
        self._values_and_versions[id(tensor)] = Value(len(self._tensors)), tensor._version
        self._tensors.append(tensor)

    def _check_python(self, frame: FrameType, event: str, callee: Any) -> None:
        if not self._in_torch and (effect := find_side_effect(frame, event, callee)):
            self._refuse(effect)

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason  # Kept, in case the user's code catches the exception.
        raise Untraceable(self._refusal)


def _replace(kind: type, change: Callable[[Any], Any], nested: Any) -> Any:
    """Apply `change` to each instance of `kind` within nested tuples, lists and dicts."""
    return map_aggregate(nested, lambda item: change(item) if isinstance(item, kind) else item)
