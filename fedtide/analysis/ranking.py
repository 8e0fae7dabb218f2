"""The metric that ranks runs, the same in a comparison's table and in the report."""

import re
from collections.abc import Collection
from typing import NamedTuple, Self

from fedtide_proto.errors import InputError
from fedtide_server.best import Best

DEFAULTS = ("averaged_accuracy", "accuracy", "averaged_loss", "loss")
COSTS = ("rounds", "steps", "bytes", "seconds", "epsilon", "shortfall")


class Ranking(NamedTuple):
    metric: str
    sign: int
    """It makes higher better."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """From METRIC, or from max:METRIC or min:METRIC where the name does not say which is better."""
        if explicit := re.fullmatch(r"(max|min):(.+)", text := text.strip()):
            return cls(explicit[2].strip(), 1 if explicit[1] == "max" else -1)
        if text in COSTS or text.endswith(("sensitivity", "specificity")):
            return cls(text, -1 if text in COSTS else 1)
        try:
            return cls(text, 1 if Best.of(text, None).better == "higher" else -1)
        except InputError:
            raise InputError(
                f"--rank-by: Fedtide cannot tell whether a higher or a lower {text!r} is better. "
                f"Check the name, or give max:{text} or min:{text}."
            ) from None

    def among(self, metrics: Collection[str]) -> Self:
        """A metric such as auc, which only the sites' final results have, stands for that column."""
        names = self.metric, f"pooled_{self.metric}", f"delivered_{self.metric}"
        return self._replace(metric=next((name for name in names if name in metrics), self.metric))

    @classmethod
    def default(cls, metrics: Collection[str]) -> Self | None:
        return next((cls.parse(name) for name in DEFAULTS if name in metrics), None)
