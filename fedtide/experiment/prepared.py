"""An experiment with everything that it names built and checked, before anything is written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedtide.experiment.loading import CODE_KEYS, PATH_KEYS, flatten
from fedtide.experiment.method import build_algorithm, build_recipe
from fedtide.experiment.privacy import check_privacy
from fedtide.experiment.schedule import build_schedule
from fedtide.experiment.schema import FROM_PYTHON, Availability, Experiment, Probes, TaskSection
from fedtide.experiment.study import Study
from fedtide.experiment.task import LoadedTask, load_task
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError
from fedtide_server.roster.availability import Schedule
from fedtide_server.roster.roster import Roster
from fedtide_strategies.algorithm import Algorithm
from fedtide_strategies.recipes import Recipe
from fedtide_strategies.stages.selection import Selection
from fedtide_strategies.stages.weighting import Weighting

FREE_ON_RESUME = (
    *("rounds", "time_limit", "evaluation.every", "clients.own_options", "evaluation.stop_after"),
    *("evaluation.sites", "evaluation.alone", "evaluation.threshold"),
    *(
        f"server.{key}"
        for key in (
            "deadline",
            "start_with",
            "patience",
            "round_seconds",
            "checkpoint_every",
            "max_update_norm",
            "max_staleness",
        )
    ),
    *(f"probes.{key}" for key in Probes.model_fields),
    *("study.description", "study.files"),
)
"""Keys that do not decide what a round computes."""
CHANGEABLE = (
    *("local.lr", "local.lr_decay", "local.lr_decay_every", "local.schedule", "local.lr_warmup"),
    *("server.compression", "server.memory_budget_gb", "evaluation.keep_best", "evaluation.better"),
    *("clients.per_round", "strategy.screen", "strategy.server_lr", "server.buffer", "server.late_updates"),
    *(f"availability.{key}" for key in Availability.model_fields),
)
"""Keys that decide what a round computes, but that a resume may change. The ledger records the change."""


@dataclass(frozen=True)
class Prepared:
    experiment: Experiment
    """With every default filled in."""
    task: LoadedTask
    schedule: Schedule
    algorithm: Algorithm
    study: Study

    @classmethod
    def of(
        cls,
        experiment: Experiment,
        task: Task | SurveyedTask | None = None,
        recipe: Recipe | None = None,
        selection: Selection | None = None,
        weighting: Weighting | None = None,
    ) -> Self:
        recipe, strategy = build_recipe(experiment, recipe, selection, weighting)
        schedule = build_schedule(experiment)
        algorithm = build_algorithm(experiment, recipe, schedule)
        loaded = (
            load_task(experiment) if task is None else LoadedTask(task, TaskSection(name=FROM_PYTHON), {})
        )
        check_privacy(experiment, loaded.source)
        strategy.period = algorithm.schedule.period
        filled = experiment.model_copy(update={"task": loaded.table, "strategy": strategy, "compare": None})
        return cls(filled, loaded, schedule, algorithm, Study.of(filled, loaded.sources))

    def new_roster(self) -> Roster:
        clients = self.experiment.clients
        return Roster(clients.ids, clients.target, self.schedule, attackers=self.algorithm.recipe.attackers)

    @property
    def objective(self) -> str:
        match self.experiment.clients.target:
            case "uniform":
                return "the mean of the clients' losses, every client counting equally (uniform)"
            case "examples":
                return "the mean loss over all examples, so larger clients count for more (examples)"
        return "the clients' losses weighted by the list in clients.target"

    @property
    def settings(self) -> dict[str, Any]:
        """What decides the result. A path counts by its last part, so that a project can be moved."""
        return {
            key: Path(value).name if _is_path(key, value) else value
            for key, value in flatten(self.experiment.to_dict()).items()
            if key not in FREE_ON_RESUME
        } | {"clients.per_round": self.experiment.clients.cohort}

    def check_same_as(self, earlier: dict[str, Any], directory: Path) -> None:
        now, free = self.settings, set(CHANGEABLE)
        # A window's length follows the cohort and the schedule, unless it is learnt.
        causes = [key for key in free if key.startswith(("clients.per_round", "availability."))]
        fixed = all(isinstance(settings["strategy.period"], int) for settings in (now, earlier))
        if fixed and any(now.get(key) != earlier.get(key) for key in causes):
            free.add("strategy.period")
        changes = [
            f"{key} was {earlier.get(key, 'not set')!r:.60} and is now {now.get(key, 'not set')!r:.60}"
            for key in sorted((now.keys() | earlier.keys()) - free)
            if now.get(key) != earlier.get(key)
        ]
        if changes:
            roster = any(change.startswith(("clients.count", "clients.names")) for change in changes)
            raise InputError(
                f"The experiment has changed since {directory} was started: {'; '.join(changes[:5])}. "
                "Undo that to resume, or give --out another folder."
                + (" To change the roster, use `fedtide roster add` or `remove`." if roster else "")
            )


def _is_path(key: str, value: object) -> bool:
    may_be = key in PATH_KEYS or key in CODE_KEYS or key.startswith("task.")
    return may_be and isinstance(value, str) and Path(value).is_absolute()
