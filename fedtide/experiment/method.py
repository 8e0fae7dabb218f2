"""The algorithm that an experiment's [strategy], [local] and [warmup] tables describe."""

import logging
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from fedtide.experiment import code
from fedtide.experiment.options import bind
from fedtide.experiment.schema import Experiment, Local, Strategy, Warmup
from fedtide_proto.errors import InputError, listing, suggestion
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import Layout
from fedtide_server.clients.availability import Schedule
from fedtide_server.clients.target import target_weights
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.recipes import RECIPES, Recipe
from fedtide_strategies.round import Declared, Selection, Stage, Weighting
from fedtide_strategies.stages.model_average import FixedAverage
from fedtide_strategies.stages.selection import SELECTIONS, Uniform
from fedtide_strategies.stages.server_optimizer import HeldWindow
from fedtide_strategies.stages.weighting import InverseProbability

log = logging.getLogger("fedtide")

_Stage = TypeVar("_Stage", bound=Stage)


def build_recipe(
    table: Strategy, selection: Selection | None = None, weighting: Weighting | None = None
) -> tuple[Recipe, Strategy]:
    """The recipe, and its table with the defaults filled in. Stages given here replace the table's."""
    if table.name not in RECIPES:
        raise InputError(f"Unknown strategy {table.name!r}. {suggestion(table.name, RECIPES)}")
    make, owner = RECIPES[table.name], f"the strategy {table.name}"
    options = bind(make, table.model_extra or {}, "strategy", owner, also_known=tuple(Strategy.model_fields))
    recipe = make(**options)
    filled = table.model_copy(update=options)

    if selection is None and table.selection:
        selection = SELECTIONS[table.selection]() if table.selection in SELECTIONS else None
        selection = selection or _own_stage(table.selection, "selection", Selection)  # type: ignore[type-abstract]
    else:
        filled.selection = _name_of(selection or recipe.selection)
    if weighting is not None:
        filled.weighting = _name_of(weighting)
    elif table.weighting:
        weighting = _own_stage(table.weighting, "weighting", Weighting)  # type: ignore[type-abstract]
    return replace(
        recipe,
        selection=selection or recipe.selection,
        weighting=weighting or recipe.weighting,
        period=table.period or recipe.period,
    ), filled


def build_algorithm(experiment: Experiment, recipe: Recipe, schedule: Schedule) -> Algorithm:
    local = experiment.local
    if recipe.correction and (local.momentum or local.clip or local.optimizer != "sgd"):
        key = "momentum" if local.momentum else "clip" if local.clip else "optimizer"
        raise InputError(
            f"local.{key} would make {experiment.strategy.name} wrong: its control variates take a client's "
            f"update for the sum of its raw gradients, as only plain SGD gives. Remove local.{key}."
        )
    if rate := experiment.evaluation.average_rate:
        recipe = replace(recipe, average=FixedAverage(rate))
    algorithm = Algorithm(
        recipe,
        clients=len(experiment.clients.ids),
        per_round=experiment.clients.cohort,
        work=partial(local_work, local, experiment.warmup),
        seed=experiment.seed,
        over_select=experiment.server.over_select,
        warmup=experiment.warmup.rounds,
        declared=_declared(experiment, recipe, schedule),
    )
    first_step = algorithm.calendar.init(1)["end"]
    if isinstance(recipe.window, HeldWindow) and experiment.rounds < first_step and not algorithm.warmup:
        raise InputError(
            f"{experiment.strategy.name} takes its first step in round {first_step}, so {experiment.rounds} "
            "rounds would train nothing. Raise `rounds`, or lower strategy.period."
        )
    return algorithm


def within_budget(algorithm: Algorithm, layout: Layout, experiment: Experiment) -> Algorithm:
    """The algorithm for this model: in its precision, and remembering no more than the server may hold."""
    algorithm = replace(algorithm, dtype=layout.dtype)
    vectors = algorithm.recipe.vectors_per_client * algorithm.clients
    needed, budget = (
        vectors * layout.size("parameters") * layout.dtype.itemsize / 1e9,
        experiment.server.memory_budget_gb,
    )
    if needed <= budget:
        return algorithm
    cause = f"needs {needed:,.3g} GB to remember every client, over server.memory_budget_gb = {budget:g}"
    if algorithm.recipe.lean is None:
        raise InputError(f"{experiment.strategy.name} {cause}. Raise that, or use auto.")
    log.warning("%s %s, so it will do without remembered updates.", experiment.strategy.name, cause)
    return replace(algorithm, recipe=replace(algorithm.recipe, **algorithm.recipe.lean))


def local_work(local: Local, warmup: Warmup, round: int) -> LocalWork:
    if round <= warmup.rounds:
        lr, batch_size = warmup.lr or local.lr, warmup.batch_size or local.batch_size
    else:
        decays = (round - warmup.rounds - 1) // local.lr_decay_every
        # The floor keeps lr from underflowing to zero, by which control variates would divide.
        lr, batch_size = local.lr * max(local.lr_decay**decays, 1e-12), local.batch_size
    return LocalWork(
        round,
        local.steps,
        batch_size,
        lr,
        0.0,
        local.optimizer,
        local.momentum,
        local.weight_decay,
        local.clip,
    )


def _declared(experiment: Experiment, recipe: Recipe, schedule: Schedule) -> Declared:
    if experiment.strategy.name == "auto":
        return Declared()
    if not isinstance(recipe.weighting, InverseProbability):
        return Declared(schedule.pattern.cycle)
    ids, server, given = experiment.clients.ids, experiment.server, recipe.weighting.given
    if isinstance(given, list) and len(given) != len(ids):
        raise InputError(
            f"strategy.probabilities has {len(given)} numbers. Give one, or one for each of {len(ids)}."
        )
    derived = None
    if given is None:
        uniform = isinstance(recipe.selection, Uniform)
        derived = schedule.inclusion_probability(experiment.clients.cohort, uniform)
    if (probability := derived if given is None else np.broadcast_to(given, len(ids))) is not None:
        target = target_weights(experiment.clients.target, np.zeros(len(ids), np.int64))
        if never := [ids[n] for n in np.flatnonzero((probability <= 0) & (target > 0))]:
            raise InputError(
                f"Client {listing(never)} has inclusion probability 0 but counts in the objective, and no "
                "weight can make up for that. Raise its probability, or give it 0 in clients.target."
            )
    # These all change who is counted in ways that the schedule does not describe.
    unknown = (
        server.over_select or server.min_replies > 1 or type(recipe.selection) not in SELECTIONS.values()
    )
    return Declared(schedule.pattern.cycle, None if unknown else derived)


def _own_stage(reference: str, key: str, kind: type[_Stage]) -> _Stage:
    if ":" not in reference:
        choices = f"{suggestion(reference, SELECTIONS)} " if key == "selection" else ""
        raise InputError(
            f'Unknown strategy.{key} {reference!r}. {choices}For your own, write "stages.py:Name".'
        )
    if not isinstance(stage := code.find(reference, f"strategy.{key}")(), kind):
        raise InputError(f"strategy.{key}: {reference} must be a subclass of fedtide.{kind.__name__}.")
    return stage


def _name_of(stage: Stage) -> str:
    names: dict[type[Stage], str] = {kind: name for name, kind in SELECTIONS.items()}
    return names.get(type(stage)) or f"{type(stage).__module__}:{type(stage).__qualname__}"
