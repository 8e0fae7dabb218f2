"""Whether one curvature explains how the clients' updates respond to the model, and if so which.

If client n's loss is a |x − z_n|² / 2, then τ steps of size γ from x give the update

    Δ = G (z_n − x),    G = 1 − (1 − γ a)^τ.

One update then tells what the client would send at any model, step size and number of steps. Few real models
are like that, so the fit is used only while it predicts the clients that reply.
"""

import math
from typing import NamedTuple

import numpy as np

from fedtide_strategies.round import Floats, Step

_CANDIDATES = np.geomspace(1e-3, 30, 160)
"""The values of a γ τ that are tried, for the γ and τ of the first observation."""
USABLE, CLOSE, EXACT = 0.3, 0.08, 0.015
"""The unexplained share of the response below which the fit is used for stand-ins, to correct unequal steps,
and for clients that have departed."""
_SOFTEST = 0.4
"""The fit is used only while, along every direction, updates respond by at least this share of it. Early
rounds move along the stiffest directions, and a fit to those alone would hold the others back."""
_REFUTING_ERRORS = 4.0
"""At this many standard errors below that, the fit is given up."""
_ROUNDING = 1e-2
"""A response under this share of an update may be mere rounding."""
_MOST_PARAMETERS = 64
"""Of a model whose every direction can be checked."""


class Work(NamedTuple):
    """The γ and τ of some updates."""

    lr: Floats
    steps: Floats

    def gain(self, curvature: float | Floats) -> Floats:
        return np.asarray(1 - np.maximum(0, 1 - self.lr * curvature) ** self.steps)


class Response(NamedTuple):
    """`_asdict()` gives the form that a state holds."""

    unit: float = 0.0
    """The curvature for which a γ τ is 1."""
    errors: Floats = np.zeros(len(_CANDIDATES))
    """Each candidate's squared error. An observation weighs as the square of how far the model has moved."""
    moved: Floats = np.zeros(len(_CANDIDATES))
    """The squared response that each candidate predicts, weighted likewise."""
    moments: Floats = np.zeros(0)
    """Sums of outer products: of the predicted response with itself and with the error, and of the error."""
    observations: int = 0
    curvature: float = 0.0
    unexplained: float = 1.0
    unconfirmed: bool = False
    """Whether some direction may be softer than the fit."""
    refuted: bool = False

    @property
    def is_usable(self) -> bool:
        return not self.unconfirmed and self.unexplained < USABLE

    @property
    def is_close(self) -> bool:
        return not self.unconfirmed and self.unexplained < CLOSE

    @property
    def is_exact(self) -> bool:
        return not self.unconfirmed and self.unexplained < EXACT

    def contraction(self, step: Step) -> float | None:
        """G for the round's usual work, if the fit is close."""
        work = Work(np.array(step.plan.work.lr), step.steps.mean())
        return float(work.gain(self.curvature)) if self.is_close else None

    def after(self, new: Floats, work: Work, old: Floats, earlier: Work, moved: Floats) -> "Response":
        """With more observations: clients that had sent `old` sent `new`, after the model `moved`."""
        weights = np.einsum("nd,nd->n", moved, moved)
        if moved.shape[1] > _MOST_PARAMETERS:
            return self._replace(unconfirmed=True, refuted=True)
        if not weights.any():
            return self
        unit = self.unit or 1 / float((work.lr * work.steps).mean())
        candidates = unit * _CANDIDATES[:, None]
        gains, vectors = work.gain(candidates), np.stack([new, old, moved])
        factors = np.stack([np.ones_like(gains), -gains / earlier.gain(candidates).clip(1e-300), gains])
        products = np.einsum("ind,jnd->ijn", vectors, vectors) * weights
        errors = self.errors + (np.einsum("ijn,jcn->icn", products, factors) * factors).sum((0, 2))
        responses = self.moved + np.einsum("cn,n->c", gains**2, products[2, 2])
        place, least = _lowest(errors)
        curvature = unit * float(np.exp(np.interp(place, range(len(errors)), np.log(_CANDIDATES))))

        gain = work.gain(curvature)[:, None]
        predicted = gain * moved
        error = new - gain / earlier.gain(curvature).clip(1e-300)[:, None] * old + predicted
        # Each observation counts alike, or the large ones of the first rounds would hide all others.
        lengths = np.sqrt((np.square(predicted) + np.square(error)).sum(1, keepdims=True))
        lengths = np.maximum(lengths, _ROUNDING * np.abs(new).max(initial=1e-30))
        predicted, error = predicted / lengths, error / lengths
        pairs = (predicted, predicted), (predicted, error), (error, error)
        moments = np.stack([np.einsum("ni,nj->ij", *pair) for pair in pairs])
        moments, count = moments + (self.moments if self.observations else 0), self.observations + len(new)
        unexplained = least / (float(responses[round(place)]) or np.inf) if responses.any() else 1.0
        unconfirmed, refuted = self.unconfirmed, False
        if int(8 * math.log(count)) > int(8 * math.log(self.observations or 1)):
            share, deviation = _responses_by_direction(moments, count)
            unconfirmed = bool((share - deviation < _SOFTEST).any())
            refuted = bool((share + _REFUTING_ERRORS * deviation < _SOFTEST).any())
        return Response(unit, errors, responses, moments, count, curvature, unexplained, unconfirmed, refuted)


def _responses_by_direction(moments: Floats, count: int) -> tuple[Floats, Floats]:
    """Along each direction in which the model has moved: the share of the response seen, and its error."""
    sizes, directions = np.linalg.eigh(moments[0])
    directions = directions[:, sizes > 1e-4 * sizes[-1]]
    squares, products, errors = (moments @ directions * directions).sum(1)
    undone = products / squares
    return 1 - undone, np.sqrt((errors - undone * products).clip(0) / count / squares)


def _lowest(values: Floats) -> tuple[float, float]:
    """The place and the value of the minimum, from a parabola through the lowest three."""
    best = int(values.argmin())
    if not 0 < best < len(values) - 1:
        return best, max(0.0, float(values[best]))
    before, at, after = values[best - 1 : best + 2].tolist()
    shift = (before - after) / (2 * (before - 2 * at + after) or np.inf)
    return best + shift, max(0.0, at - (before - after) * shift / 4)
