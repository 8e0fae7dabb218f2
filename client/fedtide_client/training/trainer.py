"""Holds a process's model and data, and trains each client with its engine."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import isnan
from queue import SimpleQueue
from typing import Literal

import torch
from torch import Tensor, nn

from fedtide_client.model.devices import choose_device
from fedtide_client.model.local_model import LocalModel
from fedtide_client.task import Task
from fedtide_client.training.batches import CHUNK_SIZE, BatchSampler, Examples
from fedtide_client.training.full_batch import chunk_size
from fedtide_client.training.own_loop import OwnLoop
from fedtide_client.training.reference import REFERENCE, Client, Engine
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import Layout, ModelState

log = logging.getLogger(__name__)


class Trainer:
    """Turns the server's requests into updates. Only one thread at a time may call it.

    A client's engine follows from the model, the loss and the shape of that client's batches, never from
    timing, data values or who was trained before. `together` allows clients to be stacked, after which the
    last bits of an update may depend on the rest of the cohort. `workers` never changes a bit.
    """

    model: LocalModel
    """Built when the first examples are loaded, since lazy layers need them."""

    def __init__(
        self,
        task: Task,
        *,
        seed: int,
        device: str = "auto",
        frozen: Mapping[str, Tensor] | None = None,
        layout: Layout | None = None,
        batch_size: int = 32,
        together: bool = False,
        engine: Literal["auto", "single"] = "auto",
        workers: int = 1,
        only: Engine | None = None,
    ) -> None:
        """`layout` is the server's. `batch_size` is for trying out a model that takes no other size.

        With `only`, no other engine is ever used.
        """
        self._task, self._seed, self._layout = task, seed, layout
        self._new_model = partial(
            LocalModel, task, seed, choose_device(device), frozen, batch_size=batch_size
        )
        self._reference = only or (OwnLoop(task) if task.train else REFERENCE)
        self.engine = self._reference.name
        self._together, self._fast = together, engine == "auto" and self._reference is REFERENCE
        self._first: Examples | None = None
        self._data: dict[str, Examples] = {}
        self._chunk_sizes: dict[str, int] = {}
        self._smallest_batch = 1
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._choose_engine: Callable[[BatchSampler, LocalWork], Engine] = lambda *_: self._reference
        self._workers = workers
        # Torch must use as many cores in each worker as in this thread, since its bits depend on that.
        self._pool = ThreadPoolExecutor(
            workers, "fedtide-train", torch.set_num_threads, (torch.get_num_threads(),)
        )
        self._idle_models: SimpleQueue[LocalModel] = SimpleQueue()

    def prepare(self, client: str, work: LocalWork) -> None:
        """Set `engine` to the name of the one that trains this client, or raise if none can."""
        if self.examples(client):
            state = self.model.layout.pack(self.model.read()) if work.batch_size == "full" else None
            self.engine = self._engine_for(self._sampler_for(client, work, state), work).name

    def examples(self, client: str) -> int:
        """Count a client's examples, which may be none. The first call for a client loads its data."""
        if client not in self._data:
            examples = Examples.of_client(self._task, self._seed, client)
            if examples.count and self._first is None:
                self._build(examples)
            self._data[client] = examples
        return self._data[client].count

    def sampler(self, client: str, round: int) -> BatchSampler:
        """Return the source of a client's batches."""
        if not self.examples(client):
            self._data[client].require_some()
        augment = self._task.augment
        return BatchSampler(self._data[client], augment, self._seed, round, client, self._smallest_batch)

    def train(
        self,
        state: ModelState,
        work: LocalWork,
        clients: Sequence[str],
        shifts: Sequence[Tensor] | None = None,
    ) -> list[Update | Exception]:
        """Return each client's update, or the exception that its data or the task's code raised."""
        results: dict[int, Update | Exception] = {}
        loaded: dict[int, Client] = {}
        groups: dict[Engine, list[int]] = defaultdict(list)
        for index, client in enumerate(clients):
            try:
                sampler = self._sampler_for(client, work, state)
            except Exception as error:
                results[index] = error
            else:
                loaded[index] = sampler, None if shifts is None else shifts[index]
                groups[self._engine_for(sampler, work)].append(index)

        def train_block(engine: Engine, block: list[int]) -> None:
            model = self._idle_models.get()
            try:
                updates = engine.train(model, state, work, [loaded[index] for index in block])
                # Only the reference loop tells a batch with no label from divergence.
                results.update((n, u) for n, u in zip(block, updates, strict=True) if not isnan(u.loss))
            except Exception:
                log.debug("The %s engine failed, so the reference loop runs", engine.name, exc_info=True)
            finally:
                self._idle_models.put(model)

        groups.pop(self._reference, None)
        self._run_on_workers(
            [partial(train_block, e, block) for e in groups for block in _split(groups[e], e.block_size)]
        )
        # This also repeats the blocks that failed: the model's own code shows whose fault it was, and where.
        for index in sorted(loaded.keys() - results.keys()):
            try:
                [results[index]] = self._reference.train(self.model, state, work, [loaded[index]])
            except Exception as error:
                results[index] = error
        return [results[index] for index in range(len(clients))]

    def _build(self, examples: Examples) -> None:
        self.model = self._new_model(self._layout, examples, check=True)
        self._first = examples
        self._idle_models.put(self.model)
        if self.model.device.type != "cpu":
            self._workers = 1
        if any(isinstance(m, nn.BatchNorm1d | nn.SyncBatchNorm) for m in self.model.module.modules()):
            self._smallest_batch = 2
        if self._fast:
            with suppress(ImportError):  # Without fast/, training is only slower.
                from fedtide_client.training.fast.selection import EngineSelector

                self._choose_engine = EngineSelector(self.model, stack=self._together).choose

    def _sampler_for(self, client: str, work: LocalWork, state: ModelState | None) -> BatchSampler:
        sampler = self.sampler(client, work.round)
        if (
            work.batch_size != "full"
            or self._reference is not REFERENCE
            or sampler.examples.count <= CHUNK_SIZE
        ):
            return sampler
        if client not in self._chunk_sizes:
            assert state is not None
            self._chunk_sizes[client] = chunk_size(self.model, state, replace(sampler, round=0))
        return replace(sampler, chunk_size=self._chunk_sizes[client])

    def _engine_for(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        key = sampler.client, work.batch_size, work.epochs, work.accumulate, work.precision
        if key not in self._engines:
            self._engines[key] = self._choose_engine(sampler, work)
        return self._engines[key]

    def _run_on_workers(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run the jobs on threads with a model each. Torch releases the GIL, so threads use the cores."""
        threads = min(self._workers, len(jobs))
        while self._idle_models.qsize() < threads:
            self._idle_models.put(self._new_model(self.model.layout, self._first))
        list((self._pool.map if threads > 1 else map)(lambda job: job(), jobs))


def _split(indices: list[int], most: int) -> list[list[int]]:
    """Split into the fewest blocks of at most `most`, of near-equal size."""
    count = -(-len(indices) // most)
    return [indices[first::count] for first in range(count)]
