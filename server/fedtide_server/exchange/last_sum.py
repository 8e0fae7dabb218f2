"""Keeps the same updates out of two secure sums, whose difference would give one away."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtide_proto.secure_aggregation.server import VoidSumError
from fedtide_server.storage.atomic import replacing

LAST_SUM = "last-sum.json"


class LastSum:
    """The round and the weights of the last sum that the server may have opened.

    If that round is played again, its result was lost. The very same sum tells nothing new, and any other is
    void. The model has then not moved, so clients whose training is not random would repeat their updates
    in the next sum. That one therefore has weights that the server does not know.
    """

    def __init__(self, run: Path) -> None:
        self._path = run / LAST_SUM
        stored = self._path.read_text() if self._path.exists() else "{}"
        self._note: dict[str, Any] = {"round": 0, "weights": {}, "lost": False} | json.loads(stored)

    def needs_secret_weights(self, round: int) -> bool:
        """Call it at the start of each round."""
        self.note_lost(round)
        return bool(self._note["lost"] and round > self._note["round"])

    def note_lost(self, round: int) -> None:
        """If a sum of this round was approved, note that it did not reach the model."""
        if round <= self._note["round"] and not self._note["lost"]:
            self._write(self._note | {"lost": True})

    def approve(self, round: int, shares: Mapping[int, float]) -> None:
        """Note a sum that is about to be opened, or raise if it must not be."""
        weights = {str(client): share for client, share in shares.items()}
        if round <= self._note["round"] and weights != self._note["weights"]:
            raise VoidSumError("the round was summed over other clients before the server stopped")
        # A sum with secret weights cannot be repeated.
        self._write(
            {"round": round, "weights": {} if self.needs_secret_weights(round) else weights, "lost": False}
        )

    def _write(self, note: dict[str, Any]) -> None:
        with replacing(self._path) as scratch:
            scratch.write_text(json.dumps(note))
        self._note = note
