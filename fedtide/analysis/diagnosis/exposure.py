"""Which clients the sums of secure aggregation could single out across rounds (So et al., arXiv 2106.03328).

If updates change little from round to round, the server can combine the sums of different cohorts. A client
is exposed when its unit vector lies in or near the row space of A, the matrix of the weights. Its entry
on the diagonal of the projection onto that space is then near 1. The projection comes from AᵀA or AAᵀ,
whichever is small.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fedtide.analysis.stored_run import StoredRun
from fedtide_strategies.round import Floats, Indices

MOST_SIDE = 1_500
"""The side of the largest matrix that is decomposed."""
MOST_ENTRIES = 1_000_000
"""The most weights that are held in memory at one time."""
EXPOSED = 0.99
"""The threshold for that entry. Above it, the others' weights have under a tenth of the client's norm."""
_BLOCK = 1_000

Cohort = tuple[Indices, Floats]
"""Who was in a sum, and their weights as shares of the largest."""


@dataclass(frozen=True)
class Exposure:
    clients: list[str]
    cohorts: int | None
    """None if all were examined, and otherwise the number of the latest different cohorts that were."""


def find_exposure(run: StoredRun) -> Exposure:
    # Clients that always had the same weight get the same signature. They form a group that no sum splits.
    random, signatures = np.random.default_rng(0), np.zeros(len(run.ids), np.uint64)
    latest, entries, whole = deque[Cohort](), 0, True
    for clients, weights in _different_cohorts(run):
        signatures[clients] += random.integers(1, 2**63, dtype=np.uint64) * _digits(weights)
        latest.append((clients, weights))
        entries += len(clients)
        while len(latest) > MOST_SIDE or (entries > MOST_ENTRIES and len(latest) > 1):
            entries, whole = entries - len(latest.popleft()[0]), False
    _, first, sizes = np.unique(signatures, return_index=True, return_counts=True)
    if len(first) <= MOST_SIDE:
        leverage, whole = _leverage_by_columns(_different_cohorts(run), first, len(run.ids)), True
    else:
        leverage = _leverage_by_rows(_matrix(latest, len(run.ids))[:, first])
    exposed = np.sort(first[(sizes == 1) & (leverage > EXPOSED)])
    return Exposure([run.ids[client] for client in exposed], None if whole else len(latest))


def _different_cohorts(run: StoredRun) -> Iterator[Cohort]:
    """Yield the rounds' cohorts without recent repeats, which would add only time and rounding error."""
    seen, position = set[int](), run.roster.position.__getitem__
    for record in run.ledger.records():
        weights = np.fromiter(record.weights.values(), float)
        if not weights.any():
            continue
        weights /= np.abs(weights).max()
        key = hash(frozenset(zip(record.weights, _digits(weights).tolist(), strict=True)))
        if key not in seen:
            if len(seen) >= 100_000:
                seen.clear()
            seen.add(key)
            yield np.fromiter(map(position, record.weights), np.int64), weights


def _digits(weights: Floats) -> NDArray[np.uint64]:
    """Whole numbers that are the same for weights that differ only by rounding."""
    return np.rint(weights * 1e9).astype(np.int64).view(np.uint64)


def _matrix(cohorts: Iterable[Cohort], clients: int) -> sparse.csr_array:
    rows, weights = zip((np.zeros(0, np.int64), np.zeros(0)), *cohorts, strict=True)
    ends = np.cumsum([len(row) for row in rows])
    return sparse.csr_array((np.concatenate(weights), np.concatenate(rows), ends), (len(rows) - 1, clients))


def _leverage_by_columns(cohorts: Iterator[Cohort], columns: Indices, clients: int) -> Floats:
    gram, length = np.zeros((len(columns), len(columns))), max(1, MOST_ENTRIES // clients)
    while (part := _matrix(islice(cohorts, length), clients)[:, columns]).shape[0]:
        product = (part.T @ part).tocoo()
        gram[product.coords] += product.data
    leverage: Floats = np.square(_range_of(gram)[1]).sum(1)
    return leverage


def _leverage_by_rows(matrix: sparse.csr_array) -> Floats:
    values, vectors = _range_of((matrix @ matrix.T).toarray())
    basis, columns = np.ascontiguousarray(vectors / np.sqrt(values)), matrix.T.tocsr()
    leverage, used = np.zeros(matrix.shape[1]), np.flatnonzero(np.diff(columns.indptr))
    for start in range(0, len(used), _BLOCK):
        block = used[start : start + _BLOCK]
        leverage[block] = np.square(columns[block] @ basis).sum(1)
    return leverage


def _range_of(gram: Floats) -> tuple[Floats, Floats]:
    """The eigenvalues that are not 0, and their vectors."""
    values, vectors = np.linalg.eigh(gram)
    kept = values > values.max(initial=0) * max(len(gram), 100) * np.finfo(float).eps
    return values[kept], vectors[:, kept]
