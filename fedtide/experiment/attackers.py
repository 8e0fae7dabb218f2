"""Refuses an experiment in which `strategy.attackers` could not keep its promise."""

import numpy as np

from fedtide.experiment.privacy import terms_of
from fedtide.experiment.schema import Experiment
from fedtide_proto.errors import InputError
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.stages.robust.bounds import top_share
from fedtide_strategies.stages.robust.published import Krum
from fedtide_strategies.stages.robust.stand_ins import MOST_CLIENTS, FilteredStandIns
from fedtide_strategies.stages.weighting import Weighting


def check_attackers(experiment: Experiment, recipe: Recipe, weighting: Weighting | None) -> None:
    if not (attackers := recipe.attackers):
        return
    key, target, terms = f"strategy.attackers = {attackers}", experiment.clients.target, terms_of(experiment)
    weights = np.ones(len(experiment.clients.ids)) if isinstance(target, str) else np.array(target, float)
    spare = 3 if isinstance(recipe.stages["aggregation"], Krum) else 1
    if (clients := np.count_nonzero(weights)) < 2 * attackers + spare:
        raise InputError(
            f"{key} needs a roster of at least {2 * attackers + spare} clients, so that most are honest. "
            f"This one has {clients}, and bears at most {max(0, int(clients - spare) // 2)}."
        )
    if not isinstance(recipe.stages["aggregation"], FilteredStandIns):
        return
    if (share := top_share(weights, attackers)) >= 0.5:
        raise InputError(
            f"Under {key}, the attackers could have {share:.0%} of clients.target. They must have under "
            "half, so lower strategy.attackers or the largest weights."
        )
    if clients > MOST_CLIENTS:
        raise InputError(f"{key} compares every pair of clients, and takes at most {MOST_CLIENTS:,} of them.")
    hides = "hides each client's own update"
    conflicts = {
        "privacy.secure_aggregation": terms.secure_aggregation and hides,
        'privacy.unit = "client"': terms.unit == "client" and hides,
        "warmup.rounds": experiment.warmup.rounds and "runs plain FedAvg, which has no defence",
        "strategy.screen": experiment.strategy.screen and "would let attackers have honest clients set aside",
        "strategy.weighting": (weighting or experiment.strategy.weighting)
        and "would be ignored by the filter",
    }
    for other, reason in conflicts.items():
        if reason:
            raise InputError(f"{key} cannot be used with {other}, which {reason}. Remove one of them.")
