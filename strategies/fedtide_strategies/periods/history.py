"""The availability cycle, learnt from who has been reachable so far, in bounded memory.

Each round leaves a checksum of who was reachable, which shows exact repeats, and a count sketch (Charikar,
Chen and Farach-Colton, 2002), which shows how alike two rounds were. Sketches are kept at several levels,
each the means of pairs of rows of the one before, so the coarser a level, the further back it reaches.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from fedtide_proto.randomness import generator
from fedtide_strategies.periods import detection
from fedtide_strategies.round import Floats, Indices, Mask, StageState

LONGEST = 16_000
"""The longest cycle that can be found, in rounds."""

_BUCKETS = 64
_LEVELS = 10
_ROWS = 512
_CHECKSUMS = 2 * LONGEST
_PENDING = 64
_LONGEST_PAUSE = 1_024


def init(clients: int) -> StageState:
    rows = np.zeros((0, min(clients, _BUCKETS)), np.float32)
    return {
        "filed": 0,  # The number of rounds that have been appended.
        "checksums": np.zeros(0, np.uint32),
        "levels": {str(level): rows for level in range(_LEVELS)},
        # New rounds are appended in batches, since that copies the large arrays.
        "pending": np.zeros((0, 1 + rows.shape[1])),
        "next_search": 1,
        "cycle": 0,
    }


def observe(state: StageState, reachable: Mask) -> StageState:
    """The state after one more round."""
    pending = np.concatenate([state["pending"], _summary(reachable)[None]])
    rounds = state["filed"] + len(pending)
    if rounds >= state["next_search"]:
        state = _append(state, pending)
        cycle = _search(state) or 0
        settled = cycle and abs(cycle - state["cycle"]) <= cycle / 10
        pause = min(1 + rounds // (3 if settled else 6), _LONGEST_PAUSE)
        return {**state, "cycle": cycle, "next_search": rounds + pause}
    return _append(state, pending) if len(pending) == _PENDING else {**state, "pending": pending}


def learnt(state: StageState) -> int | None:
    """The cycle's length in rounds, if the last search found one."""
    return int(state["cycle"]) or None


def cycle_of(masks: Iterable[Mask]) -> int | None:
    """The cycle that a search would find after these rounds."""
    rounds, state = iter(masks), None
    while batch := [_summary(mask) for mask in islice(rounds, 4_096)]:
        state = _append(state or init(len(batch[0]) - 1), np.array(batch))
    return _search(state) if state else None


def _summary(reachable: Mask) -> Floats:
    """The round's checksum, then its sketch."""
    places, signs = _hashing(len(reachable))
    summary = np.bincount(places, signs * reachable).astype(np.float64, copy=False)
    summary[0] = crc32(np.packbits(reachable).data)
    return summary


@lru_cache(maxsize=4)
def _hashing(clients: int) -> tuple[Indices, Floats]:
    random = generator(0, "cycles")
    return 1 + random.permutation(clients) % _BUCKETS, random.choice([-1.0, 1.0], clients)


def _append(state: StageState, summaries: Floats) -> StageState:
    before, after = state["filed"], state["filed"] + len(summaries)
    levels = dict(state["levels"])
    new: NDArray[np.floating] = summaries[:, 1:].astype(np.float32)
    for level in range(_LEVELS):
        if not len(new):
            break
        rows = np.concatenate([levels[str(level)], new])
        levels[str(level)] = rows[-_ROWS:].copy()
        unpaired = rows[len(rows) - len(new) - (before >> level) % 2 :]
        new = (unpaired[:-1:2] + unpaired[1::2]) / 2
    checksums = np.concatenate([state["checksums"], summaries[:, 0].astype(np.uint32)])[-_CHECKSUMS:]
    return {
        **state,
        "filed": after,
        "checksums": checksums,
        "levels": levels,
        "pending": summaries[:0].copy(),
    }


def _search(state: StageState) -> int | None:
    return detection.find(state["checksums"], [state["levels"][str(level)] for level in range(_LEVELS)])
