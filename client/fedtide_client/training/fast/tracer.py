"""Records a model's torch calls on a batch of zeros, where repeating them is sure to give its results."""

import gc
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedtide_client.training.fast import operations
from fedtide_client.training.fast.purity import side_effect
from fedtide_client.training.model import TRAVELLING, LocalModel
from fedtide_client.training.seeding import seeded
from fedtide_proto.model_layout import ModelState

Form = tuple[tuple[torch.Size, torch.dtype], ...]
"""The shape and dtype of each tensor of a batch."""


class Unrecordable(Exception):
    """Only the model's own code is known to give its results. The message says why."""


@dataclass(frozen=True)
class Value:
    """A tensor that differs between runs. They are numbered: `LocalModel.tensors`, the batch, the results."""

    number: int


@dataclass(frozen=True)
class Constant:
    """A frozen parameter, a table of class weights or the like."""

    identity: int
    tensor: Tensor = field(compare=False)


class Call(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shape: torch.Size
    """Of the result."""

    def bind(self, values: list[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of one run."""
        return (
            [_resolve(arg, values) for arg in self.args],
            {key: _resolve(arg, values) for key, arg in self.kwargs.items()},
        )

    def reads(self) -> list[Value]:
        groups = (arg if type(arg) in (list, tuple) else [arg] for arg in (*self.args, *self.kwargs.values()))
        return [item for group in groups for item in group if isinstance(item, Value)]


class Recording(NamedTuple):
    form: Form
    first: int
    """The number of the first call's result. The last call's is the result of the whole."""
    calls: tuple[Call, ...]


def form_of(*batch: Any) -> Form:
    if not all(type(part) is Tensor and part.layout == torch.strided for part in batch):
        raise Unrecordable("its input or target is not a single tensor")
    return tuple((part.shape, part.dtype) for part in batch)


def record(replica: LocalModel, function: Callable[..., Tensor], form: Form, *, training: bool) -> Recording:
    """The calls that `function` makes on the replica for batches of one form, whatever their values."""
    if replica.input_dtype not in (torch.float32, torch.float64):
        raise Unrecordable("it is of half or mixed precision")
    layout = replica.layout
    weights = ModelState(*(torch.zeros(()).expand(layout.size(role)) for role in TRAVELLING))
    collecting = gc.isenabled()
    # A thread of its own leaves any profiler on this one alone. A collection would run foreign code in it.
    with seeded(0, replica.device), threads(1) as pool:
        gc.disable()
        try:
            runs = []
            for _ in range(2):
                replica.load(weights, training=training)
                runs.append(pool.submit(_Recorder(replica).run, function, form).result())
            # A tensor made out of sight, as by TorchScript, passes for a constant, but a new one each time.
            if runs[0] != runs[1]:
                raise Unrecordable("its calls differ from one batch to the next")
        except Unrecordable:
            raise
        except Exception as error:
            raise Unrecordable(f"it raised {error!r} on a batch of zeros") from None
        finally:
            if collecting:
                gc.enable()
    return runs[0]


def threads(count: int) -> ThreadPoolExecutor:
    """Threads in which torch uses as many cores as in this one, since its bits depend on that."""
    return ThreadPoolExecutor(count, "fedtide-train", torch.set_num_threads, (torch.get_num_threads(),))


class _Recorder(TorchFunctionMode):
    def __init__(self, replica: LocalModel) -> None:
        super().__init__()
        self._replica = replica
        self._calls: list[Call] = []
        self._values: list[Tensor] = []  # Kept alive, so that no id is used twice.
        self._known: dict[int, tuple[Value, int]] = {}
        self._in_torch = False
        self._refusal: str | None = None

    def run(self, function: Callable[..., Tensor], form: Form) -> Recording:
        batch = [torch.zeros(shape, dtype=dtype, device=self._replica.device) for shape, dtype in form]
        for tensor in (*self._replica.tensors, *batch):
            self._add(tensor)
        first = len(self._values)
        with self:
            sys.setprofile(self._watch)
            try:
                result = function(*batch)
            finally:
                sys.setprofile(None)
        if self._refusal or not self._calls or result is not self._values[-1]:
            self._refuse("its result is not that of its last torch call")
        return Recording(form, first, tuple(self._calls))

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._in_torch = True
        try:
            return self._call(func, args, kwargs or {})
        finally:
            self._in_torch = False

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__.strip("_")
        if name in operations.QUERIES:
            return function(*args, **kwargs)
        if name not in operations.RECORDABLE or not args or not operations.regular(name, args, kwargs):
            self._refuse(f"it uses {name}")
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self._replica.device.type):
            self._refuse("it uses no_grad, autocast or an autograd function of its own")
        noted = self._note(args), {key: self._note(arg) for key, arg in kwargs.items()}
        # Of the tensors that outlive the batch, only the model's buffers may be written to.
        lasting = [(t, t._version) for t in (*args, *kwargs.values()) if self._lasts(t)]
        result = function(*args, **kwargs)
        if type(result) is not Tensor or any(tensor._version != version for tensor, version in lasting):
            self._refuse(f"its use of {name} is irregular")
        self._calls.append(Call(name, function, *noted, result.shape))
        self._add(result)
        return result

    def _note(self, arg: Any) -> Any:
        if type(arg) in (list, tuple):
            return type(arg)(map(self._note, arg))
        if not isinstance(arg, Tensor):
            return arg
        if id(arg) not in self._known:
            if arg.requires_grad:
                self._refuse("it has a backward hook, or a tensor that was made out of sight")
            return Constant(id(arg), arg)
        value, version = self._known[id(arg)]
        if arg._version != version and value.number >= len(self._replica.tensors):
            self._refuse("it writes to a tensor through a view")
        return value

    def _lasts(self, arg: Any) -> bool:
        if not isinstance(arg, Tensor):
            return False
        base = arg if arg._base is None else arg._base
        return id(base) not in self._known or isinstance(base, torch.nn.Parameter)

    def _add(self, tensor: Tensor) -> None:
        self._known[id(tensor)] = Value(len(self._values)), tensor._version
        self._values.append(tensor)

    def _watch(self, frame: FrameType, event: str, callee: Any) -> None:
        if not self._in_torch and (effect := side_effect(frame, event, callee)):
            self._refuse(effect)

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or reason  # Kept, in case the user's code catches the exception.
        raise Unrecordable(self._refusal)


def _resolve(arg: Any, values: list[Tensor]) -> Any:
    if type(arg) is Value:
        return values[arg.number]
    if type(arg) is Constant:
        return arg.tensor
    return type(arg)(_resolve(item, values) for item in arg) if type(arg) in (list, tuple) else arg
