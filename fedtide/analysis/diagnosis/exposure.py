"""Which clients the sums of secure aggregation could single out across rounds (So et al., arXiv 2106.03328).

If updates change little from round to round, the server can combine the sums of different cohorts. A client
is exposed when its unit vector lies in the row space of the participation matrix A. Its entry on the diagonal
of the projection onto that space is then 1. The projection comes from AᵀA or AAᵀ, whichever is small.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy import sparse

from fedtide.analysis.stored_run import StoredRun
from fedtide_strategies.round import Floats, Indices

MOST_SIDE = 1_500
"""The side of the largest matrix that is decomposed."""
MOST_ENTRIES = 1_000_000
"""In the cohorts that are held at one time."""
_BLOCK = 1_000


@dataclass(frozen=True)
class Exposure:
    clients: list[str]
    cohorts: int | None
    """None if all were examined, and otherwise the number of the latest different cohorts that were."""


def find_exposure(run: StoredRun) -> Exposure:
    # Clients that were in just the same cohorts get the same signature. They form a group that no sum splits.
    random, signatures = np.random.default_rng(0), np.zeros(len(run.ids), np.uint64)
    latest, entries, whole = deque[Indices](), 0, True
    for cohort in _different_cohorts(run):
        signatures[cohort] += random.integers(1, 2**63, dtype=np.uint64)
        latest.append(cohort)
        entries += len(cohort)
        while len(latest) > MOST_SIDE or (entries > MOST_ENTRIES and len(latest) > 1):
            entries, whole = entries - len(latest.popleft()), False
    _, first, sizes = np.unique(signatures, return_index=True, return_counts=True)
    if len(first) <= MOST_SIDE:
        leverage, whole = _by_columns(_different_cohorts(run), first, len(run.ids)), True
    else:
        leverage = _by_rows(_matrix(latest, len(run.ids))[:, first])
    exposed = np.sort(first[(sizes == 1) & (leverage > 1 - 1e-6)])
    return Exposure([run.ids[client] for client in exposed], None if whole else len(latest))


def _different_cohorts(run: StoredRun) -> Iterator[Indices]:
    """A cohort that comes again soon adds nothing but time and rounding error."""
    seen, position = set[int](), run.roster.position.__getitem__
    for record in run.records():
        key = hash(frozenset(record["weights"]))
        if record["weights"] and key not in seen:
            seen = seen if len(seen) < 100_000 else set()
            seen.add(key)
            yield np.fromiter(map(position, record["weights"]), np.int64)


def _matrix(cohorts: Iterable[Indices], clients: int) -> sparse.csr_array:
    rows = [np.zeros(0, np.int64), *cohorts]
    ends = np.cumsum([len(row) for row in rows])
    return sparse.csr_array((np.ones(ends[-1]), np.concatenate(rows), ends), (len(rows) - 1, clients))


def _by_columns(cohorts: Iterator[Indices], columns: Indices, clients: int) -> Floats:
    gram, length = np.zeros((len(columns), len(columns))), max(1, MOST_ENTRIES // clients)
    while (part := _matrix(islice(cohorts, length), clients)[:, columns]).shape[0]:
        product = (part.T @ part).tocoo()
        gram[product.coords] += product.data
    leverage: Floats = np.square(_range_of(gram)[1]).sum(1)
    return leverage


def _by_rows(matrix: sparse.csr_array) -> Floats:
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
