"""Fedtide's methods in the place of Flower's FedAvg, for a ServerApp and ClientApp of the user's own."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedtide.experiment.method import within_budget
from fedtide.flower.arguments import MethodArguments
from fedtide.flower.logs import show_logs
from fedtide.flower.node_roster import AnonymousRoster, NamedRoster, NodeRoster
from fedtide.flower.trainable import Trainable, layout_of
from fedtide_proto.errors import InputError, MalformedError
from fedtide_proto.model_layout import ModelState
from fedtide_proto.randomness import generator
from fedtide_server.divergence import DivergenceCheck
from fedtide_server.transport.grid import EventGrid
from fedtide_strategies.flower.formats import ROUND, Keys, StockFormat, weight_of
from fedtide_strategies.flower.strategy import RecipeStrategy
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Plan
from fedtide_strategies.stages.aggregation import mean_metrics

log = logging.getLogger("fedtide")

Aggregate = Callable[[list[RecordDict], str], MetricRecord]


class Strategy(FlowerStrategy):
    """Takes FedAvg's arguments, and as `options` the keys of an experiment's [strategy] table.

    `clients` is the size of the whole fleet, connected or not, or else its ids. With ids, or with `ask_ids`,
    each node is asked who it is. `trainable` is the model, or the names of its trainable arrays, or "all".

    >>> strategy = fedtide.flower.Strategy("amplified", amplification=2, clients=100, fraction_train=0.1)
    >>> isinstance(strategy, FlowerStrategy)
    True
    """

    def __init__(
        self,
        name: str | Recipe = "auto",
        *,
        clients: int | Sequence[str] | None = None,
        ask_ids: bool = False,
        target: str | Sequence[float] = "examples",
        trainable: Trainable = None,
        seed: int = 0,
        max_update_norm: float | None = None,
        memory_budget_gb: float | None = None,
        fraction_train: float = 1.0,
        fraction_evaluate: float = 1.0,
        min_train_nodes: int = 2,
        min_evaluate_nodes: int = 2,
        min_available_nodes: int = 2,
        weighted_by_key: str = "num-examples",
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        train_metrics_aggr_fn: Aggregate | None = None,
        evaluate_metrics_aggr_fn: Aggregate | None = None,
        **options: Any,
    ) -> None:
        show_logs()
        for key, fraction in ("fraction_train", fraction_train), ("fraction_evaluate", fraction_evaluate):
            if not 0 <= fraction <= 1:
                raise InputError(f"{key} is {fraction}, and must be from 0 to 1.")
        limits = {"max_update_norm": max_update_norm, "memory_budget_gb": memory_budget_gb}
        self._method = method = MethodArguments(name, options, target, seed, limits)
        self._clients = clients
        self._named = ask_ids or method.is_per_client or not isinstance(clients, int | None)
        self._trainable = trainable
        self._train = fraction_train, min_train_nodes
        self._evaluate = fraction_evaluate, min_evaluate_nodes
        self._min_available = min_available_nodes
        self._keys = Keys(arrayrecord_key, configrecord_key, weighted_by_key)
        self._aggregate_train = train_metrics_aggr_fn or _mean_metrics
        self._aggregate_evaluate = evaluate_metrics_aggr_fn or _mean_metrics
        if clients is not None or not method.is_per_client:
            method.build(1 if clients is None else clients, 1)
        if clients is None and (self._named or not method.is_plain):
            raise InputError(
                f"{name} weighs each client against the whole fleet, whose size the connected nodes do not "
                "tell. Add clients=COUNT, counting those that are offline."
            )
        self._inner: RecipeStrategy | None = None
        self._roster: NodeRoster = AnonymousRoster([], "uniform")
        self._latest: dict[str, bytes] = {}
        self._average: ModelState | None = None
        """The running average of the models that Flower has passed back, after any wrapper's noise."""
        self._pending_plan: Plan | None = None
        """The last round's plan, until Flower passes that round's model back."""

    @property
    def averaged_arrays(self) -> ArrayRecord:
        """The running average of the model, which is steadier than the last one when clients come and go.

        Under a wrapper that adds noise, it is made of the noised models only.
        """
        if self._inner and self._average:
            return self._inner.format.write_model(self._average)
        return ArrayRecord()

    def summary(self) -> None:
        method, size = self._method, self._size()
        fleet = "the connected nodes" if size is None else f"{size} clients"
        log.info("\t└──> Fedtide's %s on %s, with the target %s", method.name, fleet, method.target)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        # Starting again from the last result carries on. From any other model, it is a new run.
        if server_round == 1 and _contents(arrays) != self._latest:
            self._inner = self._pending_plan = None
        if not self._train[0]:
            return []
        inner = self._wait_for_nodes(arrays, grid, self._train[1])
        return inner.configure_train(server_round, arrays, _with_round(config, server_round), grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._inner is None or not self._train[0]:
            return None, None
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        result, arrays = self._inner.commit(self._inner.read_replies(by_node.values())), self._inner.arrays
        self._latest, self._pending_plan = _contents(arrays), result.plan
        counts = len(result.weights), len(result.plan.asked), len(self._roster.ids)
        log.info("%d of %d asked were counted, on a roster of %d.", *counts)
        self._divergence.check_round(result)
        valid = [by_node[self._roster.nodes[client]].content for client in result.weights]
        return arrays, self._aggregate_train(valid, self._keys.weight) if valid else None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._adopt_model(arrays)
        if not self._evaluate[0]:
            return []
        inner = self._wait_for_nodes(arrays, grid, self._evaluate[1])
        requests = inner.configure_evaluate(server_round, arrays, _with_round(config, server_round), grid)
        chosen = generator(self._method.seed, "evaluation", server_round).permutation(len(requests))
        return [requests[n] for n in sorted(chosen[: _sample_size(len(self._roster.ids), *self._evaluate)])]

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        places, valid = {node: place for place, node in enumerate(self._roster.nodes)}, []
        for reply in sorted(replies, key=lambda reply: places.get(reply.metadata.src_node_id, -1)):
            try:
                if reply.has_error():
                    raise MalformedError(reply.error.reason)
                weight_of(reply.content, self._keys.weight)
                valid.append(reply.content)
            except MalformedError as error:
                log.warning("Round %d: an evaluation was not counted: %s.", server_round, error)
        return self._aggregate_evaluate(valid, self._keys.weight) if valid else None

    def _size(self) -> int | None:
        return self._clients if isinstance(self._clients, int | None) else len(self._clients)

    def _wait_for_nodes(self, arrays: ArrayRecord, grid: Grid, least: int) -> RecipeStrategy:
        """Wait until enough nodes are connected. Return the inner strategy, with `arrays` as its model."""
        if self._inner is None:
            self._inner = self._new_inner(arrays, self._clients or 1)
            self._latest, self._average = _contents(arrays), self._inner.state.average
        self._adopt_model(arrays)
        needed, logged = max(1, least, self._min_available), -1
        needed = min(needed, self._size() or needed)
        while True:
            nodes = list(grid.get_node_ids())
            if self._clients is None and len(nodes) > len(self._roster.ids):
                self._grow(self._inner, len(nodes))
            self._roster.refresh(grid, nodes)
            if (connected := int(self._roster.connected.sum())) >= needed:
                return self._inner
            if connected != logged:
                log.info("Waiting for clients: %d of the %d needed are connected.", connected, needed)
                logged = connected
            sleep = grid.wait if isinstance(grid, EventGrid) else time.sleep
            sleep(1)

    def _adopt_model(self, arrays: ArrayRecord) -> None:
        """Continue from the model that Flower passes back, which a wrapper may have changed."""
        inner, plan, self._pending_plan = self._inner, self._pending_plan, None
        if inner is None or self._average is None:
            return
        if _contents(arrays) != self._latest:
            if inner.algorithm.recipe.remembers_clients or _holds_tensors(inner.state.stages):
                raise InputError(
                    "A wrapper has changed the model, as Flower's for differential privacy do by adding "
                    f"noise. {self._method.name} remembers updates from before that change, which would "
                    'void the guarantee. Wrap "fedavg", or run an experiment with a [privacy] table.'
                )
            inner.adopt(arrays, self._average, plan)
            self._latest = _contents(arrays)
        self._average = inner.state.average

    def _new_inner(self, arrays: ArrayRecord, clients: int | Sequence[str]) -> RecipeStrategy:
        size = clients if isinstance(clients, int) else len(clients)
        experiment, algorithm = self._method.build(clients, _sample_size(size, *self._train))
        layout = layout_of(arrays, self._trainable, averaged_alike=self._method.is_plain)
        algorithm = within_budget(algorithm, layout, experiment)
        format = StockFormat(layout, self._keys)
        roster_type = NamedRoster if self._named else AnonymousRoster
        self._roster = roster_type(
            experiment.clients.ids, experiment.clients.target, algorithm.recipe.attackers
        )
        self._divergence = DivergenceCheck(self._roster, layout, resumable=False)
        state, bound = algorithm.init(format.read_model(arrays)), experiment.server.max_update_norm
        return RecipeStrategy(algorithm, state, self._roster, format, max_update_norm=bound)

    def _grow(self, inner: RecipeStrategy, size: int) -> None:
        inner.grow(size - len(self._roster.ids))
        self._roster.add([str(place) for place in range(len(self._roster.ids), size)])
        inner.resize(size, 0, _sample_size(size, *self._train))


def _mean_metrics(replies: list[RecordDict], key: str) -> MetricRecord:
    metrics = [
        {
            name: value
            for record in reply.metric_records.values()
            for name, value in record.items()
            if name != key
        }
        for reply in replies
    ]
    return MetricRecord(mean_metrics(metrics, [weight_of(reply, key) for reply in replies]))


def _holds_tensors(state: object) -> bool:
    return isinstance(state, torch.Tensor) or (
        isinstance(state, Mapping) and any(map(_holds_tensors, state.values()))
    )


def _sample_size(clients: int, fraction: float, least: int) -> int:
    return min(clients, max(1, int(clients * fraction), least))


def _with_round(config: ConfigRecord, server_round: int) -> ConfigRecord:
    return ConfigRecord({**config, ROUND: server_round})


def _contents(arrays: ArrayRecord) -> dict[str, bytes]:
    """Each array's bytes, to detect a changed model. Identical objects compare at no cost."""
    return {name: array.data for name, array in arrays.items()}
