"""Effective weights under `auto`, replayed from the ledger. fedtide_strategies/stages/auto.py has the rule.

On a small roster a client's stand-in is made of its own updates, so its weight is its share. On a large one
it is made of the means of the cohorts that were drawn while it was reachable. Its share then goes to those
cohorts, and within each to the clients that replied, by their weights q.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fedtide.analysis.participation.chunks import Chunk
from fedtide_strategies.round import Floats


class StandInSettings(NamedTuple):
    """The constants of the rule, as the run recorded them."""

    few_clients: int
    copies: int
    not_drawn: float
    largest_step: float
    boost: float
    largest_fresh_share: float


class _Steps(NamedTuple):
    size: Floats
    """η, by round. The other fields are by round and client."""
    shares: Floats
    stored: Floats
    """The part of each share that stored updates carry."""
    added: Floats
    """What the round's replies count for in each client's stand-in."""


class StandInReplay:
    """Follows who has a stand-in. Give it every chunk once, in order."""

    def __init__(self, clients: int, settings: StandInSettings) -> None:
        self._settings = settings
        self._has_stand_in, self._owes_reply = np.zeros((2, clients), bool)

    def cohort_rates(self, chunks: Iterable[Chunk]) -> Floats:
        """For each client, all the weight that its stand-in carried, over all that was added to it."""
        carried, added = np.zeros((2, len(self._has_stand_in)))
        for chunk in chunks:
            steps = self._follow(chunk)
            if self._is_large(chunk):
                carried += np.einsum("t,tn->n", steps.size, steps.stored)
                added += steps.added.sum(0)
        return carried / np.where(added > 0, added, np.inf)

    def weights(self, chunk: Chunk, rates: Floats | None) -> tuple[Floats, Floats]:
        """Each round's step size and effective weights. `rates` are from a replay of the whole run."""
        size, shares, stored, added = self._follow(chunk)
        if rates is None or not self._is_large(chunk):
            return size, shares
        cohort = 1 - stored.sum(1) + np.einsum("tn,n->t", added, rates) / size
        # A client that was heard only while the roster was small still has its own updates.
        return size, chunk.weights * cohort[:, None] + stored * (rates == 0)

    def _is_large(self, chunk: Chunk) -> bool:
        return bool(chunk.interval.members.sum() > self._settings.few_clients)

    def _follow(self, chunk: Chunk) -> _Steps:
        settings = self._settings
        if chunk.rounds[0] == chunk.interval.first:
            self._has_stand_in &= ~chunk.interval.forgotten
        not_drawn = settings.not_drawn * self._is_large(chunk)
        no_reply = chunk.missed | chunk.working | chunk.set_aside
        shares, stored, added = np.zeros((3, *chunk.weights.shape))
        size = np.ones(len(shares))
        for row, counted in enumerate(chunk.counted):
            self._has_stand_in &= ~chunk.set_aside[row]
            self._owes_reply = (self._owes_reply | no_reply[row]) & ~counted
            if not chunk.interval.target[counted].any():
                continue
            added[row] = np.where(counted, 1, not_drawn * (chunk.online[row] & ~self._owes_reply))
            present = added[row] > 0
            shares[row] = chunk.interval.target * (self._has_stand_in | present)
            shares[row] /= shares[row].sum()
            replied, absent = shares[row, counted].sum(), shares[row] * (self._has_stand_in & ~counted)
            undrawn, room = absent * present, max(0.0, settings.largest_fresh_share - replied)
            stored[row] = absent - undrawn * min(1.0, room / (undrawn.sum() or 1.0))
            fresh = max(1 - stored[row].sum(), 1e-12)
            size[row] = min(settings.largest_step, (1 + settings.boost * (1 - replied)) / fresh)
            self._has_stand_in |= present
        return _Steps(size, shares, stored, added)
