"""The task of `bowls`, in a client process that stops at a step of a secure sum until it is let go."""

import time
from collections import Counter
from pathlib import Path

from fedtide_proto.secure_aggregation.client import Participant
from support import bowls

STEPS = "advertise", "share", "mask", "unmask"


def make_task(centres, holds: Path):
    """In its Nth sum, client ID adds `.held` to a file `ID-STEP-N` in `holds`, and waits until that goes."""
    sums = Counter()

    def holding(step, original):
        def answer(self, *arguments):
            sums[self._id] += step == STEPS[0]
            if (switch := holds / f"{self._id}-{step}-{sums[self._id]}").exists():
                held = switch.rename(switch.with_suffix(".held"))
                while held.exists():
                    time.sleep(0.01)
            return original(self, *arguments)

        return answer

    for step in STEPS:
        setattr(Participant, step, holding(step, getattr(Participant, step)))
    return bowls.make_task(centres)
