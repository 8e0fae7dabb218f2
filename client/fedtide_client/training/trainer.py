"""Holds a process's model and data, and trains each client with its engine."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Literal

import torch
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.batches import BatchSampler, Examples
from fedtide_client.training.model import LocalModel, choose_device
from fedtide_client.training.reference import REFERENCE, Client, Engine
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

log = logging.getLogger(__name__)


class Trainer:
    """Turns the server's requests into updates. Only one thread at a time may call it.

    A client's engine follows from the model, the loss and the shape of that client's batches, never from
    timing, data values or who was trained before. `together` allows clients to be stacked, after which the
    last bits of an update may depend on the rest of the cohort. `workers` never changes a bit.
    """

    def __init__(
        self,
        task: Task,
        *,
        seed: int,
        device: str = "auto",
        frozen: Mapping[str, Tensor] | None = None,
        together: bool = False,
        engine: Literal["auto", "single"] = "auto",
        workers: int = 1,
    ) -> None:
        self._task, self._seed = task, seed
        self._new_model = partial(LocalModel, task, seed, choose_device(device), frozen)
        self.model = self._new_model()
        self.layout, self.engine = self.model.layout, REFERENCE.name
        self._data: dict[str, Examples] = {}
        self._engines: dict[tuple[str, int | str], Engine] = {}
        self._choose_engine: Callable[[BatchSampler, LocalWork], Engine] = lambda sampler, work: REFERENCE
        if engine == "auto":
            with suppress(ImportError):  # Without fast/, training is only slower.
                from fedtide_client.training.fast.selection import EngineSelector

                self._choose_engine = EngineSelector(self.model, stack=together).choose

        self._workers = workers if self.model.device.type == "cpu" else 1
        # Torch must use as many cores in each worker as in this thread, since its bits depend on that.
        self._pool = ThreadPoolExecutor(
            workers, "fedtide-train", torch.set_num_threads, (torch.get_num_threads(),)
        )
        self._idle_models: SimpleQueue[LocalModel] = SimpleQueue()
        self._idle_models.put(self.model)

    def prepare(self, client: str, work: LocalWork) -> None:
        """Set `engine` to the name of the one that trains this client."""
        self.engine = self._engine_for(self.sampler(client, work.round), work).name

    def examples(self, client: str) -> int:
        return self.sampler(client, 0).examples.count

    def sampler(self, client: str, round: int) -> BatchSampler:
        """Return the source of a client's batches. The first call for a client loads its data."""
        if client not in self._data:
            load = partial(self._task.client_data, client)
            self._data[client] = Examples(self._task, load, self._seed, client, f"client_data({client!r})")
        return BatchSampler(self._data[client], self._task.augment, self._seed, round, client)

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
                sampler = self.sampler(client, work.round)
            except Exception as error:
                results[index] = error
            else:
                loaded[index] = sampler, None if shifts is None else shifts[index]
                groups[self._engine_for(sampler, work)].append(index)

        def train_block(engine: Engine, block: list[int]) -> None:
            model = self._idle_models.get()
            try:
                updates = engine.train(model, state, work, [loaded[index] for index in block])
                results.update(zip(block, updates, strict=True))
            except Exception:
                log.debug("The %s engine failed, so the reference loop runs", engine.name, exc_info=True)
            finally:
                self._idle_models.put(model)

        groups.pop(REFERENCE, None)
        self._run_on_workers(
            [partial(train_block, e, block) for e in groups for block in _split(groups[e], e.block_size)]
        )
        # This also repeats the blocks that failed: the model's own code shows whose fault it was, and where.
        for index in sorted(loaded.keys() - results.keys()):
            try:
                [results[index]] = REFERENCE.train(self.model, state, work, [loaded[index]])
            except Exception as error:
                results[index] = error
        return [results[index] for index in range(len(clients))]

    def _engine_for(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        key = sampler.client, work.batch_size
        if key not in self._engines:
            self._engines[key] = self._choose_engine(sampler, work)
        return self._engines[key]

    def _run_on_workers(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Run the jobs on threads with a model each. Torch releases the GIL, so threads use the cores."""
        threads = min(self._workers, len(jobs))
        while self._idle_models.qsize() < threads:
            self._idle_models.put(self._new_model())
        list((self._pool.map if threads > 1 else map)(lambda job: job(), jobs))


def _split(indices: list[int], most: int) -> list[list[int]]:
    """Split into the fewest blocks of at most `most`, of near-equal size."""
    count = -(-len(indices) // most)
    return [indices[first::count] for first in range(count)]
