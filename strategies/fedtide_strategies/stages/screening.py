"""Sets aside a client whose updates are far outside those of most others.

The reference is a median over the clients: of the largest update that each has had counted, or of their
updates at the start if that is larger. It does not shrink as training converges, and no minority can raise
it. Updates can be compared only at like models, so if the first clients take the model far, the next are
measured at the initial one. If the first then stand out, the run goes back to that model without them.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from fedtide_proto.model_layout import ModelState
from fedtide_strategies.round import (
    Mask,
    Miss,
    Missed,
    Need,
    Phase,
    Plan,
    Round,
    Stage,
    StageState,
    Step,
    changed,
)
from fedtide_strategies.stages.aggregation import norm

DEFAULT_RATIO = 10.0
LONGEST_PROBATION = 64
SAMPLE = 5
"""This many clients' first updates represent those of all that became reachable in the same round."""
MOST_MEASURED = 64
"""Newcomers are measured at the initial model until this many have been."""
SMALL_MODEL = 2**20
"""Up to this many parameters, the initial model is also kept for clients that the roster may gain."""
FLOOR, SHORTEST_WORK = 3.0, 0.01
"""The reference is at least so many times the largest initial weight, times lr × steps from this up to 1."""
_MIDDLE_GAP = np.float32(0.5)
"""In digits."""

Sizes = NDArray[np.float32]
"""Base-10 logarithms, for each client, of the columns below. Zero gives −∞, which is no evidence."""
NORM, PER_STEP, PER_EXAMPLE, BUFFERS, LOSS, LOSS_PER_EXAMPLE = range(6)
_CAUSES = {
    "update": ([NORM, PER_STEP, PER_EXAMPLE], 1),
    "buffers": ([BUFFERS], 2),
    "training loss": ([LOSS, LOSS_PER_EXAMPLE], 3),
}
"""The sizes that must all stand out, since more steps or more examples explain a longer update, and the
ratio's exponent, since variances and squared errors grow as the data's scale squared."""


@dataclass(frozen=True)
class Screening(Stage):
    """A client that is set aside is still asked, and is counted again once its updates are within bounds.

    That takes one such update the first time, and twice as many in a row each further time. Unless the
    method `counts_stale` updates, one from the initial model is only measured.
    """

    phase = Phase.SCREEN
    needs = Need.SINGLE_UPDATES
    in_warmup = True
    per_client = ("first", "measured", "peak", "offences", "probation")

    ratio: float = DEFAULT_RATIO
    counts_stale: bool = False

    def init(self, clients: int) -> StageState:
        unknown, zeros = (
            np.full((clients, LOSS_PER_EXAMPLE + 1), np.nan, np.float32),
            np.zeros(clients, np.int32),
        )
        counts = {"offences": zeros, "probation": zeros}
        return {"first": unknown, "measured": np.zeros(clients, bool), "peak": unknown, **counts, "start": {}}

    def set_aside(self, state: StageState) -> Mask:
        return np.asarray(state["probation"] > 0)

    def eligible(self, state: StageState, round: Round) -> Mask:
        newcomers = _to_measure_at_start(state, round)
        return round.reachable if newcomers is None else newcomers

    def prepare(self, state: StageState, plan: Plan) -> Plan:
        if _to_measure_at_start(state, plan.round) is None:
            return plan
        return replace(plan, parameters=state["start"]["parameters"])

    def apply(self, state: StageState, step: Step) -> StageState:
        diverged = [client for client, miss in step.missed.items() if miss.reason == Missed.NON_FINITE]
        if not (step.updates or diverged):
            return state
        if "scale" not in state:
            model = step.round.model
            start = {} if step.round.history.times_counted.any() else model._asdict()
            scale = float(torch.linalg.vector_norm(model.parameters, np.inf))
            state = {**state, "scale": scale, "start": start, "at_start": _median(state["first"])}
        work = step.plan.work.lr * float(np.median(step.steps)) if step.updates else 0.0
        state = {**state, "work": max(state.get("work", SHORTEST_WORK), min(1.0, work))}
        verdicts = _Verdicts(state, step, self.ratio)
        for client in diverged:
            verdicts.put_on_probation(client)
        verdicts.judge_earlier()
        verdicts.judge_new()
        if step.plan.parameters is not None and not self.counts_stale:
            verdicts.leave_out(Miss(Missed.UNCONFIRMED, "it was measured at the initial model"))
        return verdicts.state()


class _Verdicts:
    """One round's screening."""

    def __init__(self, state: StageState, step: Step, ratio: float) -> None:
        self._before, self._step, self._ratio = state, step, ratio
        self._clients, self._sizes = step.counted, _sizes(step)
        self._offences, self._probation = state["offences"].copy(), state["probation"].copy()
        self._first, self._measured, self._peak = state["first"], state["measured"], state["peak"].copy()
        new = np.isnan(self._peak[self._clients, NORM])
        self._has_news = bool(new.any())
        # A client that is set aside has its say in the median too, or half a roster could shut out the rest.
        self._peak[self._clients[new]] = self._sizes[new]
        if state["start"] and self._has_news:
            self._note_first_updates(new)
        self._heard = changed(self._peak, self._clients, np.fmax(self._peak[self._clients], self._sizes))
        self._heard[self._first[:, NORM] == -np.inf] = -np.inf  # It began at its optimum, and gives no scale.
        self._at_start = _median(self._first) if self._has_news else state["at_start"]
        self._reference = self._with_floor(np.fmax(self._at_start, _median(self._heard)))

    def state(self) -> StageState:
        start = self._before["start"]
        if start and self._has_news:
            awaited = self._step.round.target[np.isnan(self._first[:, NORM])].any()
            kept = awaited or len(start["parameters"]) <= SMALL_MODEL
            start = start if kept and np.count_nonzero(self._measured) < MOST_MEASURED else {}
        counts = {"offences": self._offences, "probation": self._probation}
        sizes = {"first": self._first, "peak": self._peak, "at_start": self._at_start}
        return {**self._before, **counts, **sizes, "measured": self._measured, "start": start}

    def _note_first_updates(self, new: Mask) -> None:
        new = new & np.isnan(self._first[self._clients, NORM])
        first = self._first = changed(self._first, self._clients[new], self._sizes[new])
        self._measured, round = changed(self._measured, self._clients[new], True), self._step.round
        arrival = np.where(round.history.first_reachable, round.history.first_reachable, round.reachable * -1)
        for group in (arrival == when for when in set(arrival[self._clients[new]].tolist())):
            if len(sample := first[self._measured & group]) >= SAMPLE:
                unmeasured = np.flatnonzero(group & np.isnan(first[:, NORM]))
                first[unmeasured] = sample[np.arange(len(unmeasured)) % len(sample)]

    def put_on_probation(self, client: int) -> None:
        if not self._probation[client]:
            self._offences[client] += 1
            self._step.to_forget.append(client)
        self._probation[client] = min(2.0 ** min(self._offences[client] - 1, 30), LONGEST_PROBATION)

    def leave_out(self, miss: Miss, clients: list[int] | None = None) -> None:
        for client in list(self._step.updates) if clients is None else clients:
            self._step.missed[client] = miss
            del self._step.updates[client]

    def judge_earlier(self) -> None:
        """Newcomers can show that a client which has been counted is far outside."""
        if not self._has_news:
            return
        step, start = self._step, self._before["start"]
        counted = (step.round.history.times_counted > 0) & (self._probation == 0)
        judged = np.flatnonzero(counted & self._measured if start else counted)
        sizes, reference = (
            (self._first, self._with_floor(self._at_start)) if start else (self._peak, self._reference)
        )
        far = judged[self._excess(sizes[judged], reference).max(0) > 0]
        for client in far.tolist():
            self.put_on_probation(client)
        if start and len(far):
            # All that has been sent since was computed at a spoilt model.
            step.to_forget += np.flatnonzero(counted & (self._probation == 0)).tolist()
            step.model = step.average = ModelState(**{name: own.clone() for name, own in start.items()})
            self._peak = np.where(self._measured[:, None], self._first, np.nan)
            self.leave_out(Miss(Missed.UNCONFIRMED, "the run went back to the initial model"))

    def judge_new(self) -> None:
        step = self._step
        if not step.updates:
            return
        excess, passed = self._excess(self._sizes, self._reference), np.ones(len(self._clients), bool)
        suspects = (excess.max(0) > 0) | (self._probation[self._clients] > 0) | self._is_alone()
        for place in np.flatnonzero(suspects).tolist():
            client = int(self._clients[place])
            if miss := self._judge(client, excess[:, place]):
                self.leave_out(miss, [client])
                passed[place] = False
        kept = self._clients[passed]
        self._peak[kept] = np.fmax(self._peak[kept], self._sizes[passed])

    def _judge(self, client: int, excess: Sizes) -> Miss | None:
        for (name, (_, power)), digits in zip(_CAUSES.items(), excess.tolist(), strict=True):
            if digits > 0:
                self.put_on_probation(client)
                times = self._ratio**power * 10 ** min(digits, 200)
                return Miss(Missed.SET_ASIDE, f"its {name} was {times:.3g} times that of most other clients")
        if self._probation[client]:
            self._probation[client] -= 1
            self._peak[client] = -np.inf  # What it was set aside for is no longer held against it.
            more = self._probation[client]
            return Miss(Missed.SET_ASIDE, f"it needs {more} more normal updates in a row") if more else None
        if (
            self._is_alone()
            and 0 < self._ratio**2 * norm(self._step.round.model.parameters) < self._step.updates[client].norm
        ):
            return Miss(
                Missed.UNCONFIRMED,
                f"its update is over {self._ratio**2:g} times as large as the model, and no other client has "
                "yet sent one to compare it with",
            )
        return None

    def _is_alone(self) -> bool:
        if len(self._clients) > 1 or not self._before["start"]:
            return False
        return bool(np.count_nonzero(self._measured) == 1 < np.count_nonzero(self._step.round.target))

    def _with_floor(self, reference: Sizes) -> Sizes:
        """From a converged start all sizes are noise, so the model's own scale gives a floor."""
        floor, scale = np.zeros(len(reference)), FLOOR * self._before["scale"]
        floor[[NORM, BUFFERS, LOSS]] = scale * self._before["work"], scale, scale**2 / 2 / DEFAULT_RATIO
        with np.errstate(divide="ignore"):
            return np.asarray(np.maximum(reference, np.log10(floor)), np.float32)

    def _excess(self, sizes: Sizes, reference: Sizes) -> Sizes:
        """For each cause and client, the digits by which it is beyond the bound."""
        with np.errstate(invalid="ignore"):
            above = np.nan_to_num(sizes - reference, nan=-np.inf)
        digits = np.log10(self._ratio)
        return np.array([above[:, columns].min(1) - power * digits for columns, power in _CAUSES.values()])


def _to_measure_at_start(state: StageState, round: Round) -> Mask | None:
    """The reachable newcomers, if the model is too far from its start for a fair comparison there."""
    if not state["start"]:
        return None
    newcomers = round.reachable & np.isnan(state["first"][:, NORM]) & (round.history.last_asked == 0)
    start = state["start"]["parameters"]
    return newcomers if newcomers.any() and norm(round.model.parameters - start) > norm(start) else None


def _median(sizes: Sizes) -> Sizes:
    """The median of each column, or NaN if it holds no evidence.

    Of two middle values it is the larger, unless that is itself far outside: half the clients may be faulty.
    """
    ordered = np.sort(np.where(sizes > -np.inf, sizes, np.nan), 0)  # NaN sorts last.
    counts = len(sizes) - np.isnan(ordered).sum(0)
    lower, upper = (ordered[place, np.arange(len(counts))] for place in ((counts - 1) // 2, counts // 2))
    return np.asarray(np.minimum(upper, lower + _MIDDLE_GAP))


def _sizes(step: Step) -> Sizes:
    updates, work = step.updates.values(), step.plan.work
    lengths, losses = np.array([(u.norm, abs(u.loss)) for u in updates]).reshape(-1, 2).T
    spreads = np.zeros(len(lengths))
    if step.model.float_buffers.numel():
        spreads[:] = [norm(u.float_buffers.double().nan_to_num(0, 0, 0)) for u in updates]
    # Only a sum over all examples, or steps that nobody has counted, grow with their number.
    examples = np.array([u.examples if work.batch_size == "full" or not u.steps else 1 for u in updates])
    columns = (
        lengths,
        lengths / (work.lr * step.steps),
        lengths / examples,
        spreads,
        losses,
        losses / examples,
    )
    with np.errstate(divide="ignore"):
        return np.log10(columns).T.astype(np.float32)
