"""How orders and replies are written as Flower records."""

from collections.abc import Iterator
from typing import Protocol

from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedtide_proto import flower_internals
from fedtide_proto.messages import training
from fedtide_proto.messages.training import Update
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_strategies.algorithm import Plan
from fedtide_strategies.state import State


class Dialect(Protocol):
    def arrays(self, model: ModelState) -> ArrayRecord:
        """The server's model as it is sent."""

    def weights(self, arrays: ArrayRecord) -> ModelState:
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
        self.read_weights = training.ModelReader(layout)

    def arrays(self, model: ModelState) -> ArrayRecord:
        return training.write_weights(model.to(self._dtype))

    def weights(self, arrays: ArrayRecord) -> ModelState:
        return self.read_weights(RecordDict({"arrays": arrays}))

    def orders(self, plan: Plan, arrays: ArrayRecord, config: ConfigRecord) -> Iterator[RecordDict]:
        shared = flower_internals.record(
            RecordDict, {"arrays": arrays, "config": training.write_work(plan.work)}
        )
        for client in plan.asked.tolist():
            if client in plan.shifts:
                yield RecordDict({**shared, "shift": training.write_tensors({"shift": plan.shifts[client]})})
            else:
                yield shared

    def update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        return training.read_update(reply, self.read_weights)

    def evaluation(self, state: State, arrays: ArrayRecord, config: ConfigRecord) -> RecordDict:
        return RecordDict({"arrays": arrays, "averaged": self.arrays(state.average)})
