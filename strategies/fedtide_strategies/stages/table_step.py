"""A step of `auto` from its table of clients."""

import numpy as np
import torch

from fedtide_strategies.round import Attribution, Floats, Indices, Step, changed
from fedtide_strategies.stages.aggregation import weighted_sum
from fedtide_strategies.stages.client_table import ClientTable, Rows
from fedtide_strategies.stages.response import Response, Work
from fedtide_strategies.stages.stand_in_rule import Shares, divide_or_zero

_MOST_OBSERVATIONS = 8
"""Of a round's clients, this many are enough to fit the response."""
_LIKENESS = 4
"""An update counts in an undrawn client's row by the ratio of their times online, to this power."""
_EVEN_STEPS = 1.5
"""Up to this ratio between clients' steps, a rough fit corrects them well enough."""
_MOST_ITERATIONS, _CLOSE_ENOUGH = 4, 0.05
"""The step's equation is solved until its residual is this share of the first."""


class TableStep:
    def __init__(self, table: ClientTable, step: Step, shares: Shares, presence: Indices) -> None:
        """`presence` has the number of rounds in which each client has been reachable."""
        self._table, self._step, self._shares, self._counted = table, step, shares, step.counted
        self._model = step.round.model.parameters.to(step.round.dtype).numpy()
        self._new = torch.stack(list(step.deltas.values())).numpy()
        self._bases = np.broadcast_to(self._model, self._new.shape)
        if step.late:
            late = step.late
            self._bases = np.stack([late[n].parameters if n in late else self._model for n in step.updates])
        self._lr = np.array(step.plan.work.lr)
        lr = [step.late[n].lr if n in step.late else self._lr for n in step.updates]
        self._work = Work(np.array(lr), step.steps)
        self._again = np.flatnonzero(table.own[self._counted])
        """The places of the updates that can be compared with an earlier one."""
        # The undrawn are like those that are drawn for the first time and have been online as often.
        self._undrawn = np.flatnonzero(changed(shares.present, self._counted, False))
        firsts = ~table.own[self._counted]
        ratios = presence[self._undrawn, None].clip(1) / presence[self._counted].clip(1)
        self._mixes = np.minimum(ratios, 1 / ratios) ** _LIKENESS * (firsts if firsts.any() else 1)
        self.likeness = changed(np.zeros(len(presence)), self._undrawn, self._mixes.mean(1))
        """For each undrawn client, how well this round's updates represent it, from 0 to 1."""

    @property
    def has_uneven_steps(self) -> bool:
        steps = np.append(self._table.steps[self._table.own], self._work.steps)
        return bool(steps.max() > _EVEN_STEPS * steps.min())

    def observe(self, response: Response) -> Response:
        if response.refuted or not len(self._again):
            return response
        turn = self._step.round.number % len(self._again)
        places = np.roll(self._again, -turn)[:: -(-len(self._again) // _MOST_OBSERVATIONS)]
        table, clients = self._table, self._counted[places]
        new, old = self._new[places].astype(np.float64), table.updates[clients].astype(np.float64)
        moved = self._bases[places].astype(np.float64) - table.models[clients]
        work = Work(self._work.lr[places], self._work.steps[places])
        return response.after(new, work, old, table.work(clients), moved)

    def fit_terms(self) -> Floats:
        """As `Shares.refitted` takes them. (1 − λ a) h should equal Δ."""
        table, places = self._table, self._again
        clients, new = self._counted[places], self._new[places]
        old = table.updates[clients] * (self._work.lr[places] / table.lr[clients])[:, None]
        squares, products = _dots(old, old), _dots(old, new)
        taken = divide_or_zero(_dots(old, self._bases[places] - table.models[clients]), squares)
        lengths = squares * _dots(new, new)
        sines = (lengths > 0) - divide_or_zero(products.clip(0) ** 2, lengths)
        terms = (taken * (squares - products)).sum(), (taken**2 * squares).sum(), sines.sum(), len(places)
        return np.divide(terms, len(self._new))

    def take_step(self, decay: float) -> None:
        """With stand-ins that shrink as the model moves in their direction."""
        step, shares, table = self._step, self._shares, self._table
        factors = shares.size * shares.fresh * step.weights
        if step.late:
            taken = divide_or_zero(_dots(self._new, self._model - self._bases), _dots(self._new, self._new))
            factors = factors * (1 - decay * taken).clip(0, 1) * self._lr / self._work.lr
        step.direction = weighted_sum(factors, step.deltas.values())
        left: Floats | float = 1.0
        if shares.absent.any():
            scales = divide_or_zero(self._lr, table.lr)
            direction, left = self._solve(step.direction.numpy(), scales, decay)
            step.direction = torch.from_numpy(direction)
        self._attribute(np.where(shares.departed, left, 1))

    def take_predicted_step(self, response: Response) -> None:
        """With what every client would send at the next model, after equally many steps."""
        step, shares, table, curvature = self._step, self._shares, self._table, response.curvature
        steps = table.steps.copy()
        steps[self._counted] = self._work.steps
        even = not (shares.absent.any() or np.ptp(self._work.steps))
        usual = float(self._work.steps[0] if even else (steps * shares.target).sum())
        self._attribute(1.0, None if step.model.float_buffers.numel() else usual)  # Buffers stay uneven.
        gain = float(Work(self._lr, np.array(usual)).gain(curvature))
        factors = shares.size * shares.fresh * step.weights
        scales = divide_or_zero(np.array(gain), self._work.gain(curvature))
        direction = weighted_sum(factors * scales, step.deltas.values()).numpy()
        if step.late:
            direction -= gain * _combine(factors, self._model - self._bases)
        weights = shares.size * shares.absent
        if weights.any():
            scales = divide_or_zero(np.array(gain), Work(table.lr, table.steps).gain(curvature))
            direction += _combine(weights * scales, table.updates)
            direction -= gain * _combine(weights, self._model - table.models)
            direction /= 1 + gain * weights.sum()
        step.direction, step.notes.extrapolates = torch.from_numpy(direction), response.is_exact
        if response.is_close:
            step.notes.contraction = gain * shares.size / (1 + gain * float(weights.sum()))

    def table_after(self, parts: Floats) -> ClientTable:
        """`parts` are those of each client's row that this round's updates get."""
        table, counted, work = self._table.copy(), self._counted, self._work
        table.add(counted, parts[counted], self._new, self._bases, work)
        table.own[counted] = True
        if len(self._undrawn):
            mixes = self._mixes / self._mixes.sum(1, keepdims=True)
            # Few clients differ in their time online, and each different mix is made once.
            mixes, places = np.unique(mixes, axis=0, return_inverse=True)
            new, bases, lr, steps = (
                np.einsum("un,n...->u...", mixes.astype(values.dtype), values)[places]
                for values in (self._new, self._bases, *work)
            )
            table.add(self._undrawn, parts[self._undrawn], new, bases, Work(lr, steps))
        return table

    def _attribute(self, left: Floats | float, equal_steps: float | None = None) -> None:
        """What the cohort carries for the undrawn clients goes to them, since it is a sample of them."""
        step, shares = self._step, self._shares
        weights = shares.size * shares.target * left
        weights[self._counted] = weights[self._counted].sum() * step.weights
        step.attribution = Attribution(weights, equal_steps=equal_steps)

    def _solve(self, fresh: Rows, scales: Floats, decay: float) -> tuple[Rows, Floats]:
        """Solve d = fresh + Σ η w_n max(0, 1 − λ a_n(x + d)) h_n, where h_n is row n times its scale.

        d minimises a convex function whose curvature is from 1 to 1 + λ η, so steepest descent is quick.
        It is returned with the part of each row that is left.
        """
        rows, weights = self._table.updates, self._shares.size * self._shares.absent * scales
        slopes = divide_or_zero(np.array(decay), _dots(rows, rows) * scales)
        ahead = np.einsum("nd,d->n", rows, self._model) - _dots(rows, self._table.models)
        direction, first = np.zeros_like(fresh), 0.0
        for _ in range(_MOST_ITERATIONS):
            factors = weights * (1 - slopes * ahead).clip(0)
            residual = fresh - direction + _combine(factors, rows)
            square = float(np.square(residual, dtype=np.float64).sum())
            first = first or square
            if square <= _CLOSE_ENOUGH**2 * first:
                break
            along = np.einsum("nd,d->n", rows, residual).astype(np.float64)
            acting = (factors > 0) | (along < 0)
            length = square / (square + float((weights * slopes * along**2)[acting].sum()))
            direction, ahead = direction + length * residual, ahead + length * along
        return direction, (1 - slopes * ahead).clip(0, 1)


# Neither uses BLAS, whose last bits depend on the number of threads.
def _dots(first: Rows, second: Rows) -> Floats:
    return np.asarray(np.einsum("nd,nd->n", first, second), np.float64)


def _combine(weights: Floats, rows: Rows) -> Rows:
    return np.asarray(np.einsum("n,nd->d", weights.astype(rows.dtype), rows))
