"""Sets aside a client whose updates are far outside anything that the fleet has sent.

The bound comes from the largest updates that other clients have ever had counted, so it does not shrink as
training converges, and an honest minority or a returning shift stays within it. It is also never below the
median of all clients' latest updates, which makes it work in round 1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.messages.training import Update
from fedtide_strategies.round import Mask, Miss, Missed, Need, Phase, Stage, StageState, Step, changed
from fedtide_strategies.stages.aggregation import norm

DEFAULT_RATIO = 10.0
LONGEST_PROBATION = 64

Sizes = NDArray[np.float32]
"""Base-10 logarithms, for each client, of an update's norm, its norm per unit of lr × steps, the norm of its
buffers and its loss. Zero gives −∞, which is no evidence of anything."""

_POWERS = np.array([1, 1, 2, 3])
"""The ratio's exponent for each size. Variances and squared errors grow as the data's scale squared."""


@dataclass(frozen=True)
class Screening(Stage):
    """A client that is set aside is still asked, and is counted again once its updates are within bounds.

    That takes one such update the first time, and twice as many in a row each further time.
    """

    phase = Phase.SCREEN
    needs = Need.SINGLE_UPDATES
    in_warmup = True
    per_client = ("peak", "latest", "offences", "probation")

    ratio: float = DEFAULT_RATIO

    def init(self, clients: int) -> StageState:
        unknown, zeros = np.full((clients, len(_POWERS)), -np.inf, np.float32), np.zeros(clients, np.int32)
        return {"peak": unknown, "latest": unknown, "offences": zeros, "probation": zeros}

    def set_aside(self, state: StageState) -> Mask:
        return np.asarray(state["probation"] > 0)

    def apply(self, state: StageState, step: Step) -> StageState:
        diverged = [client for client, miss in step.missed.items() if miss.reason == Missed.NON_FINITE]
        if not (step.updates or diverged):
            return state
        clients, peak = step.counted, state["peak"]
        sizes = _sizes(step)
        latest = changed(
            state["latest"], clients, np.where(np.isfinite(sizes), sizes, state["latest"][clients])
        )
        offences, probation = state["offences"].copy(), state["probation"].copy()

        def put_on_probation(client: int) -> None:
            if not probation[client]:
                offences[client] += 1
                step.to_forget.append(client)
            probation[client] = min(2.0 ** min(offences[client] - 1, 30), LONGEST_PROBATION)

        for client in diverged:
            put_on_probation(client)
        # Smallest first, so that each update that passes raises the bound for the next.
        passed = peak.max(0)
        for place in np.argsort(sizes[:, 0], kind="stable").tolist():
            client, own = int(clients[place]), sizes[place]
            miss = None if (own <= passed).all() else self._judge(step, client, own, peak, latest)
            if miss and miss.reason == Missed.SET_ASIDE:
                put_on_probation(client)
            elif not miss and probation[client]:
                probation[client] -= 1
                if probation[client]:
                    miss = Miss(
                        Missed.SET_ASIDE, f"it needs {probation[client]} more normal updates in a row"
                    )
            if miss:
                step.missed[client] = miss
                del step.updates[client]
            else:
                peak = peak.copy() if peak is state["peak"] else peak
                peak[client], passed = np.maximum(peak[client], own), np.maximum(passed, own)
        return {"peak": peak, "latest": latest, "offences": offences, "probation": probation}

    def _judge(self, step: Step, client: int, own: Sizes, peak: Sizes, latest: Sizes) -> Miss | None:
        others = np.maximum(peak[:client].max(0, initial=-np.inf), peak[client + 1 :].max(0, initial=-np.inf))
        heard = [column[np.isfinite(column)] for column in latest.T]
        medians = [np.partition(c, (len(c) - 1) // 2)[(len(c) - 1) // 2] if len(c) else np.inf for c in heard]
        excess = (own - np.maximum(others, medians)) / _POWERS
        excess[own <= peak[client]] = -np.inf
        # More steps or a larger step size explain a longer update, so it must stand out both ways.
        causes = {"update": min(excess[:2]), "buffers": excess[2], "training loss": excess[3]}
        for (name, digits), power in zip(causes.items(), _POWERS[1:], strict=True):
            if digits > np.log10(self.ratio):
                times = 10 ** min(float(digits * power), 300)
                return Miss(
                    Missed.SET_ASIDE, f"its {name} was {times:.3g} times the largest of the other clients'"
                )
        none_to_compare = np.isfinite(latest[:, 3]).sum() <= 1 and len(heard[0]) <= 1
        alone = none_to_compare and np.count_nonzero(step.round.target) > 1
        size = norm(step.round.model.parameters) if alone else 0.0
        # A model of zeros gives no scale, so there even a reply of zeros must do as a comparison.
        other_replies = len(step.updates) > 1 or step.round.history.times_counted.any()
        if alone and (size or not other_replies) and self.ratio * size < step.updates[client].norm:
            return Miss(
                Missed.UNCONFIRMED,
                f"its update is over {self.ratio:g} times as large as the model, and no other client has yet "
                "sent one to compare it with",
            )
        return None


def _sizes(step: Step) -> Sizes:
    def of(update: Update) -> tuple[float, ...]:
        length, work = update.norm, step.plan.work
        buffers = update.float_buffers
        spread = norm(buffers.double().nan_to_num(0, 0, 0)) if buffers.numel() else 0.0
        return length, length / (work.lr * (update.steps or work.steps)), spread, abs(update.loss)

    with np.errstate(divide="ignore"):
        sizes = np.log10([of(update) for update in step.updates.values()])
    return np.asarray(sizes, np.float32).reshape(-1, len(_POWERS))
