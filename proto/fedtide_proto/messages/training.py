"""What Fedtide's server and ClientApp say to each other, as Flower records.

| Message type   | The server sends                   | The client answers                |
|----------------|------------------------------------|-----------------------------------|
| `query.survey` | the settings that both must share  | its id and a summary of its data  |
| `query.setup`  | `Setup`, and the frozen parameters | its id and its number of examples |
| `train`        | the model, `LocalWork`, a shift    | `Update`                          |
| `evaluate`     | the last and the averaged model    | metrics on its held-out data      |
| `query.probe`  | a model, `LocalWork`, a `Request`  | a `Reading` (see probe.py)        |
"""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from math import prod
from typing import Any, Literal

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.wire import limits

SURVEY = "query.survey"
SETUP = "query.setup"
TRAIN = "train"
EVALUATE = "evaluate"
PROBE = "query.probe"

EXAMPLES = "num-examples"
ADVISORY = "?"
"""Starts the key of a shared setting in which a site may differ on purpose."""


class Code(IntEnum):
    """Error codes beyond Flower's own."""

    BAD_INPUT = 100
    LOST = 101
    """The experiment's availability drops this reply."""
    SURPLUS = 102
    """Enough others had replied first."""


@dataclass(frozen=True)
class Setup:
    """What a client needs once, before it can train."""

    run: str
    """Differs with each start of a server, so that a client knows when to build its model anew."""
    seed: int
    threads: int
    engine: Literal["auto", "single"]
    shared: dict[str, Any]
    """The settings that decide a client's data, which its own experiment file must agree on."""
    layout: list[str]
    agreement: dict[str, Any] | None


@dataclass(frozen=True)
class LocalWork:
    """`steps` times y ← y − lr (∇f(y) + mu (y − x) + shift), from the server's model x."""

    round: int
    steps: int
    batch_size: int | Literal["full"]
    lr: float
    mu: float = 0.0
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    clip: float = 0.0
    """The largest norm of a minibatch gradient; 0 leaves gradients as they are."""


@dataclass(frozen=True)
class Update:
    """One client's answer. The tensors are flat, on the CPU and in the layout's travelling precision."""

    delta: Tensor
    """y − x over the trainable parameters."""
    float_buffers: Tensor
    int_buffers: Tensor
    examples: int
    loss: float
    """The mean training loss over the local steps."""


RAW = "raw"

_DTYPES = {
    name: getattr(torch, name)
    for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()  # noqa: SIM905
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

# Decoded tensors are views of the received bytes, and nothing writes to them.
warnings.filterwarnings("ignore", message="The given buffer is not writable", module=__name__)


def to_array(tensor: Tensor) -> Array:
    """It shares the tensor's memory, so the tensor must not be written to afterwards."""
    plain = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor  # NumPy has no bfloat16.
    data = plain.numpy(force=True).ravel().view(np.uint8).data
    return flower_internals.array(_NAMES[tensor.dtype], tuple(tensor.shape), RAW, data)


def to_tensor(array: Array) -> Tensor:
    """A read-only view of the array's bytes."""
    dtype = _DTYPES.get(array.dtype)
    if array.stype != RAW or dtype is None:
        raise MalformedError(f"unknown tensor encoding {array.stype!r:.40} of {array.dtype!r:.40}")
    if prod(array.shape) * dtype.itemsize != len(array.data):
        raise MalformedError(f"{len(array.data)} bytes are not {array.dtype}{list(array.shape)}")
    if dtype == torch.bool and bytes(array.data).translate(None, b"\0\1"):
        raise MalformedError("a bool is neither 0 nor 1")
    if not array.data:
        if prod(filter(None, array.shape)) > limits.PARCEL_BYTES:
            raise MalformedError(f"the empty shape {list(array.shape)} is too large")
        return torch.empty(array.shape, dtype=dtype)
    flat = torch.frombuffer(array.data, dtype=dtype)
    return flat if len(array.shape) == 1 else flat.view(array.shape)


def write_json(value: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"json": ConfigRecord({"text": json.dumps(value)})})


def read_json(content: RecordDict) -> dict[str, Any]:
    try:
        return dict(json.loads(str(content["json"]["text"])))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise MalformedError("the message holds no JSON object") from error


def write_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return flower_internals.record(ArrayRecord, {name: to_array(tensor) for name, tensor in tensors.items()})


def read_tensors(content: RecordDict, name: str) -> dict[str, Tensor]:
    record = content.get(name)
    if not isinstance(record, ArrayRecord):
        raise MalformedError(f"the message has no tensors named {name!r}")
    return {key: to_tensor(array) for key, array in record.items()}


def write_weights(weights: ModelState) -> ArrayRecord:
    vectors = zip(ModelState._fields, weights, strict=True)
    return write_tensors({name: vector for name, vector in vectors if vector.numel()})


class ModelReader:
    """Reads `ModelState`, and refuses any that do not fit a layout."""

    def __init__(self, layout: Layout) -> None:
        dtypes = layout.dtype, layout.dtype, torch.int64
        self._empty = [
            (name, torch.empty(0, dtype=d)) for name, d in zip(ModelState._fields, dtypes, strict=True)
        ]
        sizes = layout.size("parameters"), layout.size("float_buffers"), layout.size("int_buffers")
        self._expected = {
            name: (str(vector.dtype).removeprefix("torch."), (size,))
            for (name, vector), size in zip(self._empty, sizes, strict=True)
            if size
        }

    def __call__(self, content: RecordDict, name: str = "arrays") -> ModelState:
        record = content.get(name)
        arrays = dict(record.items()) if isinstance(record, ArrayRecord) else {}
        found = {key: (array.dtype, array.shape) for key, array in arrays.items()}
        if found != self._expected:
            raise MalformedError(f"expected the tensors {self._expected}, got {found!s:.300}")
        return ModelState(*(to_tensor(arrays[key]) if key in arrays else empty for key, empty in self._empty))


def write_work(work: LocalWork) -> ConfigRecord:
    """Defaults are left out."""
    changed = {key: value for key, value in vars(work).items() if value != getattr(LocalWork, key, None)}
    return flower_internals.record(ConfigRecord, changed)


def read_work(content: RecordDict) -> LocalWork:
    fields: dict[str, Any] = dict(content["config"].items())
    return LocalWork(**fields)


def write_update(update: Update) -> RecordDict:
    arrays = write_weights(ModelState(update.delta, update.float_buffers, update.int_buffers))
    metrics = flower_internals.record(MetricRecord, {EXAMPLES: update.examples, "loss": update.loss})
    return flower_internals.record(RecordDict, {"arrays": arrays, "metrics": metrics})


def read_update(content: RecordDict, read_weights: ModelReader) -> Update:
    metrics = content.get("metrics") or MetricRecord()
    examples, loss = metrics.get(EXAMPLES), metrics.get("loss")
    if not isinstance(examples, int) or not isinstance(loss, float | int):
        raise MalformedError("the reply lacks its loss or its number of examples")
    return Update(*read_weights(content), examples=examples, loss=loss)
