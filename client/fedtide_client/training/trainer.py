"""Holds a process's model and data, and trains each client with its engine."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from heapq import heappop, heappush
from math import isnan
from typing import Any, Literal, Self

from torch import Tensor, nn

from fedtide_client.data.batches import CHUNK_SIZE, BatchSampler, Examples
from fedtide_client.errors import Attempt, DeviceError, stopping_if_lost
from fedtide_client.model.inspection import batch_sizes
from fedtide_client.model.inspection.runner import BatchRunner
from fedtide_client.model.local_model import LocalModel, ModelConfig
from fedtide_client.training.fast.selection import EngineSelector
from fedtide_client.training.lost_device import raise_if_lost
from fedtide_client.training.own_loop import OwnLoop
from fedtide_client.training.reference import REFERENCE, Assignment, Engine
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState


class Trainer:
    """Turns the server's requests into updates. Only one thread at a time may call it.

    A client's engine follows from the model, the loss and the shape of that client's batches, never from
    timing, data values or who was trained before. `together` allows clients to be stacked, after which the
    last bits of an update may depend on the rest of the cohort.
    """

    model: LocalModel
    """Built when the first examples are loaded, since lazy layers need them."""

    def __init__(
        self,
        config: ModelConfig,
        engine: Literal["auto", "single"] | Engine = "auto",
        *,
        together: bool = False,
    ) -> None:
        """Given an Engine, it never uses another."""
        self._config, self._together = config, together
        self._reference = (
            engine if isinstance(engine, Engine) else OwnLoop() if config.task.train else REFERENCE
        )
        self.engine, self.block_size = self._reference.name, 1
        self._fast = engine == "auto" and self._reference is REFERENCE
        self._selector: EngineSelector | None = None
        self._unstacked: EngineSelector | None = None
        """For a client that trains by itself, which a stack of one would slow down."""
        self._data: dict[str, Examples] = {}
        self._chunk_sizes: dict[str, int] = {}
        self._smallest_batch = 1
        self._engines: dict[tuple[object, ...], Engine] = {}

    def prepare(self, client: str, work: LocalWork) -> None:
        """Set `engine` and `block_size` to those that train this client, or raise if none can."""
        if self.examples(client):
            _, engine = self._choose(client, work, None)
            self.engine, self.block_size = engine.name, engine.block_size

    def examples(self, client: str) -> int:
        """Count a client's examples, which may be none. The first call for a client loads its data."""
        if client not in self._data:
            examples = Examples.of_client(self._config.task, self._config.seed, client)
            if examples.count and not hasattr(self, "model"):
                self._build(examples)
            self._data[client] = examples
        return self._data[client].count

    def on(self, client: str, data: Any) -> Self:
        """A trainer with the same model, for which `data` is all that the client has."""
        other, task = copy(self), replace(self._config.task, client_data=lambda _: data)
        other._data = {client: Examples.of_client(task, self._config.seed, client)}
        other._engines, other._chunk_sizes, other._selector = {}, {}, self._unstacked
        return other

    def sampler(self, client: str, round: int) -> BatchSampler:
        """Return the source of a client's batches."""
        if not self.examples(client):
            self._data[client].require_some()
        augment, seed = self._config.task.augment, self._config.seed
        return BatchSampler(self._data[client], augment, seed, round, client, self._smallest_batch)

    def train(
        self,
        state: ModelState,
        work: LocalWork,
        clients: Sequence[str],
        shifts: Sequence[Tensor] | None = None,
    ) -> list[Update | Exception]:
        """Return each client's update, or what its data, the task's code or the machine raised."""
        results: dict[int, Update | Exception] = {}
        assigned: dict[int, Assignment] = {}
        groups: dict[Engine, list[int]] = defaultdict(list)
        for index, client in enumerate(clients):
            try:
                sampler, engine = self._choose(client, work, state)
                groups[engine].append(index)
                assigned[index] = Assignment(sampler, None if shifts is None else shifts[index])
            except DeviceError:
                raise
            except Exception as error:
                results[index] = error

        def train_block(engine: Engine, block: list[int]) -> None:
            is_last_try = engine is self._reference
            try:
                with nullcontext() if is_last_try else Attempt(any_error=True):
                    updates = engine.train(self.model, state, work, [assigned[index] for index in block])
                    # Only the reference loop tells a batch with no label from divergence.
                    done = zip(block, updates, strict=True)
                    results.update((n, update) for n, update in done if is_last_try or not isnan(update.loss))
            except Exception as error:
                raise_if_lost(error, self._config, state, work, [assigned[index] for index in block])
                results.update(dict.fromkeys(block, error))

        groups.pop(self._reference, None)
        for engine, group in groups.items():
            sizes = [1 if work.steps else assigned[index].sampler.examples.count for index in group]
            for block in split_blocks(sizes, engine.block_size):
                train_block(engine, [group[n] for n in block])
        # This also repeats the blocks that failed: the model's own code shows whose fault it was, and where.
        for index in sorted(assigned.keys() - results.keys()):
            train_block(self._reference, [index])
        return [results[index] for index in range(len(clients))]

    def _build(self, examples: Examples) -> None:
        self.model = LocalModel(self._config, examples, check=True)
        if any(isinstance(m, nn.BatchNorm1d | nn.SyncBatchNorm) for m in self.model.module.modules()):
            self._smallest_batch = 2
        if self._fast:
            self._selector = EngineSelector(self.model, stack=self._together)
            self._unstacked = EngineSelector(self.model, stack=False)

    def _sampler_for(self, client: str, work: LocalWork, state: ModelState | None) -> BatchSampler:
        sampler = self.sampler(client, work.round)
        if (
            work.batch_size != "full"
            or self._reference is not REFERENCE
            or sampler.examples.count <= CHUNK_SIZE
        ):
            return sampler
        if client not in self._chunk_sizes:
            self.model.load(state or self.model.state(), training=True)
            runner = BatchRunner(self.model, replace(sampler, round=0))
            self._chunk_sizes[client] = batch_sizes.for_full_batch(runner, self.model.state).accept()
        return replace(sampler, chunk_size=self._chunk_sizes[client])

    def _choose(self, client: str, work: LocalWork, state: ModelState | None) -> tuple[BatchSampler, Engine]:
        key = client, work.batch_size, work.accumulate, work.precision
        if key in self._engines:
            return self._sampler_for(client, work, state), self._engines[key]
        with stopping_if_lost(self._config.chosen_device, f"Preparing client {client}"):
            sampler, selector = self._sampler_for(client, work, state), self._selector
            self._engines[key] = selector.choose(sampler, work) if selector else self._reference
        return sampler, self._engines[key]


def split_blocks(sizes: Sequence[int], most: int) -> list[list[int]]:
    """Deal the positions, largest size first, into few blocks of at most `most`, with similar totals."""
    count = -(-len(sizes) // most)
    if count > 1:  # An even number divides better between workers, whose own number must not matter.
        count = min(len(sizes), count + count % 2)
    blocks: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, number) for number in range(count)]
    for position in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        total, number = heappop(totals)
        blocks[number].append(position)
        if len(blocks[number]) < most:
            heappush(totals, (total + sizes[position], number))
    return blocks
