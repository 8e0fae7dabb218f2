"""What a run gives back, or a stored one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from safetensors.torch import load_file
from torch import Tensor, nn

from fedtide.analysis.stored_run import StoredRun
from fedtide.model_files import read_object
from fedtide.runtime.saved_model import load_model, model_path
from fedtide_client.task import SurveyedTask, Task
from fedtide_proto.errors import InputError, suggestion
from fedtide_server.ledger.reader import Ledger
from fedtide_server.ledger.record import RoundRecord, StaleRecord
from fedtide_server.ledger.verdict import NO_EXAMPLES
from fedtide_server.storage.file_names import AVERAGED, BEST, DELIVERY, MODEL, SITES

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Result:
    directory: Path
    rounds: int
    seconds: float
    metrics: dict[str, float]
    """The last evaluation. Empty if the task has no test data."""
    worst: dict[str, dict[str, float]]
    """Under evaluation on the clients, the metrics of those with the highest loss."""
    stale: StaleRecord | None
    """If clients were away at the last evaluation: their `share` of the objective, which counts by their
    latest evaluations, and the round `since` which those were made."""
    never_counted: list[str]
    """Clients that count in the objective but gave no update that counted."""
    dropped_out: list[str]
    """Clients that were counted once, but at the end were disconnected or failing."""
    verdict: Literal["complete", "incomplete"] | None
    """Incomplete if a client ended set aside, or over 5% of the objective was left out. None if a stored run
    has not ended."""
    left_out: dict[str, str]
    """Id to reason, for each client that the model is meant to serve and does not."""
    shortfall: float | None
    """The share of the objective that the run has not made up for."""
    best_round: int | None
    """Under evaluation.keep_best or stop_after, the round with the best evaluation."""
    best_metrics: dict[str, float]
    """The metrics of that model."""
    privacy: dict[str, Any] | None
    """Under [privacy], as in run.json: `unit`, the `epsilon` that was spent, and `delta`."""
    _task: Task | SurveyedTask | None = field(repr=False, compare=False)
    """None stands for the one that the experiment names, which is loaded only when it is needed."""

    @classmethod
    def of(cls, run: StoredRun, never_counted: list[str], task: Task | SurveyedTask | None) -> Self:
        last, evaluated = (run.ledger.last(having) or RoundRecord(0) for having in (None, "metrics"))
        best = run.metadata.get("best") or {}
        return cls(
            run.path,
            rounds=last.round,
            seconds=last.time,
            metrics=evaluated.metrics or {},
            worst=evaluated.worst or {},
            stale=evaluated.stale,
            never_counted=never_counted if run.experiment.rounds else [],
            dropped_out=run.metadata.get("dropped_out", []),
            verdict=run.metadata.get("verdict"),
            left_out=run.left_out,
            shortfall=run.shortfall,
            best_round=best.get("round"),
            best_metrics=best.get("metrics", {}),
            privacy=run.metadata.get("privacy"),
            _task=task,
        )

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each evaluated round: `round`, `time` and the metrics."""
        import pandas as pd  # It takes half a second to import.

        records = Ledger(self.directory).records("metrics")
        return pd.DataFrame(
            [{"round": own.round, "time": own.time, **(own.metrics or {})} for own in records]
        )

    @property
    def sites(self) -> "pd.DataFrame":
        """A row for each client, by id: the `model` that it was given, its held-out `examples`, and that
        model's metrics, then those with the prefixes shared_, tuned_ and alone_. sites.json has intervals.

        >>> result = fedtide.simulate("demo", overrides={"rounds": 2, "task.holdout": 0.25})
        >>> result.sites[["model", "examples", "accuracy", "shared_accuracy"]].shape
        (20, 4)
        """
        import pandas as pd

        sites = read_object(self.directory / SITES)
        return pd.DataFrame(list(map(_scalars, sites.values())), pd.Index(list(sites), dtype=str, name="id"))

    @property
    def pooled(self) -> dict[str, float]:
        """A classifier's `auc` and the like over all sites' held-out rows, named as in `sites`."""
        return _scalars(read_object(self.directory / DELIVERY).get("pooled", {}))

    def state_dict(self, averaged: bool = False, *, best: bool = False) -> dict[str, Tensor]:
        """The tensors of the last model, the running average, or the best under evaluation.keep_best."""
        return load_file(model_path(self.directory, _file_name(averaged, best)))

    def model(self, averaged: bool = False, *, best: bool = False, client: str | None = None) -> nn.Module:
        """The same as the task's own module, on the CPU and in eval mode.

        With `client`, it is the model that this site was given by `simulate` or `run`.

        >>> result = fedtide.simulate("demo", overrides={"rounds": 2})
        >>> result.model(averaged=True)(torch.zeros(1, 1, 8, 8)).shape
        torch.Size([1, 10])
        """
        if client is not None and (averaged or best):
            raise InputError("A site is given one model. Leave out `averaged` and `best`, or `client`.")
        if client is not None and (client := str(client)) not in (ids := StoredRun.open(self.directory).ids):
            raise InputError(f"The run has no client {client!r}. {suggestion(client, ids)}")
        return load_model(self.directory, self._task, _file_name(averaged, best), client)


def load(run: str | Path, *, task: Task | SurveyedTask | None = None) -> Result:
    """The Result of a stored run, which need not have ended. It changes no file.

    Only `model()` imports the code that the run's experiment names. A `task` given here replaces that one,
    as a run whose task was given in Python needs.

    >>> _ = fedtide.simulate("demo", overrides={"rounds": 2}, out="stored")
    >>> fedtide.load("stored").model(averaged=True).training
    False
    """
    if not isinstance(task, Task | SurveyedTask | None):
        raise InputError(f"`task` is a {type(task).__name__}. Give the fedtide.Task that it returns.")
    stored = StoredRun.open(Path(run).expanduser())
    with stored.ledger.blamed():
        counted = {id for record in stored.ledger.records() for id in record.weights}
    *_, last = stored.roster.intervals(np.zeros(len(stored.ids), np.int64), {})
    wanted = (id for id, weight in zip(stored.ids, last.target, strict=True) if weight > 0)
    empty = {id for id, reason in stored.left_out.items() if reason == NO_EXAMPLES}
    return Result.of(stored, [id for id in wanted if id not in counted and id not in empty], task)


def _scalars(entry: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in entry.items() if not isinstance(value, dict)}


def _file_name(averaged: bool, best: bool) -> str:
    return BEST if best else AVERAGED if averaged else MODEL
