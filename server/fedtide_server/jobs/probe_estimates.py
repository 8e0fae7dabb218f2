"""From the readings of a sample of clients to estimates for the whole roster.

Everything is built on the squared distances between pairs of clients. A mean over sampled pairs estimates
the mean over all pairs, so the size of the sample leaves no bias, and each reading's own noise is subtracted.
An estimate of a square can therefore fall below zero. It is left so, for means over probes to stay unbiased.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedtide_proto.messages.probe import Reading
from fedtide_strategies.round import Floats, Indices


class RoundWeights(NamedTuple):
    """The weights q of one round."""

    clients: Indices
    weights: Floats
    unasked: float = 0.0
    """The share of the reachable clients that was not asked."""


class Sample:
    def __init__(self, readings: Mapping[int, Reading], target: Floats) -> None:
        """`readings` are by roster position: at least two, unless the objective has only one client."""
        self._clients = np.array(sorted(readings))
        self._target = target
        self._shares = target[self._clients] / target[self._clients].sum()
        ordered = [readings[client] for client in self._clients.tolist()]
        self._gradient, self._local, self._still = np.array(
            [[sketch.numpy() for sketch in reading.sketches] for reading in ordered]
        ).swapaxes(0, 1)
        self._loss, self._variance, self._noise, self._smoothness, _ = np.array(
            [r.metrics for r in ordered]
        ).T
        self._pair_distances = _distances(self._gradient) - self._noise - self._noise[:, None]
        np.fill_diagonal(self._pair_distances, 0)

    def constants(self) -> dict[str, float]:
        heterogeneity = self._spread(self._pair_distances)
        return {
            "loss": float(self._shares @ self._loss),
            "gradient_squared": self._mean_square(self._gradient)
            - float(self._shares @ self._noise)
            - heterogeneity,
            "sigma_squared": float(self._shares @ self._variance),
            "zeta_squared": heterogeneity,
            "smoothness": float(self._smoothness.max()),
            "drift_squared": self._drift(),
        }

    def participation(self, rounds: Sequence[RoundWeights], period: int) -> tuple[float, float]:
        """δ²(P), as the mean over the windows that end with the last of `rounds`, and its standard error.

        With a = q̄ − p Σq̄, which sums to 0, δ² = −½ Σ a_n a_m |∇f_n − ∇f_m|². What the mean distance
        gives is known for the whole roster, and only the rest is scaled up from the sampled pairs.
        """
        size, roster = len(self._clients), int(np.count_nonzero(self._target))
        if size < 2:
            return 0.0, 0.0
        sampled, squares = [], []
        for end in range(len(rounds), period - 1, -period):
            window = rounds[end - period : end]
            clients = np.concatenate([round.clients for round in window])
            weights = np.concatenate([round.weights for round in window])
            mean = np.bincount(clients, weights, len(self._target)) / period
            excess = mean - mean.sum() * self._target
            sampled.append(excess[self._clients])
            squares.append(excess @ excess)
        usual = self._pair_distances.sum() / (size * (size - 1))
        seen = size * (size - 1) / (roster * (roster - 1))
        pairs = np.transpose(sampled) @ sampled / len(sampled) * (self._pair_distances - usual) / seen
        np.fill_diagonal(pairs, 0)
        # Hoeffding's two parts of the variance of a sum over pairs. The rows' spread counts the second twice.
        by_pair = (1 - seen) * (pairs**2).sum() / 2
        by_client = (1 - size / roster) * size * pairs.sum(1).var()
        return float(usual * np.mean(squares) - pairs.sum()) / 2, math.sqrt(max(by_pair, by_client - by_pair))

    def _drift(self) -> float:
        """|Σ p_n (u_n / ρ − ∇f_n)|², for local directions u. A common factor ρ is only a step size."""
        local, still = self._mean_square(self._local), self._mean_square(self._still)
        errors = self._local / math.sqrt(local or 1.0) * math.sqrt(still) - self._still
        return self._mean_square(errors) - self._spread(_distances(errors))

    def _mean_square(self, vectors: Floats) -> float:
        return float(self._shares @ (vectors**2).sum(1))

    def _spread(self, distances: Floats) -> float:
        """Σ p_n |v_n − v̄|² over the roster, which is ½ Σ p_n p_m |v_n − v_m|²."""
        pairs = 1 - self._shares @ self._shares
        if pairs <= 0:
            return 0.0
        return float(self._shares @ distances @ self._shares / pairs * (1 - self._target @ self._target) / 2)


def periods(rounds: int, window: int | None) -> Iterable[int]:
    """The P for which δ² is reported: 1, 2, 4, … rounds, and as many of the strategy's own windows."""
    ladder = {unit << power for unit in (1, window or 1) for power in range(rounds.bit_length())}
    return sorted(period for period in ladder if period <= rounds)


def _distances(vectors: Floats) -> Floats:
    centred = vectors - vectors.mean(0)  # A large common part would cost digits.
    products = centred @ centred.T
    distances: Floats = products.diagonal() + products.diagonal()[:, None] - 2 * products
    return distances
