"""How orders and replies are written as Flower records."""

from collections.abc import Iterator
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedtide_proto import flower, vocabulary
from fedtide_proto.layout import Layout, Weights
from fedtide_proto.work import Update
from fedtide_strategies.algorithm import Plan
from fedtide_strategies.state import State


class Dialect(Protocol):
    def arrays(self, model: Weights) -> ArrayRecord:
        """The server's model as it is sent."""

    def weights(self, arrays: ArrayRecord) -> Weights:
        """The reverse of `arrays`."""

    def orders(self, plan: Plan, arrays: ArrayRecord, config: ConfigRecord) -> Iterator[RecordDict]:
        """The content of the message to each asked client."""

    def update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        """A reply as an update, or MalformedError."""

    def evaluation(self, state: State, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        """The content of the message that asks a client to evaluate."""


class Native:
    """For Fedtide's own ClientApp: flat vectors out, and the change in the model back."""

    def __init__(self, layout: Layout) -> None:
        self._dtype = layout.dtype
        self.read_weights = vocabulary.WeightsReader(layout)

    def arrays(self, model: Weights) -> ArrayRecord:
        return vocabulary.write_weights(model.to(self._dtype))

    def weights(self, arrays: ArrayRecord) -> Weights:
        return self.read_weights(RecordDict({"arrays": arrays}))

    def orders(self, plan: Plan, arrays: ArrayRecord, config: ConfigRecord) -> Iterator[RecordDict]:
        shared = flower.record(RecordDict, {"arrays": arrays, "config": vocabulary.write_work(plan.work)})
        for client in plan.asked.tolist():
            if client in plan.shifts:
                yield RecordDict(
                    {**shared, "shift": vocabulary.write_tensors({"shift": plan.shifts[client]})}
                )
            else:
                yield shared

    def update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        return vocabulary.read_update(reply, self.read_weights)

    def evaluation(self, state: State, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        return RecordDict({"arrays": arrays, "averaged": self.arrays(state.average)})
