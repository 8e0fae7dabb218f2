"""An experiment's privacy plan: which methods it covers, the noise and limits, and what is withheld."""

import json
import logging
import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedtide.experiment.schema import MOST_CLIENTS, Experiment, Privacy
from fedtide_client.privacy.protection import check_example_level
from fedtide_client.site.folder import ACCOUNTS, SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import Disclosure, Terms, apart_from, check_delta
from fedtide_proto.wire.tls import Identity
from fedtide_server.ledger.private import Spending
from fedtide_server.ledger.record import Reveals
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.privacy.adaptive_clip import FIRST_CLIP, AdaptiveNoisyMean
from fedtide_strategies.privacy.noise_log import NoiseLog
from fedtide_strategies.privacy.stages import NoisyMean, ShareLimit, SiteBudgets, TurnLimits
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.round import Floats, Need
from fedtide_strategies.state import State

if TYPE_CHECKING:  # It imports SciPy, which other runs do without.
    from fedtide_strategies.privacy.accounting import Mechanism

log = logging.getLogger("fedtide")

MOST_ROUNDS = 1_000_000
"""The time to fit the noise grows with the rounds."""
RESTING_SHARE = 0.8
"""By default, at most this share of the roster is waiting out its separation at any time."""

_BUDGETS = "privacy budgets"
_SECURE = "privacy.secure_aggregation"
_UNMET = {
    Need.SINGLE_UPDATES: "each client's own update",
    Need.OWN_WEIGHTS: "to weigh some clients above their share",
}


def terms_of(experiment: Experiment) -> Terms:
    """The [privacy] table as a client reads it. The server adds the turns."""
    table = experiment.privacy or Privacy()
    given = table.model_dump(include={"unit", "epsilon", "delta", "clip", "disclose"}, exclude_none=True)
    if table.clip == "auto":
        given["clip"] = math.inf
    if not table.secure_aggregation:
        return Terms(**given)
    smallest = max(table.min_cohort or 0, experiment.server.min_replies)
    bound = experiment.server.max_update_norm
    return Terms(**given, secure_aggregation=True, min_cohort=smallest, max_update_norm=bound)


def site_policy(experiment: Experiment, folder: Path | None, identity: Identity | None = None) -> SitePolicy:
    """The weakest terms that a client accepts, and the `folder` in which it keeps what outlives a run."""
    table = experiment.privacy or Privacy()
    terms = replace(terms_of(experiment), min_cohort=table.min_cohort or 0)
    return SitePolicy(
        terms,
        SiteFolder(folder) if folder else None,
        identity,
        Path(table.accounts) if table.accounts else None,
        personal=experiment.local.personal or (),
    )


def own_site_policy(
    experiment: Experiment, site: str | Path | None, identity: Identity | None = None
) -> SitePolicy:
    """For a client whose operator started it, and may have named its `site` folder."""
    policy = site_policy(experiment, SiteFolder.at(site).path, identity)
    earlier = policy.accounts or experiment.option_folder("") / ACCOUNTS  # Where release 0.2.0 kept them.
    named = site and not SiteFolder.at(site).is_run
    return replace(policy, accounts=None if named else policy.accounts, other_accounts=[earlier])


def covered_recipe(experiment: Experiment, recipe: Recipe) -> Recipe:
    """If the server may use only sums of updates, return a form of the recipe that needs no more."""
    terms, server = terms_of(experiment), experiment.server
    if not (terms.unit == "client" or terms.secure_aggregation):
        return recipe
    cause = _cause(terms) if terms.unit == "client" else _SECURE
    if server.buffer or server.late_updates:
        key = "buffer" if server.buffer else "late_updates"
        raise InputError(f"{cause} needs a fixed cohort in each round. Remove server.{key}.")
    if experiment.strategy.screen:
        raise InputError(
            f"Screening looks at single updates, which {cause} rules out. Remove strategy.screen."
        )
    unmet = Need.SINGLE_UPDATES | (Need.OWN_WEIGHTS if terms.unit == "client" else Need.NOTHING)
    for form in filter(None, (recipe, recipe.fallback)):
        # Late updates and screening are a recipe's defaults, and it is the same method without them.
        form = form.replace(screening=None, late_updates=False, fallback=None)
        if not form.needs & unmet:
            return form
    slot, need = next((slot, need) for slot, stage in form.stages.items() for need in stage.needs & unmet)
    raise InputError(
        f"{experiment.strategy.name} cannot run under {cause}: its `{slot}` stage needs {_UNMET[need]}. "
        "Leave out strategy.name, or use fedavg."
    )


def check_privacy(experiment: Experiment, task: Task | SurveyedTask) -> None:
    """Refuse whatever would leave a client outside the guarantee."""
    terms, local = terms_of(experiment), experiment.local
    if not terms.protects_updates:
        return
    cause = _cause(terms)

    def refuse_if(condition: object, message: str) -> None:
        if condition:
            raise InputError(message)

    def unless_disclosed(condition: object, what: Disclosure, problem: str, remedy: str) -> None:
        refuse_if(
            condition and not terms.discloses(what),
            f"{problem}, which {cause} does not cover. {remedy}, or accept that with "
            f"privacy.disclose = {json.dumps([*terms.disclose, what])}.",
        )

    refuse_if(
        experiment.probes and experiment.probes.every,
        f"Probes send each client's gradients, which {cause} does not cover. Remove [probes].",
    )
    unless_disclosed(
        experiment.clients.target == "examples",
        "counts",
        'clients.target = "examples" needs each client\'s number of examples',
        "List weights that are public",
    )
    unless_disclosed(
        isinstance(task, SurveyedTask),
        "summaries",
        "This task has each client send a summary of its data",
        "Use a task with a fixed encoding",
    )
    unless_disclosed(
        experiment.describes,
        "descriptions",
        "The sites would send statistics of their rows for description.json",
        "Set task.describe = false",
    )
    evaluation = experiment.evaluation
    unless_disclosed(
        (evaluation.keep_best or evaluation.stop_after) and not (isinstance(task, Task) and task.test_data),
        "evaluations",
        "Without `test_data`, evaluation.keep_best and stop_after need the clients' own evaluations",
        "Remove those keys",
    )
    refuse_if(
        terms.min_cohort > experiment.clients.cohort,
        f"A secure sum needs privacy.min_cohort = {terms.min_cohort} clients, and clients.per_round is "
        f"{experiment.clients.cohort}. Raise the second, or lower the first.",
    )
    refuse_if(
        terms.unit == "client" and experiment.server.max_update_norm,
        "Rejecting an update would tell its norm, and privacy.clip bounds it already. "
        "Remove server.max_update_norm.",
    )
    if terms.unit == "example":
        refuse_if(
            local.precision not in (None, "float32"), "DP-SGD does not use autocast. Remove local.precision."
        )
        if isinstance(task, Task):
            check_example_level(task)


@dataclass(frozen=True)
class PrivacyPlan:
    terms: Terms
    mechanism: "Mechanism | None" = None
    """Of client-level privacy."""
    noise_log: NoiseLog | None = None
    target: Floats | None = None
    """The clients' weights, if the run is new and the experiment gives them."""

    @classmethod
    def of(cls, experiment: Experiment, stored: Mapping[str, Any]) -> Self:
        """A run that is resumed keeps the plan that it has `stored`, whatever its roster or cohort is now."""
        terms, table = terms_of(experiment), experiment.privacy or Privacy()
        rounds, clients = table.rounds or experiment.rounds or 1, len(experiment.clients.ids)
        if terms.unit == "example":
            chance = min(1.0, (experiment.clients.cohort + experiment.server.over_select) / clients)
            likely = min(rounds, math.ceil(rounds * chance + 3 * math.sqrt(rounds * chance * (1 - chance))))
            name = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
            plan: Mapping[str, Any] = (
                stored["plan"] if stored else {"turns": table.turns or likely, "run": name}
            )
            return cls(replace(terms, turns=plan["turns"], run=plan.get("run", "")))
        if terms.unit is None:
            return cls(terms)

        from fedtide_strategies.privacy.accounting import Mechanism
        from fedtide_strategies.privacy.noise import TurnBounds

        if stored:
            mechanism = Mechanism.from_json(stored["plan"])
        elif rounds > MOST_ROUNDS:
            raise InputError(f"[privacy] plans for at most {MOST_ROUNDS:,} rounds. Lower `rounds`.")
        else:
            check_delta(terms.delta, clients, "clients")
            cohort = experiment.clients.cohort
            separation = table.separation or max(1, int(RESTING_SHARE * clients / cohort))
            turns = min(table.turns or -(-rounds * cohort // clients), -(-rounds // separation))
            mechanism = Mechanism.calibrated(
                TurnBounds(rounds, separation, turns), terms.epsilon, terms.delta
            )
        if experiment.rounds > (planned := mechanism.limits.rounds):
            raise InputError(
                f"The privacy budget is spread over {planned:,} rounds, so {experiment.rounds:,} would "
                "overspend it. To be able to extend a run, set privacy.rounds before it starts."
            )
        cohort = experiment.clients.per_round or MOST_CLIENTS
        noisy_mean = NoisyMean(mechanism, terms.clip, cohort)
        if table.clip == "auto":
            noisy_mean = AdaptiveNoisyMean(mechanism, FIRST_CLIP, cohort, terms.secure_aggregation)
        given = experiment.clients.target
        target = np.ones(clients) if given == "uniform" else None if given == "examples" else np.array(given)
        noise_log = NoiseLog(noisy_mean, experiment.rounds)
        return cls(
            replace(terms, turns=mechanism.limits.turns), mechanism, noise_log, None if stored else target
        )

    def applied_to(self, algorithm: Algorithm) -> Algorithm:
        stages: dict[str, Any] = {_BUDGETS: SiteBudgets()} if self.terms.unit == "example" else {}
        if self.terms.secure_aggregation:
            stages["privacy shares"] = ShareLimit()
        if self.mechanism and self.noise_log:
            stages["privacy turns"] = TurnLimits(self.mechanism.limits)
            stages["privacy noise"] = self.noise_log.noisy_mean
            stages["privacy noise log"] = self.noise_log
        return replace(algorithm, recipe=algorithm.recipe.replace(**stages)) if stages else algorithm

    def spending(self, stored: Mapping[str, Any], *, compression: bool) -> Spending | None:
        terms, mechanism = self.terms, self.mechanism
        if not terms.protects_updates:
            return None
        allows = {
            Reveals.MEAN_LOSSES: not terms.unit,
            Reveals.SINGLE_UPDATES: not (terms.unit == "client" or terms.secure_aggregation),
            Reveals.SINGLE_EVALUATIONS: not terms.secure_aggregation,
            Reveals.COUNTS: terms.discloses("counts"),
            Reveals.UPDATE_LENGTHS: not (terms.unit == "client" and compression),
        }
        return Spending(
            terms,
            mechanism.to_json() if mechanism else {"turns": terms.turns, "run": terms.run},
            Reveals(sum(kind.value for kind, allowed in allows.items() if allowed)),
            lambda rounds: mechanism.epsilon_after(rounds, terms.delta) if mechanism else 0.0,
            stored.get("epsilon") or 0.0,
        )

    def announce(self, algorithm: Algorithm, parameters: int) -> None:
        """Say what the run will spend, and whether it can learn."""
        terms = self.terms
        budget = f"Privacy: {terms.guarantee}{apart_from(terms.disclose)}"
        if terms.secure_aggregation:
            log.info(
                "Secure aggregation: the server sees only sums of %d or more updates, and screens none.",
                terms.min_cohort,
            )
        if terms.unit == "example":
            log.info("%s. Each site trains with DP-SGD, and spreads that over %d turns.", budget, terms.turns)
        if not (self.mechanism and self.noise_log):
            return
        rounds, separation, turns = self.mechanism.limits
        log.info(
            f"{budget}, over {rounds:,} rounds. A client takes at most {turns:,} turns, at least "
            f"{separation:,} rounds apart."
        )
        members, cohort = algorithm.clients - algorithm.excluded, algorithm.per_round
        updates = min(rounds * cohort, members * turns)
        if updates < 0.9 * rounds * cohort:
            log.warning(
                "These limits leave %.0f%% of the cohorts' places empty.",
                100 - 100 * updates / rounds / cohort,
            )
        if self.target is not None:  # Otherwise the first round says it.
            divisor = self.noise_log.noisy_mean.divisor(self.target, members)
            self.noise_log.announce({1: divisor}, members, parameters)


def all_budgets_spent(state: State, target: Floats) -> bool:
    """Whether every site that counts has stopped giving updates."""
    return _BUDGETS in state.stages and bool(state.stages[_BUDGETS]["spent"][target > 0].all())


def _cause(terms: Terms) -> str:
    return f'privacy.unit = "{terms.unit}"' if terms.unit else _SECURE
