"""Holds a process's model and data, and picks the engine that trains each client."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedtide_client.probes.curvature import hessian_times
from fedtide_client.task import Task
from fedtide_client.training.batches import Examples
from fedtide_client.training.fast.engines import SINGLE, Plan, Planner
from fedtide_client.training.fast.tracer import threads
from fedtide_client.training.model import LocalModel, choose_device
from fedtide_client.training.reference import differentiate, train_client
from fedtide_client.training.sampler import BatchSampler
from fedtide_client.training.seeding import seeded
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState

log = logging.getLogger(__name__)

Job = Callable[[LocalModel], list[Update]]


class Trainer:
    """Turns the server's orders into updates. It serves one thread at a time.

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
        self._new_replica = partial(LocalModel, task, seed, choose_device(device), frozen)
        self._replica = self._new_replica()
        self._replicas = [self._replica]
        self._workers = workers if self._replica.device.type == "cpu" else 1
        self._pool = threads(self._workers)
        self._data: dict[str, Examples] = {}
        self._planner = Planner(self._replica, stack=together) if engine == "auto" else None
        self._prepared = False
        self.layout = self._replica.layout
        self.engine: str = "single"

    def prepare(self, client: str, work: LocalWork) -> None:
        """Set `engine` to the one that trains this client."""
        self.engine = self._plan(self._turn(client, work.round), work).engine
        self._prepared = True

    def examples(self, client: str) -> int:
        return self._turn(client, 0).examples.count

    def train(
        self,
        weights: ModelState,
        work: LocalWork,
        clients: Sequence[str],
        shifts: Sequence[Tensor] | None = None,
    ) -> list[Update | Exception]:
        """Each client's update, or the exception that its data or the task's code raised."""
        results: dict[int, Update | Exception] = {}
        turns: dict[int, BatchSampler] = {}
        groups: dict[Plan, list[int]] = defaultdict(list)
        for place, client in enumerate(clients):
            try:
                if not self._prepared:
                    self.prepare(client, work)
                turns[place] = self._turn(client, work.round, None if shifts is None else shifts[place])
                plan = self._plan(turns[place], work)
            except Exception as error:
                results[place] = error
            else:
                groups[plan].append(place)

        blocks = [
            (plan, block)
            for plan, places in groups.items()
            if plan.engine != "single"
            for block in plan.blocks(places)
        ]
        jobs = [partial(plan.run, weights, work, [turns[n] for n in block]) for plan, block in blocks]
        for (_, block), updates in zip(blocks, self._spread(jobs), strict=True):
            results.update(zip(block, updates, strict=False))

        # Also whoever failed above: the model's own code tells whose fault it was, with the user's frames.
        for place in sorted(turns.keys() - results.keys()):
            results[place] = self._train_single(weights, work, turns[place])
        return [results[place] for place in range(len(clients))]

    def gradient(self, weights: ModelState, client: str, rows: Sequence[int] | None, round: int) -> Tensor:
        """The mean gradient of the training loss over some of a client's rows, or over all of them."""
        turn, replica = self._turn(client, round), self._replica
        chosen = np.arange(turn.examples.count) if rows is None else np.array(rows, dtype=np.int64)
        with seeded(turn.model_seed, replica.device):
            replica.load(weights, training=True)
            _, gradients = differentiate(replica, replica.objective, turn.whole(chosen))
        return torch.cat([gradient.flatten() for gradient in gradients]).cpu()

    def hessian_times(
        self, weights: ModelState, client: str, rows: Sequence[int], round: int, direction: Tensor
    ) -> Tensor:
        """The derivative of `gradient` along `direction`."""
        turn = self._turn(client, round)
        with seeded(turn.model_seed, self._replica.device):
            self._replica.load(weights, training=True)
            return hessian_times(self._replica, turn.whole(np.array(rows, dtype=np.int64)), direction)

    def _turn(self, client: str, round: int, shift: Tensor | None = None) -> BatchSampler:
        if client not in self._data:
            load = partial(self._task.client_data, client)
            self._data[client] = Examples(self._task, load, self._seed, client, f"client_data({client!r})")
        return BatchSampler(self._task, self._seed, round, client, self._data[client], shift)

    def _plan(self, turn: BatchSampler, work: LocalWork) -> Plan:
        return self._planner.plan(turn, work) if self._planner else SINGLE

    def _train_single(self, weights: ModelState, work: LocalWork, turn: BatchSampler) -> Update | Exception:
        try:
            with seeded(turn.model_seed, self._replica.device):
                return train_client(self._replica, self._replica.objective, weights, work, turn)
        except Exception as error:
            return error

    def _spread(self, jobs: Sequence[Job]) -> Iterable[list[Update]]:
        """Each job's updates, or none if it failed. Torch releases the GIL, so threads use the cores."""
        while len(self._replicas) < min(self._workers, len(jobs)):
            self._replicas.append(self._new_replica())
        idle: SimpleQueue[LocalModel] = SimpleQueue()
        for replica in self._replicas:
            idle.put(replica)

        def attempt(job: Job) -> list[Update]:
            replica = idle.get()
            try:
                return job(replica)
            except Exception:
                log.debug("Training again with the model's own code", exc_info=True)
                return []
            finally:
                idle.put(replica)

        return (self._pool.map if min(self._workers, len(jobs)) > 1 else map)(attempt, jobs)
