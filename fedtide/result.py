"""What a finished run gives back."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from safetensors.torch import load_file
from torch import Tensor, nn

from fedtide_server.storage.file_names import AVERAGED, BEST, LEDGER, MODEL

if TYPE_CHECKING:
    import pandas as pd

    from fedtide_server.monitoring.record import StaleRecord


@dataclass(frozen=True)
class Result:
    directory: Path
    rounds: int
    seconds: float
    metrics: dict[str, float]
    """The last evaluation. Empty if the task has no test data."""
    worst: dict[str, dict[str, float]]
    """Under evaluation on the clients, the metrics of those with the highest loss."""
    stale: "StaleRecord | None"
    """If clients were away at the last evaluation: their `share` of the objective, which counts by their
    latest evaluations, and the round `since` which those were made."""
    never_counted: list[str]
    """Clients that count in the objective but gave no update that counted."""
    dropped_out: list[str]
    """Clients that were counted once, but at the end were disconnected or failing."""
    verdict: Literal["complete", "incomplete"]
    """Incomplete if a client ended set aside, or over 5% of the objective was left out."""
    left_out: dict[str, str]
    """Id to reason, for each client that the model is meant to serve and does not."""
    shortfall: float
    """The share of the objective that the run has not made up for."""
    best_round: int | None
    """Under evaluation.keep_best or stop_after, the round with the best evaluation."""
    best_metrics: dict[str, float]
    """The metrics of that model."""
    privacy: dict[str, Any] | None
    """Under [privacy], as in run.json: `unit`, the `epsilon` that was spent, and `delta`."""
    load_model: Callable[[str], nn.Module] = field(repr=False, compare=False)

    @property
    def history(self) -> "pd.DataFrame":
        """A row for each evaluated round: `round`, `time` and the metrics."""
        import pandas as pd  # It takes half a second to import.

        with (self.directory / LEDGER).open(encoding="utf-8") as ledger:
            records = (json.loads(line) for line in ledger if '"metrics"' in line)
            rows = [
                {"round": r["round"], "time": r["time"], **r["metrics"]} for r in records if "metrics" in r
            ]
        return pd.DataFrame(rows)

    def state_dict(self, averaged: bool = False, *, best: bool = False) -> dict[str, Tensor]:
        """The tensors of the last model, the running average, or the best under evaluation.keep_best."""
        return load_file(self.directory / _file_name(averaged, best))

    def model(self, averaged: bool = False, *, best: bool = False) -> nn.Module:
        """The same as the task's own module, on the CPU and in eval mode.

        >>> result = fedtide.simulate("demo", overrides={"rounds": 2})
        >>> result.model(averaged=True)(torch.zeros(1, 1, 8, 8)).shape
        torch.Size([1, 10])
        """
        return self.load_model(_file_name(averaged, best))


def _file_name(averaged: bool, best: bool) -> str:
    return BEST if best else AVERAGED if averaged else MODEL
