"""How requests and replies are written as Flower records.

`NativeFormat` in fedtide_proto is the format of Fedtide's own ClientApp, and `StockFormat` that of any other.
"""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from fedtide_proto.errors import MalformedError, listing
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import Layout, ModelState, TensorSpec

ROUND = "server-round"


class MessageFormat(Protocol):
    def write_model(self, model: ModelState) -> ArrayRecord: ...

    def read_model(self, arrays: Any) -> ModelState: ...

    def train_requests(
        self, arrays: ArrayRecord, config: ConfigRecord, work: LocalWork, shifts: Sequence[Tensor | None]
    ) -> Iterator[RecordDict]:
        """The content of a request for each of `shifts`."""

    def read_update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        """A reply as an update, or MalformedError."""

    def evaluate_request(
        self, arrays: ArrayRecord, config: ConfigRecord, average: ModelState
    ) -> RecordDict: ...


@dataclass(frozen=True)
class Keys:
    """The names that Flower's FedAvg lets an app choose."""

    arrays: str
    config: str
    weight: str


class StockFormat:
    """Named NumPy arrays out, and the whole model back."""

    def __init__(self, layout: Layout, keys: Keys) -> None:
        """Every tensor of the layout has one name, and none is frozen."""
        self._layout = layout
        self._keys = keys
        self._sent: tuple[ArrayRecord, Tensor] | None = None

    def write_model(self, model: ModelState) -> ArrayRecord:
        state = self._layout.unpack(model, {})
        return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in state.items()})

    def read_model(self, arrays: ArrayRecord) -> ModelState:
        specs = {spec.names[0]: spec for spec in self._layout.specs}
        if missing := [name for name in specs if name not in arrays]:
            raise MalformedError(f"its arrays lack {listing(missing)}")
        if extra := [f"{name!r:.60}" for name in arrays if name not in specs]:
            raise MalformedError(f"its arrays have {listing(extra)}, which the model lacks")
        return self._layout.pack({name: _tensor(arrays[name], spec) for name, spec in specs.items()})

    def train_requests(
        self, arrays: ArrayRecord, config: ConfigRecord, work: LocalWork, shifts: Sequence[Tensor | None]
    ) -> Iterator[RecordDict]:
        return (RecordDict({self._keys.arrays: arrays, self._keys.config: config}) for _ in shifts)

    def read_update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        records = reply.array_records
        if self._keys.arrays not in records and len(records) != 1:
            raise MalformedError(f"its reply has {len(records)} ArrayRecords, and needs one")
        trained = self.read_model(records.get(self._keys.arrays, next(iter(records.values()))))
        if self._sent is None or self._sent[0] is not sent:
            self._sent = sent, self.read_model(sent).parameters
        trained.parameters.sub_(self._sent[1])
        # Which of an app's metrics is its loss is not known, and they are aggregated apart.
        return Update(*trained, examples=weight_of(reply, self._keys.weight), loss=0.0)

    def evaluate_request(self, arrays: ArrayRecord, config: ConfigRecord, average: ModelState) -> RecordDict:
        return RecordDict({self._keys.arrays: arrays, self._keys.config: config})


def weight_of(reply: RecordDict, key: str) -> float:
    weight = next((record[key] for record in reply.metric_records.values() if key in record), None)
    if weight is None or isinstance(weight, list) or not 0 < weight < math.inf:
        raise MalformedError(f"its metrics need a positive number as {key!r}, and have {weight!r:.40}")
    return weight


def _tensor(array: Array, spec: TensorSpec) -> Tensor:
    name, dtype = spec.names[0], str(spec.dtype).removeprefix("torch.")
    try:
        values = np.lib.format.read_array(io.BytesIO(array.data), allow_pickle=False)
    except Exception as error:  # NumPy parses a header as Python, which can fail in many ways.
        raise MalformedError(f"its {name!r} is not a NumPy array") from error
    if (str(values.dtype), values.shape) != (dtype, spec.shape):
        raise MalformedError(
            f"its {name!r} is {values.dtype!s:.40}{list(values.shape)}, "
            f"where the model has {dtype}{list(spec.shape)}"
        )
    return torch.from_numpy(values)
