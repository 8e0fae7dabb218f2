"""The dialect of an ordinary ClientApp: named NumPy arrays out, and the whole model back."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedtide_proto.errors import MalformedError, listing
from fedtide_proto.messages.training import Update
from fedtide_proto.model_layout import Layout, ModelState, TensorSpec
from fedtide_strategies.algorithm import Plan
from fedtide_strategies.state import State

ROUND = "server-round"


@dataclass(frozen=True)
class Keys:
    """The names that Flower's FedAvg lets an app choose."""

    arrays: str
    config: str
    weight: str


class Stock:
    def __init__(self, layout: Layout, keys: Keys) -> None:
        """Every slot of the layout has one name, and none is frozen."""
        self._layout = layout
        self._keys = keys
        self._sent: tuple[ArrayRecord, Tensor] | None = None

    def arrays(self, model: ModelState) -> ArrayRecord:
        state = self._layout.unpack(model, {})
        return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in state.items()})

    def weights(self, arrays: ArrayRecord) -> ModelState:
        slots = {slot.names[0]: slot for slot in self._layout.slots}
        if missing := [name for name in slots if name not in arrays]:
            raise MalformedError(f"its arrays lack {listing(missing)}")
        if extra := [f"{name!r:.60}" for name in arrays if name not in slots]:
            raise MalformedError(f"its arrays have {listing(extra)}, which the model lacks")
        return self._layout.pack({name: _tensor(arrays[name], slot) for name, slot in slots.items()})

    def orders(self, plan: Plan, arrays: ArrayRecord, config: ConfigRecord) -> Iterator[RecordDict]:
        return (self._order(arrays, config) for _ in plan.asked)

    def update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        records = reply.array_records
        if self._keys.arrays not in records and len(records) != 1:
            raise MalformedError(f"its reply has {len(records)} ArrayRecords, and needs one")
        trained = self.weights(records.get(self._keys.arrays, next(iter(records.values()))))
        if self._sent is None or self._sent[0] is not sent:
            self._sent = sent, self.weights(sent).parameters
        delta = trained.parameters.sub_(self._sent[1])
        # Which of an app's metrics is its loss is not known, and they are aggregated apart.
        examples = math.ceil(weight_of(reply, self._keys.weight))
        return Update(delta, trained.float_buffers, trained.int_buffers, examples, loss=0.0)

    def evaluation(self, state: State, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        return self._order(arrays, config)

    def _order(self, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        return RecordDict({self._keys.arrays: arrays, self._keys.config: config})


def weight_of(reply: RecordDict, key: str) -> float:
    weight = next((record[key] for record in reply.metric_records.values() if key in record), None)
    if weight is None or isinstance(weight, list) or not 0 < weight < math.inf:
        raise MalformedError(f"its metrics need a positive number as {key!r}, and have {weight!r:.40}")
    return weight


def mean_metrics(replies: list[RecordDict], key: str) -> MetricRecord:
    """Flower's weighted mean, but of each metric over the clients that gave a finite one."""
    givers: dict[str, list[tuple[float, np.ndarray]]] = {}
    for reply in replies:
        weight = weight_of(reply, key)
        for record in reply.metric_records.values():
            for name, value in record.items():
                if name != key and np.isfinite(numbers := np.array(value, np.float64)).all():
                    givers.setdefault(name, []).append((weight, numbers))
    means = MetricRecord()
    for name, given in givers.items():
        weights, values = zip(*given, strict=True)
        # Lists of different lengths have no mean.
        if len({value.shape for value in values}) == 1:
            means[name] = np.average(values, axis=0, weights=weights).tolist()
    return means


def _tensor(array: Array, slot: TensorSpec) -> Tensor:
    name, dtype = slot.names[0], str(slot.dtype).removeprefix("torch.")
    try:
        values = np.lib.format.read_array(io.BytesIO(array.data), allow_pickle=False)
    except Exception as error:  # NumPy parses a header as Python, which can fail in many ways.
        raise MalformedError(f"its {name!r} is not a NumPy array") from error
    if (str(values.dtype), values.shape) != (dtype, slot.shape):
        raise MalformedError(
            f"its {name!r} is {values.dtype!s:.40}{list(values.shape)}, "
            f"where the model has {dtype}{list(slot.shape)}"
        )
    return torch.from_numpy(values)
