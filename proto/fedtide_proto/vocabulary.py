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
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedtide_proto import flower
from fedtide_proto.errors import MalformedError
from fedtide_proto.layout import Layout, Weights
from fedtide_proto.tensors import to_array, to_tensor
from fedtide_proto.work import LocalWork, Update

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


def write_json(value: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"json": ConfigRecord({"text": json.dumps(value)})})


def read_json(content: RecordDict) -> dict[str, Any]:
    try:
        return dict(json.loads(str(content["json"]["text"])))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise MalformedError("the message holds no JSON object") from error


def write_tensors(tensors: Mapping[str, Tensor]) -> ArrayRecord:
    return flower.record(ArrayRecord, {name: to_array(tensor) for name, tensor in tensors.items()})


def read_tensors(content: RecordDict, name: str) -> dict[str, Tensor]:
    record = content.get(name)
    if not isinstance(record, ArrayRecord):
        raise MalformedError(f"the message has no tensors named {name!r}")
    return {key: to_tensor(array) for key, array in record.items()}


def write_weights(weights: Weights) -> ArrayRecord:
    vectors = zip(Weights._fields, weights, strict=True)
    return write_tensors({name: vector for name, vector in vectors if vector.numel()})


class WeightsReader:
    """Reads `Weights`, and refuses any that do not fit a layout."""

    def __init__(self, layout: Layout) -> None:
        dtypes = layout.dtype, layout.dtype, torch.int64
        self._empty = [
            (name, torch.empty(0, dtype=d)) for name, d in zip(Weights._fields, dtypes, strict=True)
        ]
        sizes = layout.size("parameters"), layout.size("statistics"), layout.size("counters")
        self._expected = {
            name: (str(vector.dtype).removeprefix("torch."), (size,))
            for (name, vector), size in zip(self._empty, sizes, strict=True)
            if size
        }

    def __call__(self, content: RecordDict, name: str = "arrays") -> Weights:
        record = content.get(name)
        arrays = dict(record.items()) if isinstance(record, ArrayRecord) else {}
        found = {key: (array.dtype, array.shape) for key, array in arrays.items()}
        if found != self._expected:
            raise MalformedError(f"expected the tensors {self._expected}, got {found!s:.300}")
        return Weights(*(to_tensor(arrays[key]) if key in arrays else empty for key, empty in self._empty))


def write_work(work: LocalWork) -> ConfigRecord:
    """Defaults are left out."""
    changed = {key: value for key, value in vars(work).items() if value != getattr(LocalWork, key, None)}
    return flower.record(ConfigRecord, changed)


def read_work(content: RecordDict) -> LocalWork:
    fields: dict[str, Any] = dict(content["config"].items())
    return LocalWork(**fields)


def write_update(update: Update) -> RecordDict:
    arrays = write_weights(Weights(update.delta, update.statistics, update.counters))
    metrics = flower.record(MetricRecord, {EXAMPLES: update.examples, "loss": update.loss})
    return flower.record(RecordDict, {"arrays": arrays, "metrics": metrics})


def read_update(content: RecordDict, read_weights: WeightsReader) -> Update:
    metrics = content.get("metrics") or MetricRecord()
    examples, loss = metrics.get(EXAMPLES), metrics.get("loss")
    if not isinstance(examples, int) or not isinstance(loss, float | int):
        raise MalformedError("the reply lacks its loss or its number of examples")
    return Update(*read_weights(content), examples=examples, loss=loss)
