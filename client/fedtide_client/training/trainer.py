"""Holds a process's model and data, and turns the server's orders into updates."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedtide_client.task import Task
from fedtide_client.training.examples import Examples, pieces
from fedtide_client.training.replica import Replica, choose_device
from fedtide_client.training.seeding import seeded
from fedtide_client.training.single import backpropagate, train_client
from fedtide_client.training.turn import Turn
from fedtide_proto.layout import Weights
from fedtide_proto.work import LocalWork, Update


class Trainer:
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
        self._replica = Replica(task, seed, choose_device(device), frozen)
        self._data: dict[str, Examples] = {}
        self.layout = self._replica.layout
        self.engine = "single"

    def prepare(self, client: str, work: LocalWork) -> None:
        self._load(client)

    def examples(self, client: str) -> int:
        return self._load(client).count

    def train(
        self,
        weights: Weights,
        work: LocalWork,
        clients: Sequence[str],
        shifts: Sequence[Tensor] | None = None,
    ) -> list[Update | Exception]:
        results: list[Update | Exception] = []
        for place, client in enumerate(clients):
            try:
                shift = None if shifts is None else shifts[place]
                turn = Turn(self._task, self._seed, work.round, client, self._load(client), shift)
                with seeded(turn.model_seed, self._replica.device):
                    results.append(train_client(self._replica, self._replica.forward, weights, work, turn))
            except Exception as error:
                results.append(error)
        return results

    def gradient(self, weights: Weights, client: str, rows: Sequence[int] | None, round: int) -> Tensor:
        """The mean gradient of the training loss over some of a client's rows, or over all of them."""
        turn = Turn(self._task, self._seed, round, client, self._load(client))
        chosen = np.arange(turn.examples.count) if rows is None else np.array(rows, dtype=np.int64)
        replica = self._replica
        gradient = torch.empty_like(weights.parameters, device=replica.device)
        with seeded(turn.model_seed, replica.device):
            replica.load(weights, training=True)
            backpropagate(replica, replica.forward, turn, pieces(chosen), replica.parts(gradient))
        return gradient.cpu()

    def _load(self, client: str) -> Examples:
        if client not in self._data:
            load = partial(self._task.client_data, client)
            self._data[client] = Examples(self._task, load, self._seed, client, f"client_data({client!r})")
        return self._data[client]
