"""A stand-in for each client, made of its clipped updates, and the vector that each has in a round.

Nothing that one client sends changes another's vector, except through a median or the (f + 1)-th largest of
the roster's values. Updates are divided by their step size, so a change of that touches no stand-in.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats, Indices, Round, StageState, Step, changed
from fedtide_strategies.stages.aggregation import dot
from fedtide_strategies.stages.auto import EARLIER_STAYS, RECENCY
from fedtide_strategies.stages.robust.bounds import ranked
from fedtide_strategies.stages.stand_in_rule import FIT_FORGETTING, divide_or_zero, least_decay
from fedtide_strategies.stages.stored_step import respond

CLIP = 1.5
"""An update may be this many times as long as is usual for the client with the (f + 1)-th longest."""
LARGEST_FACTOR = 4.0
"""A stand-in grows by at most this, however far the model moves against it."""
_LARGE = 2**18
_ROUNDING = 1e-5
"""Below this share of the squared clip norm, a stand-in's squared length may be mere rounding."""


class Vectors(NamedTuple):
    """v_n = scales_n × the client's update, or its stand-in if it is not among the `counted`."""

    counted: Indices
    updates: Tensor
    stand_ins: Tensor
    scales: Floats
    products: Floats
    """⟨v_m, v_n⟩."""
    steady_products: Floats
    """Those of the clipped stand-ins, also for the counted clients."""
    along: Floats
    """Those of the same with the model's drift, and with the model."""
    unclipped: Floats
    """The share of each vector that clipping has left."""
    decay: float
    """λ."""

    def direction(self, weights: Floats) -> Tensor:
        """Σ weights_n v_n, with the stand-ins evaluated where that step ends."""
        counted, factors = self.counted, weights * self.scales
        direction = torch.tensor(factors[counted]).to(self.updates) @ self.updates
        if not len(absent := np.flatnonzero(changed(factors, counted, 0))):
            return direction
        products = self.products[np.ix_(absent, absent)]
        ahead = np.einsum("k,kn->n", weights[counted], self.products[np.ix_(counted, absent)])
        acting = respond(products, weights[absent], divide_or_zero(ahead, products.diagonal()), self.decay)
        factors = changed(np.zeros(len(weights)), absent, acting) * self.scales
        return direction.add_(torch.tensor(factors).to(direction) @ self.stand_ins)


@dataclass
class Memory:
    """A round's working copy of the state."""

    mass: Floats
    """How many rounds each stand-in averages over. Without any, it does not act and will be replaced."""
    norms: Floats
    """The mean norm of each client's updates, before clipping."""
    anchors: Floats
    """The mean of ⟨Δ, x⟩ over a stand-in's updates, each with the model x at which it was computed."""
    last_step: Indices
    fits: Floats
    """The numerator and the denominator of each client's own λ."""
    products: Floats
    """⟨h_m, h_n⟩."""
    stand_ins: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    steps: int = 0

    @classmethod
    def empty(cls, clients: int) -> Self:
        last_step, fits = np.zeros(clients, np.int64), np.zeros((clients, 2))
        return cls(*np.zeros((3, clients)), last_step, fits, np.zeros((clients, clients)))  # type: ignore[call-arg]

    @classmethod
    def of(cls, state: StageState, round: Round) -> Self:
        old = rows = state["stand_ins"]
        # One from a checkpoint may be out of alignment, which would change the last bits of products.
        if len(old) < len(round.target) or not round.in_place or old.data_ptr() % 64:
            rows = torch.empty(len(round.target), len(round.model.parameters), dtype=round.dtype)
            rows[: len(old), : old.shape[1]], rows[len(old) :] = old, 0
        arrays = {key: own.copy() for key, own in state.items() if isinstance(own, np.ndarray)}
        return cls(**arrays, stand_ins=rows, steps=state["steps"])

    def vectors(self, step: Step, drift: Tensor | None, attackers: int) -> Vectors:
        """Store the round's updates, and return what acts for each client."""
        counted, lr, model = step.counted, step.plan.work.lr, step.round.model.parameters.to(step.round.dtype)
        known, parts = self.mass[counted] > 0, self._make_room(counted)
        rows, bound, unclipped = self._clipped(
            step, parts, attackers, model, model * 0 if drift is None else drift
        )
        updates = rows[:-2]
        among, across = (_products(rows, others) for others in (updates, self.stand_ins))
        (among, at_model, _), (across, moved, along_drift) = ((p[:-2], *p[-2:]) for p in (among, across))
        anchors = at_model.copy()
        for place in np.flatnonzero([client in step.late for client in step.updates]).tolist():
            anchors[place] = dot(updates[place], step.late[counted[place]].parameters)

        ridge = _ROUNDING * bound**2 * np.eye(len(self.mass))
        taken = divide_or_zero((moved - self.anchors) / lr, (self.products + ridge).diagonal())
        decay = self._refit(step, known * taken[counted], across[:, counted].diagonal())
        taken[counted] = divide_or_zero((at_model - anchors).clip(0) / lr, among.diagonal())
        self._add(counted, parts, updates, anchors, among, across)

        # Stand-ins hold less noise than single updates, so their lengths bound a steady push more tightly.
        lengths = np.sqrt((self.products + ridge).diagonal().clip(0)) * (self.mass > 0)
        steady = _within(lengths, ranked(lengths, attackers)) * (self.mass > 0)
        scales = steady * (1 - decay * taken).clip(0, LARGEST_FACTOR)
        scales *= changed(_within(scales * lengths, bound), counted, 1)
        products, across[:, counted] = self.products + ridge, among
        products[counted], products[:, counted] = across, across.T
        return Vectors(
            counted=counted,
            updates=updates,
            stand_ins=self.stand_ins,
            scales=scales,
            products=products * scales * scales[:, None],
            steady_products=self.products * np.outer(*[np.maximum(scales, steady)] * 2),
            along=np.stack([along_drift, moved]) * np.maximum(scales, steady),
            unclipped=steady * changed(np.ones(len(steady)), counted, unclipped),
            decay=decay,
        )

    def _make_room(self, counted: Indices) -> Floats:
        """The part of its client's stand-in that each update gets."""
        stayed = np.where(self.last_step[counted] == self.steps, 1, EARLIER_STAYS)
        self.steps += 1
        self.mass[counted] = self.mass[counted] * (1 - 1 / self.steps) ** RECENCY * stayed + 1
        self.last_step[counted] = self.steps
        return 1 / self.mass[counted]

    def _clipped(
        self, step: Step, parts: Floats, attackers: int, *more: Tensor
    ) -> tuple[Tensor, float, Floats]:
        """The clipped updates as rows with `more` below, the clip norm, and what is left of each."""
        lr = np.array([step.late[n].lr if n in step.late else step.plan.work.lr for n in step.updates])
        norms = divide_or_zero(np.array([update.norm for update in step.updates.values()]), lr)
        self.norms[step.counted] += parts * (norms - self.norms[step.counted])
        bound = CLIP * ranked(self.norms, attackers)
        left, rows = _within(norms, bound), more[0].new_empty(len(norms) + len(more), len(more[0]))
        for row, delta, factor in zip(rows, step.deltas.values(), divide_or_zero(left, lr), strict=False):
            torch.mul(delta, float(factor), out=row)
        torch.stack(more, out=rows[len(norms) :])
        return rows, bound, left

    def _refit(self, step: Step, taken: Floats, agreements: Floats) -> float:
        """λ: the median of the clients' own least-squares fits of (1 − λ a) h to Δ."""
        counted, squares = step.counted, self.products.diagonal()[step.counted]
        terms = np.stack([taken * (squares - agreements), taken**2 * squares], 1)
        self.fits[counted] = FIT_FORGETTING * self.fits[counted] + terms
        numerators, denominators = self.fits[self.fits[:, 1] > 0].T
        if not len(numerators):
            return 1.0
        return float(
            np.median(numerators.clip(least_decay(step) * denominators, denominators) / denominators)
        )

    def _add(
        self, clients: Indices, parts: Floats, updates: Tensor, anchors: Floats, among: Floats, across: Floats
    ) -> None:
        """The new products follow from those `among` the updates, and `across` to the old stand-ins."""
        new, kept = parts[:, None], 1 - parts[:, None]
        mixed = kept * self.products[clients] + new * across
        mixed[:, clients] = kept.T * mixed[:, clients] + parts * (kept * across[:, clients].T + new * among)
        self.products[clients], self.products[:, clients] = mixed, mixed.T
        self.anchors[clients] += parts * (anchors - self.anchors[clients])
        for client, part, update in zip(clients.tolist(), parts.tolist(), updates, strict=True):
            self.stand_ins[client].lerp_(update, part)


def _products(first: Tensor, second: Tensor) -> Floats:
    """Of their rows. Where it applies, oneDNN is up to twice as fast as torch's default."""
    if first.dtype == torch.float32 and second.numel() > _LARGE and torch.backends.mkldnn.is_available():
        first = first.to_mkldnn()
    return np.asarray(torch.nn.functional.linear(first, second).to_dense().double())


def _within(lengths: Floats, bound: float) -> Floats:
    """The factors that shorten each to at most `bound`."""
    return np.where(lengths > bound, divide_or_zero(np.array(bound), lengths), 1.0)
