"""A step of `auto` from its stored updates, of which only inner products are needed."""

import numpy as np
from torch import Tensor

from fedtide_strategies.round import Floats, Indices, Step, changed
from fedtide_strategies.stages.aggregation import dot, weighted_sum
from fedtide_strategies.stages.stand_in_rule import divide_or_zero
from fedtide_strategies.stages.stored_updates import SHARED, StoredUpdates


class StoredStep:
    """Appends the round's updates to the stored ones, and computes the fit of λ and the direction d."""

    def __init__(self, stored: StoredUpdates, step: Step, own: bool) -> None:
        self._stored, self._step, self._own = stored, step, own
        self._model = step.round.model.parameters.to(step.round.dtype)
        self._new = np.arange(len(stored), len(stored) + (len(step.updates) if own else 1))
        counted = step.counted
        bases = [step.late[n].parameters if n in step.late else self._model for n in step.updates]
        if own:
            anchors = list(map(dot, step.deltas.values(), bases))
            senders, parts = list(counted[:, None]), list(np.ones((len(counted), 1)))
            stored.append(list(step.updates.values()), np.array(anchors), counted, senders, parts)
            late = [n in step.late for n in step.updates]
        else:
            mean = weighted_sum(step.weights, step.deltas.values())
            late = [any(n in step.late for n in step.updates)]
            base = weighted_sum(step.weights / step.weights.sum(), bases) if late[0] else self._model
            stored.append([mean], np.array([dot(mean, base)]), np.array([SHARED]), [counted], [step.weights])
        self._moved = {k: 0.0 for k, is_late in zip(self._new.tolist(), late, strict=True) if not is_late}

    def taken(self, chosen: Indices, squares: Floats) -> Floats:
        """a_k(x)."""
        for k in chosen.tolist():
            if k not in self._moved:
                self._moved[k] = self._stored.product_with(k, self._model) - self._stored.anchors[k]
        return divide_or_zero(np.array([self._moved[k] for k in chosen.tolist()]), squares)

    def fit_terms(self) -> Floats:
        """From the new updates and their stand-ins: λ's numerator and denominator, sin² of the angle, 1."""
        step, terms = self._step, np.zeros(4)
        mixes = self._stored.shares[:, step.counted].astype(np.float64)
        mixes = mixes.T if self._own else (mixes * step.weights).sum(1)[None]
        for new, mix in zip(self._new, mixes, strict=True):
            if not (mix > 0).any():
                continue
            chosen = np.append(np.flatnonzero(mix > 0), new)
            products = self._stored.products(chosen)
            stand_in = np.append(mix[mix > 0] / mix[mix > 0].sum(), 0)
            # Σ mix_k (1 − λ a_k) h_k should equal (1 − λ a) Δ.
            error = changed(stand_in, np.array([-1]), -1)
            slope = error * self.taken(chosen, products.diagonal())
            lengths = stand_in @ products @ stand_in * products[-1, -1]
            cosine = max(0, stand_in @ products[-1]) ** 2 / lengths if lengths > 0 else 1
            terms += slope @ products @ error, slope @ products @ slope, 1 - cosine, 1
        return terms / len(self._new)

    def direction(self, fresh: float, weights: Floats, decay: float) -> tuple[Tensor, Floats]:
        """Solve d = fresh × Σ q Δ + Σ weights_k g_k(x + d), and also return each g_k / h_k.

        A late update has decayed like a stored one.
        """
        stored, new = self._stored, self._new
        factors = fresh * (self._step.weights if self._own else np.ones(1))
        if self._step.late:
            squares = np.array([stored.products(k)[0, 0] for k in new[:, None]])
            factors *= (1 - decay * self.taken(new, squares)).clip(0, 1)
        direction = weighted_sum(factors, map(stored.vector, new.tolist()))
        acting = np.flatnonzero(weights > 1e-9)
        products = stored.products(acting)
        squares = products.diagonal()
        ahead = np.array([stored.product_with(k, direction) for k in acting.tolist()])
        taken = self.taken(acting, squares) + divide_or_zero(ahead, squares)
        factors = respond(products, weights[acting], taken, decay)
        for k, factor in zip(acting.tolist(), factors, strict=True):
            if factor:
                direction.add_(stored.vector(k), alpha=factor * stored.gains[k])
        return direction, changed(np.ones(len(weights)), acting, factors / weights[acting])


def respond(products: Floats, weights: Floats, taken: Floats, decay: float) -> Floats:
    """The factors u_k = weights_k max(0, 1 − λ (taken_k + ⟨h_k, Σ u h⟩ / |h_k|²)).

    In scaled form this is a linear complementarity problem with a positive definite matrix, so it has one
    solution, and pivoting finds it (Júdice and Pires, 1994).
    """
    lengths, roots = np.sqrt(products.diagonal()), np.sqrt(weights)
    scale = divide_or_zero(roots, lengths)
    matrix = np.eye(len(weights)) + decay * products * scale * scale[:, None]
    wanted = roots * lengths * (1 - decay * taken)
    active = wanted > 0
    for attempt in range(10 + 4 * len(weights)):
        solution = np.zeros(len(weights))
        solution[active] = np.linalg.solve(matrix[active][:, active], wanted[active])
        wrong = np.flatnonzero(np.where(active, solution < 0, matrix @ solution < wanted))
        if not len(wrong):
            break
        # Changing all that are wrong is faster, but can go round in circles.
        active[wrong if attempt < 10 else wrong[-1]] ^= True
    return np.asarray(solution.clip(0) * scale)
