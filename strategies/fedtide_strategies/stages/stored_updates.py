"""The memory of `auto`: a limited number of stored updates, each standing in for some clients.

A stored update is a weighted mean of updates. The model at which they were computed is kept only as its inner
product with the mean, so each costs one model-sized vector.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedtide_proto.messages.training import Update
from fedtide_strategies.round import Floats, Indices, StageState
from fedtide_strategies.stages.aggregation import dot, weighted_sum

SHARED = -1
"""The owner of a stored update that stands in for several clients."""


@dataclass
class StoredUpdates:
    """A round's working copy of the state. Methods replace its arrays, and never write into the state's."""

    vectors: list[Tensor | Update]
    """This round's entries are `Update` objects until merged or kept, so large ones can stay on disk."""
    gains: Floats
    """h_k is gains[k] × vectors[k], so that a change of the step size touches no vector."""
    anchors: Floats
    """⟨h_k, x_k⟩, with x_k the model at which h_k was computed."""
    known_products: Floats
    """⟨h_j, h_k⟩, or NaN until it is first needed."""
    owners: Indices
    """The one client for which each stands in, or SHARED."""
    senders: list[Indices]
    """Whose updates each holds."""
    parts: list[Floats]
    """The weights of those updates in it, which sum to 1."""
    shares: NDArray[np.float32]
    """[k, n] is the part of client n's stand-in that is h_k. A column sums to 1, or to 0 if it has none."""

    @classmethod
    def empty(cls, clients: int) -> Self:
        none, shares = np.zeros(0), np.zeros((0, clients), np.float32)
        return cls([], none, none, np.zeros((0, 0)), np.zeros(0, np.int64), [], [], shares)

    @classmethod
    def from_state(cls, state: StageState) -> Self:
        lists = {key: list(state[key].values()) for key in ("vectors", "senders", "parts")}
        return cls(**{**state, **lists, "known_products": state["known_products"].copy()})

    def to_state(self) -> StageState:
        lists = {"vectors": map(self.vector, range(len(self))), "senders": self.senders, "parts": self.parts}
        return vars(self) | {key: {str(k): v for k, v in enumerate(own)} for key, own in lists.items()}

    def vector(self, k: int) -> Tensor:
        return held.delta if isinstance(held := self.vectors[k], Update) else held

    def __len__(self) -> int:
        return len(self.vectors)

    def products(self, chosen: Indices) -> Floats:
        """The inner products among the chosen."""
        block = chosen[:, None], chosen
        rows, columns = np.nonzero(np.isnan(self.known_products[block]))
        self._compute(chosen[rows], chosen[columns])
        return self.known_products[block]

    def product_with(self, k: int, vector: Tensor) -> float:
        return float(self.gains[k]) * dot(self.vector(k), vector)

    def weights(self, of_clients: Floats) -> Floats:
        """What each stored update weighs, if each client's stand-in has the given weight."""
        # Not `@`, whose last bits depend on the number of threads.
        return np.asarray(np.einsum("kn,n->k", self.shares, of_clients.astype(np.float32)), np.float64)

    def influence(self, weights: Floats) -> Floats:
        """What each client's updates weigh, if the stored updates have the given weights."""
        if not len(self):
            return np.zeros(self.shares.shape[1])
        parts = [weight * own for weight, own in zip(weights.tolist(), self.parts, strict=True)]
        sums = np.bincount(np.concatenate(self.senders), np.concatenate(parts), self.shares.shape[1])
        return np.asarray(sums, np.float64)

    def rescale(self, ratio: float) -> None:
        self.gains, self.anchors = self.gains * ratio, self.anchors * ratio
        self.known_products *= ratio**2

    def append(
        self,
        vectors: Sequence[Tensor | Update],
        anchors: Floats,
        owners: Indices,
        senders: list[Indices],
        parts: list[Floats],
    ) -> None:
        """Add updates that stand in for nobody until `assign` is called."""
        old, size = len(self), len(self) + len(vectors)
        products = np.full((size, size), np.nan)
        products[:old, :old], self.known_products = self.known_products, products
        self.vectors, self.senders = [*self.vectors, *vectors], self.senders + senders
        self.parts = self.parts + parts
        self.gains = np.concatenate([self.gains, np.ones(len(vectors))])
        self.anchors = np.concatenate([self.anchors, anchors])
        self.owners = np.concatenate([self.owners, owners])

    def assign(self, parts: Floats, target: Floats, limit: int) -> None:
        """Give the appended updates these parts of the clients' stand-ins, and merge down to `limit`."""
        old = len(self.shares)
        shares = np.zeros((len(self), len(parts)), np.float32)
        np.multiply(self.shares, (1 - parts).astype(np.float32), out=shares[:old])
        for k, owner in enumerate(self.owners[old:].tolist(), old):
            clients = slice(None) if owner == SHARED else owner
            shares[k, clients] = parts[clients]
        self.shares = shares
        if len(self) > limit:
            self._merge_down(self.weights(target) + 1e-30, limit)

    def forget(self, client: int) -> None:
        """Discard whatever holds the client's updates. The rest take over from what was discarded."""
        holding = np.array([client in senders for senders in self.senders], bool)
        affected = self.shares[holding].any(0)
        self._keep(np.flatnonzero(~holding).tolist())
        self.shares[:, client] = 0
        totals = self.shares.sum(0)
        np.divide(self.shares, totals, out=self.shares, where=affected & (totals > 0))

    def _compute(self, rows: Indices, columns: Indices) -> None:
        for j, k in zip(rows.tolist(), columns.tolist(), strict=True):
            if j <= k:
                product = self.gains[j] * self.product_with(k, self.vector(j))
                self.known_products[j, k] = self.known_products[k, j] = product

    def _merge_down(self, weights: Floats, limit: int) -> None:
        """Merge the two of one owner that lose least, by Ward's criterion on their relative distance."""
        # After a change of the roster or the budget there can be more owners than places.
        if len(set(self.owners.tolist())) > limit:
            self.owners = np.full(len(self), SHARED)
        while len(self) > limit:
            first, second = np.nonzero(self.owners == self.owners[:, None])
            products = self.known_products
            unknown = np.isnan(products[first, second])
            self._compute(first[unknown], second[unknown])
            first, second = first[first < second], second[first < second]
            squares = products[first, first] + products[second, second]
            distance = 1 - 2 * products[first, second] / (squares + 1e-300)
            best = np.argmin(distance.clip(1e-6) / (1 / weights[first] + 1 / weights[second]))
            j, k = int(first[best]), int(second[best])
            self._merge(j, k, weights[k] / (weights[j] + weights[k]))
            weights[j] += weights[k]
            weights[k] = weights[-1]
            weights = weights[:-1]

    def _merge(self, j: int, k: int, part: float) -> None:
        """Put the mean in place j, and the last stored update in place k. `assign` has copied the arrays."""
        pair, mix, products = [j, k], np.array([1 - part, part]), self.known_products
        self.vectors[j] = weighted_sum(mix * self.gains[pair], map(self.vector, pair))
        self.gains[j], self.anchors[j] = 1, (mix * self.anchors[pair]).sum()
        parts = np.concatenate([(1 - part) * self.parts[j], part * self.parts[k]])
        self.senders[j], places = np.unique(np.append(self.senders[j], self.senders[k]), return_inverse=True)
        self.parts[j] = np.asarray(np.bincount(places, parts), np.float64)
        self.shares[j] += self.shares[k]
        row, larger = (mix[:, None] * products[pair]).sum(0), products[pair, pair].max()
        row[j] = (mix * row[pair]).sum()
        # Where the two nearly cancel, what is left of their products is rounding error.
        products[j] = products[:, j] = row if row[j] > 1e-3 * larger else np.nan
        self.shares[k] = self.shares[-1]
        order = list(range(len(self)))
        order[k] = order[-1]
        self._keep(order[:-1], self.shares[:-1])

    def _keep(self, kept: list[int], shares: NDArray[np.float32] | None = None) -> None:
        self.vectors, self.senders = [self.vectors[k] for k in kept], [self.senders[k] for k in kept]
        self.parts = [self.parts[k] for k in kept]
        self.gains, self.anchors, self.owners = self.gains[kept], self.anchors[kept], self.owners[kept]
        self.known_products = self.known_products[kept][:, kept]
        self.shares = self.shares[kept] if shares is None else shares
