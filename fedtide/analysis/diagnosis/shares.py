"""Whether the clients have their shares of the model, and if not, why.

Where the verdict has recorded a shortfall, that decides. It judges the final model, which has forgotten
early rounds. Only a live run, a trace and a run of an earlier release are judged by the test for bias.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedtide.analysis.participation import Participation
from fedtide.analysis.participation.bias import NEGLIGIBLE, PARTS
from fedtide.analysis.run_log import RunLog
from fedtide_server.target import TOLERATED_SHARE
from fedtide_strategies.round import Missed

NOTABLE_SHARE = TOLERATED_SHARE / 2
"""A cause that explains less of the objective than this is not named."""
FEW_TURNS, NO_LOSS = 3, 1e-9
"""An update of 0 is no sign of anything if it is rare, or if the client has no loss left to lower."""


@dataclass(frozen=True)
class Shares:
    biased: bool | None
    """None if that cannot be told, or not yet."""
    starved: dict[str, str]
    """Id to cause."""
    by_absence: bool
    """Whether part of the bias is one that standing in for absent clients would remove."""
    by_steps: bool = False
    """Whether part of it comes from unequal local steps."""
    shortfall: float | None = None
    stepless: list[str] = field(default_factory=list)
    """The members whose training takes no step."""
    latecomers: list[str] = field(default_factory=list)
    """Those that were first online in the second half of the run."""

    @property
    def is_momentary(self) -> bool:
        """Whether the verdict's shortfall comes only from who happened to be asked in the last rounds."""
        return not self.biased and (self.shortfall or 0) > TOLERATED_SHARE

    @classmethod
    def of_trace(cls, measured: Participation) -> Self:
        starved = {measured.ids[client]: cause for client, cause in measured.starved.items()}
        return cls(measured.bias.found, starved, bool(measured.bias_among_counted.found))

    @classmethod
    def of_run(cls, measured: Participation, log: RunLog) -> Self:
        run, counts, traits = log.run, measured.counts, measured.method.traits
        stepless, by_steps = _stepless(measured, log), log.updates.misplaced_by_steps(measured.target)
        late = counts.first_online > (measured.method.first_round + log.rounds) / 2
        by_absence = bool(measured.bias_among_counted.found)
        if run.shortfall is None:
            biased = log.updates.misplaced_within_sums > TOLERATED_SHARE or _is_biased_so_far(measured)
        else:
            has_cause = run.verdict == "incomplete" or by_steps > NOTABLE_SHARE or not _is_fair(measured, log)
            biased = run.shortfall > TOLERATED_SHARE and has_cause
            unheard = (counts.counted == 0) & ((counts.online == 0) | (counts.missed > 0))
            beyond_help = late | unheard | run.roster.mask([*log.updates.set_aside, *run.roster.revoked])
            rest = run.shortfall - measured.target[beyond_help].sum() - by_steps
            by_absence |= rest > NOTABLE_SHARE and not counts.all_always_there
        uneven = bool(biased) and by_steps > NOTABLE_SHARE
        by_absence = bool(biased and by_absence and not (uneven and counts.all_take_part))

        # A client that is seldom heard is not starved while it has its share through what is remembered.
        named = np.ones(len(run.ids), bool)
        if run.shortfall is not None and (traits.stand_ins or not biased):
            named = run.roster.mask(run.left_out)
        if (traits.stand_ins or run.shortfall is not None) and measured.method.shares_from and not biased:
            named &= measured.latest < measured.target / 2
        named &= ~run.roster.mask(stepless)
        starved = {run.ids[client]: cause for client, cause in measured.starved.items() if named[client]}
        latecomers = [run.ids[client] for client in np.flatnonzero(late).tolist()]
        return cls(biased, starved, by_absence, uneven, run.shortfall, stepless, latecomers)


def _is_biased_so_far(measured: Participation) -> bool | None:
    """Stand-ins make up for early rounds, so their bias must still be there.

    They also outlast a part of the run, so until each client has had many turns, all parts agree on who
    happened to be drawn.
    """
    if not (measured.method.traits.stand_ins and measured.bias.found):
        return measured.bias.found
    if np.median(measured.counts.counted[measured.target > 0]) < PARTS:
        return None
    return bool((measured.latest - measured.target).clip(0).sum() > TOLERATED_SHARE)


def _is_fair(measured: Participation, log: RunLog) -> bool:
    """Whether all were always there to be drawn, or the model moved only by whole and even windows."""
    if measured.bias.found or log.run.roster.changed:
        return False
    even = max(measured.normalised_imbalance.values(), default=1) < NEGLIGIBLE
    return measured.counts.all_always_there or (measured.method.traits.holds and even)


def _stepless(measured: Participation, log: RunLog) -> list[str]:
    run, last_counted = log.run, measured.counts.last_counted
    norms, losses = log.updates.norms.summary(), log.updates.losses.summary()
    found = (log.updates.steps.summary()["latest"] == 0) & (norms["latest"] == 0)
    if (norms["largest"] > 0).any():  # A round of one client lists no steps.
        found |= (norms["largest"] == 0) & (norms["count"] >= FEW_TURNS) & ~(np.abs(losses["mean"]) < NO_LOSS)
    for id, (round, reason) in log.last_miss.items():
        if reason == Missed.NO_STEPS and round > last_counted[client := run.roster.position[id]]:
            found[client] = True
    found &= (measured.target > 0) & ~run.roster.mask(run.gone)
    return [run.ids[client] for client in np.flatnonzero(found).tolist()]
