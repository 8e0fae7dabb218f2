"""Picks a client's engine from the model, the loss and the form of that client's batches."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch

from fedtide_client.training.batches import pieces
from fedtide_client.training.fast.perceptron import Perceptron
from fedtide_client.training.fast.replayed import Replay, pool_first
from fedtide_client.training.fast.stacked import block_size, train_block
from fedtide_client.training.fast.tracer import Form, Recording, Unrecordable, form_of, record
from fedtide_client.training.model import LocalModel
from fedtide_client.training.reference import train_client
from fedtide_client.training.sampler import BatchSampler
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Plan:
    engine: Literal["stacked", "replayed", "single"]
    recordings: Mapping[Form, Recording] = field(default_factory=dict)
    block: int = 1
    """The most clients that one `run` takes."""
    perceptron: Perceptron | None = None

    def blocks(self, places: list[int]) -> list[list[int]]:
        """The fewest groups that fit, of near-equal size."""
        count = -(-len(places) // self.block)
        return [places[first::count] for first in range(count)]

    def run(
        self, weights: ModelState, work: LocalWork, turns: Sequence[BatchSampler], replica: LocalModel
    ) -> list[Update]:
        if self.engine == "stacked":
            (recording,) = self.recordings.values()
            return train_block(replica, recording, self.perceptron, weights, work, turns)
        (turn,) = turns
        return [train_client(replica, Replay(replica, self.recordings, turn.model_seed), weights, work, turn)]


SINGLE = Plan("single")


class Planner:
    """What it remembers only saves time: a client gets the same plan whoever came before."""

    def __init__(self, replica: LocalModel, *, stack: bool) -> None:
        self._replica, self._stack = replica, stack
        self._clients: dict[tuple[str, int | str], Plan] = {}
        self._plans: dict[tuple[tuple[Form, ...], bool], Plan] = {}

    def plan(self, turn: BatchSampler, work: LocalWork) -> Plan:
        key = turn.client, work.batch_size
        if key not in self._clients:
            try:
                self._clients[key] = self._choose(self._forms(turn, work), work.batch_size == "full")
            except Exception:  # If the fault is the data's, training meets it too, and reports it.
                log.debug("Client %r is trained by the model's own code", turn.client, exc_info=True)
                self._clients[key] = SINGLE
        return self._clients[key]

    def _forms(self, turn: BatchSampler, work: LocalWork) -> tuple[Form, ...]:
        """The forms that the client's batches have if all its examples are shaped like the first."""
        sample = replace(turn, round=0).read(np.zeros(2, np.int64), "form")
        form = form_of(*self._replica.place(sample))
        if work.batch_size == "full":
            sizes = sorted({len(piece) for piece in pieces(np.arange(turn.examples.count))})
        else:
            sizes = [work.batch_size]
        return tuple(tuple((torch.Size([n, *shape[1:]]), dtype) for shape, dtype in form) for n in sizes)

    def _choose(self, forms: tuple[Form, ...], full: bool) -> Plan:
        if (forms, full) not in self._plans:
            try:
                self._plans[forms, full] = self._record(forms, full)
            except Unrecordable as reason:
                log.debug("The model runs its own code, a client at a time, because %s.", reason)
                self._plans[forms, full] = SINGLE
        return self._plans[forms, full]

    def _record(self, forms: tuple[Form, ...], full: bool) -> Plan:
        replica = self._replica
        recordings = {form: record(replica, replica.objective, form, training=True) for form in forms}
        first, on_cpu = recordings[forms[0]], replica.device.type == "cpu"
        if not full and (block := block_size(replica, first)) > 1:
            # Its way with ignored labels is to fail, from which a GPU does not recover.
            perceptron = Perceptron.of(first, len(replica.parameters)) if on_cpu else None
            # A perceptron gains even in a stack of one, whose bits cannot depend on any other client.
            if self._stack or perceptron:
                return Plan("stacked", recordings, block if self._stack else 1, perceptron)
        if not on_cpu:
            return SINGLE
        return Plan("replayed", {form: pool_first(recording) for form, recording in recordings.items()})
