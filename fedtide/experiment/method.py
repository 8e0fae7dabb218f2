"""The algorithm that an experiment's [strategy], [local] and [warmup] tables describe."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedtide.experiment import code
from fedtide.experiment.attackers import check_attackers
from fedtide.experiment.local_work import check_local, local_schedule
from fedtide.experiment.options import as_written, bind, find_recipe
from fedtide.experiment.privacy import covered_recipe, terms_of
from fedtide.experiment.schema import DEFAULT_STRATEGY, FROM_PYTHON, Experiment, StrategySection
from fedtide_proto.errors import InputError, listing, suggestion
from fedtide_proto.model_layout import Layout
from fedtide_server.roster.availability import Schedule
from fedtide_server.target import target_weights
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.privacy.recipes import private_auto
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Declared, Need, Stage
from fedtide_strategies.stages.cohorts import BalancedByTarget
from fedtide_strategies.stages.model_average import RunningAverage
from fedtide_strategies.stages.screening import Screening
from fedtide_strategies.stages.selection import SELECTIONS, Balanced, Selection
from fedtide_strategies.stages.weighting import Weighting

log = logging.getLogger("fedtide")

_Stage = TypeVar("_Stage", bound=Stage)


def build_recipe(
    experiment: Experiment,
    recipe: Recipe | None = None,
    selection: Selection | None = None,
    weighting: Weighting | None = None,
) -> tuple[Recipe, StrategySection]:
    """The recipe, and its table with the defaults filled in. What is given here replaces the table's."""
    section = experiment.strategy
    recipe, filled = (
        (recipe, section.model_copy()) if recipe else _named_recipe(section, experiment.option_folder(""))
    )
    check_attackers(experiment, recipe, weighting)
    if section.name == DEFAULT_STRATEGY and terms_of(experiment).unit == "client":
        recipe = private_auto()
    elif section.name == DEFAULT_STRATEGY and terms_of(experiment).unit == "example":
        # DP-SGD bounds every site's pull, and gives each the same number of turns. What is left to screen
        # is a small site's own noise.
        recipe = recipe.replace(screening=None, selection=Balanced())
        for form in filter(None, (recipe, recipe.fallback)):
            form.stages["aggregation"] = replace(form.stages["aggregation"], noisy=True)
    # A run's own file names the recipe's selection, which needs no loading.
    if selection is None and section.selection not in (None, _name_of(recipe.stages["selection"])):
        known = SELECTIONS.get(str(section.selection))
        selection = known() if known else _own_stage(str(section.selection), "selection", Selection)  # type: ignore[type-abstract]
    else:
        filled.selection = _name_of(selection or recipe.stages["selection"])
    if weighting is not None:
        filled.weighting = _name_of(weighting)
    elif section.weighting:
        weighting = _own_stage(section.weighting, "weighting", Weighting)  # type: ignore[type-abstract]
    if section.screen is not None:
        screening = recipe.stages.get("screening") or Screening()
        if section.screen is not True:
            screening = replace(screening, ratio=section.screen) if section.screen else None
        recipe = recipe.replace(screening=screening)
    changes = {"selection": selection, "weighting": weighting, "period": section.period}
    recipe = recipe.replace(**{slot: given for slot, given in changes.items() if given})
    return covered_recipe(experiment, recipe), filled


def build_algorithm(experiment: Experiment, recipe: Recipe, schedule: Schedule) -> Algorithm:
    check_local(experiment, recipe.needs)
    server = experiment.server
    if (server.buffer or server.late_updates) and Need.FRESH_UPDATES in recipe.needs:
        key = "buffer" if server.buffer else "late_updates"
        raise InputError(
            f"{experiment.strategy.name} needs each round's updates to come from that round's model, which "
            f"server.{key} does not give. Remove it, or use auto."
        )
    late = recipe.late_updates and Need.FRESH_UPDATES not in recipe.needs
    recipe = recipe.replace(
        late_updates=bool(server.buffer) or (late if server.late_updates is None else server.late_updates)
    )
    if rate := experiment.evaluation.average_rate:
        recipe = recipe.replace(average=RunningAverage(rate))
    algorithm = Algorithm(
        recipe,
        clients=len(experiment.clients.ids),
        per_round=min(experiment.clients.cohort, len(experiment.clients.ids)),
        work=local_schedule(experiment),
        seed=experiment.seed,
        over_select=experiment.server.over_select,
        warmup=experiment.warmup.rounds,
        declared=_declared(experiment, recipe, schedule),
    )
    first_step = algorithm.schedule.init(1)["end"]
    if Need.HELD_MODEL in recipe.needs and 0 < experiment.rounds < first_step and not algorithm.warmup:
        raise InputError(
            f"{experiment.strategy.name} takes its first step in round {first_step}, so {experiment.rounds} "
            "rounds would train nothing. Raise `rounds`, or lower strategy.period."
        )
    return algorithm


def within_budget(algorithm: Algorithm, layout: Layout, experiment: Experiment) -> Algorithm:
    """The algorithm for this model: in its precision, and remembering no more than the server may hold."""
    recipe, name, budget = algorithm.recipe, experiment.strategy.name, experiment.server.memory_budget_gb
    members = algorithm.clients - algorithm.excluded
    gigabytes = layout.size("parameters") * layout.dtype.itemsize / 1e9
    recipe, fallback = recipe.within(budget, gigabytes), recipe.fallback
    if (needed := recipe.vectors(members) * gigabytes) > budget:
        cause = f"needs {needed:,.3g} GB to remember its clients, over server.memory_budget_gb = {budget:g}"
        if fallback is None:
            remedy = "remove strategy.attackers" if recipe.attackers else "use auto"
            raise InputError(f"{name} {cause}. Raise that, or {remedy}.")
        recipe = fallback.within(budget, gigabytes)
        log.warning("%s %s, so it will keep %d copies of the model.", name, cause, recipe.vectors(members))
    return replace(algorithm, recipe=recipe, dtype=layout.dtype)


def _named_recipe(section: StrategySection, folder: Path) -> tuple[Recipe, StrategySection]:
    name = section.name
    if name == FROM_PYTHON:
        raise InputError("This experiment's recipe was given in Python. Pass it again, or set strategy.name.")
    make, common = find_recipe(name, folder), tuple(StrategySection.model_fields)
    options = bind(make, section.model_extra or {}, "strategy", f"the strategy {name}", also_known=common)
    if not isinstance(recipe := make(**options), Recipe):
        raise InputError(f"{name} returned {type(recipe).__name__}. It must return a fedtide.Recipe.")
    return recipe, section.model_copy(update={key: as_written(value) for key, value in options.items()})


def _declared(experiment: Experiment, recipe: Recipe, schedule: Schedule) -> Declared:
    if not recipe.uses_schedule:
        return Declared()
    if Need.PROBABILITIES not in recipe.needs:
        return Declared(schedule.pattern.cycle)
    ids, server, given = experiment.clients.ids, experiment.server, recipe.stages["weighting"].probabilities
    selection = _name_of(recipe.stages["selection"])
    if isinstance(given, list) and len(given) != len(ids):
        raise InputError(
            f"strategy.probabilities has {len(given)} numbers. Give one, or one for each of {len(ids)}."
        )
    if given is None:
        derived = schedule.inclusion_probability(experiment.clients.cohort, selection == "uniform")
        probability = derived
    else:
        derived, probability = None, np.broadcast_to(given, len(ids))
    if probability is not None:
        target = target_weights(experiment.clients.target, np.zeros(len(ids)))
        if never := [ids[n] for n in np.flatnonzero((probability <= 0) & (target > 0))]:
            raise InputError(
                f"Client {listing(never)} has inclusion probability 0 but counts in the objective, and no "
                "weight can make up for that. Raise its probability, or give it 0 in clients.target."
            )
    # These all change who is counted in ways that the schedule does not describe.
    unknown = server.over_select or server.min_replies > 1 or selection not in SELECTIONS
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
    names[BalancedByTarget] = "balanced"
    return names.get(type(stage)) or f"{type(stage).__module__}:{type(stage).__qualname__}"
