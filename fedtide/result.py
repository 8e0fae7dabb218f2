"""What a finished run gives back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors.torch import load_file
from torch import Tensor

from fedtide_server.storage.file_names import AVERAGED, LEDGER, MODEL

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
    never_counted: list[str]
    """Clients that count in the objective but gave no update that counted."""
    dropped_out: list[str]
    """Clients that were counted once, but at the end were disconnected or failing."""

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

    def state_dict(self, averaged: bool = False) -> dict[str, Tensor]:
        return load_file(self.directory / (AVERAGED if averaged else MODEL))
