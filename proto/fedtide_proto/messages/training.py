"""The messages for training and evaluation.

Tensors travel as Flower Arrays of raw bytes, because Flower's own encoding copies more and has no bfloat16.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.flower_internals import RAW, Spooled
from fedtide_proto.model_layout import DTYPES, Layout, ModelState
from fedtide_proto.wire import limits

TRAIN = "train"
EVALUATE = "evaluate"
EXAMPLES = "num-examples"
MOST_METRICS = 200
LONGEST_NAME = 200

_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# Decoded tensors are views of the received bytes, and nothing writes to them.
warnings.filterwarnings("ignore", message="The given buffer is not writable", module=__name__)


@dataclass(frozen=True)
class LocalWork:
    """`steps` times y ← y − lr (∇f(y) + mu (y − x) + shift), from the server's model x."""

    round: int
    steps: int
    """With `epochs`, 0 for whole passes. Otherwise every client takes this many steps through its passes."""
    batch_size: int | Literal["full"]
    lr: float
    mu: float = 0.0
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 0.0
    """The largest norm of a minibatch gradient; 0 leaves gradients as they are."""
    epochs: int = 0
    """Shuffled passes over the client's examples, in place of `steps`."""
    accumulate: int = 1
    """The minibatches that make up one step."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The dtype of autocast. With float32, the model computes in its own dtypes."""
    shuffle: bool = False
    """Whether `steps` draw from shuffled passes, not with replacement."""

    def epoch_steps(self, examples: Any) -> Any:
        """The steps that `epochs` take over a number of examples, or over each of an array of numbers."""
        size = math.inf if self.batch_size == "full" else self.batch_size * self.accumulate
        return self.epochs * np.maximum(1, np.ceil(examples / size))


@dataclass(frozen=True)
class Update:
    """One client's answer. The tensors are flat, on the CPU and in the layout's travelling precision."""

    delta: Tensor
    """y − x over the trainable parameters."""
    float_buffers: Tensor
    int_buffers: Tensor
    examples: float
    loss: float
    """The mean training loss over the local steps, or 0 if no batch had a label."""
    steps: int = 0
    """The optimiser steps that it took, or 0 if that is not known."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """What the task's own training loop reported."""
    epoch_steps: int = 0
    """The steps that whole passes would have taken under `epochs`, or 0 if that is not known."""
    steps_spread: float = 0.0
    """If this is a mean of several clients' updates, the deviation of their steps over `steps`."""

    @cached_property
    def norm(self) -> float:
        """Of `delta`. It is not finite if any element is not."""
        delta = self.delta
        return float(torch.dot(delta, delta).item() ** 0.5)


class DeferredUpdate(Update):
    """An update that takes no memory until its `delta` is read, and is loaded anew each time."""

    def __init__(self, load: Callable[[], Tensor], *rest: Any) -> None:
        names = [field.name for field in fields(Update)][1:]
        vars(self).update(zip(names, rest, strict=False), _load=load)

    @property
    def delta(self) -> Tensor:
        return vars(self)["_load"]()  # type: ignore[no-any-return]


class LocalReply(RecordDict):
    """A reply that never leaves its process, and so holds the update itself."""

    def __init__(self, held: Update) -> None:
        super().__init__()
        self.held = held


class NativeFormat:
    """The messages of Fedtide's own ClientApp: flat vectors out, and the change in the model back."""

    def __init__(self, layout: Layout) -> None:
        self._dtypes = dict(zip(ModelState._fields, (layout.dtype, layout.dtype, torch.int64), strict=True))
        self._empty = {role: torch.empty(0, dtype=dtype) for role, dtype in self._dtypes.items()}
        sizes = layout.size("parameters"), layout.size("float_buffers"), layout.size("int_buffers")
        self._expected = {
            role: (_NAMES[dtype], (size,))
            for (role, dtype), size in zip(self._dtypes.items(), sizes, strict=True)
            if size
        }

    def write_model(self, model: ModelState) -> ArrayRecord:
        return write_tensors({role: getattr(model, role).to(self._dtypes[role]) for role in self._expected})

    def read_model(self, arrays: object) -> ModelState:
        """Refuses arrays that do not fit the layout."""
        parameters = self._checked(arrays, "parameters")
        return ModelState(to_tensor(parameters), *self.read_buffers(arrays))

    def read_buffers(self, arrays: object) -> tuple[Tensor, Tensor]:
        floats, integers = (
            to_tensor(self._checked(arrays, role)) if role in self._expected else self._empty[role]
            for role in ("float_buffers", "int_buffers")
        )
        return floats, integers

    def _checked(self, arrays: object, role: str) -> Array:
        array = arrays.get(role) if isinstance(arrays, ArrayRecord) else None
        if array is None or (array.dtype, array.shape) != self._expected[role]:
            found = array and (array.dtype, array.shape)
            raise MalformedError(f"expected {role} as {self._expected[role]}, got {found!s:.300}")
        return array

    def train_requests(
        self, arrays: ArrayRecord, config: ConfigRecord, work: LocalWork, shifts: Sequence[Tensor | None]
    ) -> Iterator[RecordDict]:
        shared = RecordDict({"arrays": arrays, "config": write_work(work)})
        for shift in shifts:
            yield (
                shared if shift is None else RecordDict({**shared, "shift": write_tensors({"shift": shift})})
            )

    def write_update(self, update: Update, round: int, client: str) -> RecordDict:
        return write_update(update)

    def read_update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        if isinstance(reply, LocalReply):
            return reply.held
        arrays = reply.get("arrays")
        delta, rest = self._checked(arrays, "parameters"), (*self.read_buffers(arrays), *read_report(reply))
        if isinstance(delta.data, Spooled):
            return DeferredUpdate(partial(to_tensor, delta), *rest)
        return Update(to_tensor(delta), *rest)

    def evaluate_request(self, arrays: ArrayRecord, config: ConfigRecord, average: ModelState) -> RecordDict:
        return RecordDict({"arrays": arrays, "averaged": self.write_model(average)})


class LocalFormat(NativeFormat):
    """For simulated clients, as encoding their updates would take much of a small model's round."""

    def write_update(self, update: Update, round: int, client: str) -> RecordDict:
        # A task's own metrics are checked as they are read.
        return write_update(update) if update.metrics else LocalReply(update)


def write_work(work: LocalWork) -> ConfigRecord:
    """Defaults are left out."""
    return ConfigRecord(
        {key: value for key, value in vars(work).items() if value != getattr(LocalWork, key, None)}
    )


def read_work(content: RecordDict) -> LocalWork:
    fields: dict[str, Any] = flower_internals.entries(content["config"])
    return LocalWork(**fields)


def write_update(update: Update) -> RecordDict:
    vectors = zip(ModelState._fields, (update.delta, update.float_buffers, update.int_buffers), strict=True)
    arrays = write_tensors({role: vector for role, vector in vectors if vector.numel()})
    metrics = flower_internals.record(
        MetricRecord, {EXAMPLES: update.examples, "loss": update.loss, "steps": update.steps}
    )
    if update.epoch_steps:
        metrics["epoch-steps"] = update.epoch_steps
    reply = flower_internals.record(RecordDict, {"arrays": arrays, "metrics": metrics})
    if update.metrics:
        reply["own-metrics"] = MetricRecord(dict(update.metrics))
    return reply


def read_report(reply: RecordDict) -> tuple[int, float, int, dict[str, float], int]:
    """The fields of an update that follow its tensors."""
    metrics = reply.get("metrics") or MetricRecord()
    examples, loss = metrics.get(EXAMPLES), metrics.get("loss")
    if not isinstance(examples, int) or not isinstance(loss, float | int):
        raise MalformedError("the reply lacks its loss or its number of examples")
    steps, epoch_steps = (_read_steps(metrics.get(key, 0)) for key in ("steps", "epoch-steps"))
    return examples, loss, steps, _read_own_metrics(reply), epoch_steps


def _read_steps(steps: object) -> int:
    if not isinstance(steps, int) or not 0 <= steps < 2**53:
        raise MalformedError(f"the reply gives {steps!r:.40} as its number of steps")
    return steps


def _read_own_metrics(reply: RecordDict) -> dict[str, float]:
    if (record := reply.get("own-metrics")) is None:
        return {}
    numbers = {name: float(value) for name, value in record.items() if isinstance(value, int | float)}
    if len(numbers) != len(record) or len(numbers) > MOST_METRICS:
        raise MalformedError(f"the reply's training metrics are not at most {MOST_METRICS} numbers")
    return _with_short_names(numbers)


def _with_short_names(metrics: dict[str, float]) -> dict[str, float]:
    if any(len(name) > LONGEST_NAME for name in metrics):
        raise MalformedError(f"the name of one of its metrics has over {LONGEST_NAME} characters")
    return metrics


def read_metrics(reply: RecordDict) -> dict[str, float]:
    """A client's finite metrics by name. Empty if it had nothing to evaluate on, or its loss is NaN."""
    numbers = {
        name: float(value)
        for record in reply.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
    if not numbers.pop(EXAMPLES, 0) > 0 or len(numbers) > MOST_METRICS or math.isnan(numbers.get("loss", 0)):
        return {}
    return _with_short_names({name: value for name, value in numbers.items() if math.isfinite(value)})


def write_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return flower_internals.record(ArrayRecord, {name: to_array(tensor) for name, tensor in tensors.items()})


def read_tensors(content: RecordDict, name: str) -> dict[str, Tensor]:
    record = content.get(name)
    if not isinstance(record, ArrayRecord):
        raise MalformedError(f"the message has no tensors named {name!r}")
    return {key: to_tensor(array) for key, array in record.items()}


def to_array(tensor: Tensor) -> Array:
    """It shares the tensor's memory, so the tensor must not be written to afterwards."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no bfloat16.
    return flower_internals.array(
        _NAMES[tensor.dtype], tuple(tensor.shape), RAW, plain.numpy(force=True).ravel().view(np.uint8).data
    )


def to_tensor(array: Array) -> Tensor:
    """A read-only view of the array's bytes."""
    dtype = DTYPES.get(array.dtype)
    if array.stype != RAW or dtype is None:
        raise MalformedError(f"unknown tensor encoding {array.stype!r:.40} of {array.dtype!r:.40}")
    if prod(array.shape) * dtype.itemsize != len(array.data):
        raise MalformedError(f"{len(array.data)} bytes are not {array.dtype}{list(array.shape)}")
    data = array.data.read() if isinstance(array.data, Spooled) else array.data
    if dtype == torch.bool and bytes(data).translate(None, b"\0\1"):
        raise MalformedError("a bool is neither 0 nor 1")
    if not array.data:
        if prod(filter(None, array.shape)) > limits.BATCH_BYTES:
            raise MalformedError(f"the empty shape {list(array.shape)} is too large")
        return torch.empty(array.shape, dtype=dtype)
    flat = torch.frombuffer(data, dtype=dtype)
    return flat if len(array.shape) == 1 else flat.view(array.shape)
