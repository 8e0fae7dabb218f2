"""Which of a site's rows are held out. A resumed run needs the same rows, so no rule here may change."""

from contextlib import suppress
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedtide.tables.column import Column, Floats, Rows
from fedtide.tables.table import Table
from fedtide.tables.words import code_key
from fedtide.tasks.table.identifiers import is_identifier
from fedtide.tasks.table.options import Options
from fedtide_proto.errors import InputError
from fedtide_proto.randomness import derive_seed, generator

Split = Literal["hash", "strict hash", "shuffle"]
"""By "hash", each row decides its own side, but a site that would hold out too few trains on all.

With "strict hash" it leaves those few unused, so that not even there one row moves others. Example-level
privacy needs that. "shuffle" is the rule of runs that 0.2.0 began.
"""
Hashes = NDArray[np.uint64]


def hashed_columns(options: Options, table: Table) -> set[str]:
    """The target and the possible features. Identifiers are left out, as an export may number rows anew."""
    chosen = {*options.named("features")} or {
        *(key for key, name in zip(table.keys, table.names, strict=True) if not is_identifier(name)),
        *options.coded,
    }
    return chosen - options.not_features | options.named("target").keys()


def row_hashes(options: Options, table: Table) -> Hashes:
    """Of each row's `hashed_columns`, however they are spelt and in whichever order the columns stand."""
    chosen, hashes = hashed_columns(options, table), np.zeros(len(table.rows), np.uint64)
    for key, column in zip(table.keys, table.columns, strict=True):
        if key in chosen:
            # Categories are words whatever they look like, or one odd cell would change how all are read.
            coded = key in options.coded
            given = ~(column.missing if coded or column.content == "text" else column.no_quantity)
            cells = _cells(column, np.full(len(hashes), np.nan) if coded else _numbers(column))
            hashes[given] += _mix(cells[given] ^ np.uint64(derive_seed(0, key)))
    return hashes


def group_hashes(column: Column) -> Hashes:
    """Of each row's group, however its id is spelt."""
    return np.array([derive_seed(0, key) for key in column.label_keys], np.uint64)[column.codes]


def divide(options: Options, client: str, rows: Rows, hashes: Hashes, split: Split) -> tuple[Rows, Rows]:
    """The training rows and the held-out rows. `hashes` has an entry for each of `rows`, or for its group."""
    if split == "shuffle":
        count = min(round(len(rows) * options.holdout_share), len(rows) - 1)
        held = np.isin(rows, generator(options.seed, "holdout", client=client).permutation(rows)[:count])
    elif options.group_column:
        # Without the client, so that a person who is known at two sites is on the same side at both.
        held = (
            _mix(hashes ^ np.uint64(derive_seed(options.seed, "holdout"))) < options.holdout_share * 2.0**64
        )
    else:
        # Equal rows are numbered, or a table of few different rows would lose whole kinds of them.
        copies = pd.Series(hashes).groupby(hashes).cumcount().to_numpy(np.uint64)
        draws = _mix(hashes ^ np.uint64(derive_seed(options.seed, "holdout", client=client)))
        draws += copies
        held = _mix(draws) < options.holdout_share * 2.0**64
    # The error on only a few rows would reveal too much about individuals.
    people = len(np.unique(hashes[held])) if options.group_column else held.sum()
    usable = people >= options.min_rows and not held.all()
    return rows[~held] if usable or split == "strict hash" else rows, rows[held & usable]


def _numbers(column: Column) -> Floats:
    with suppress(InputError):  # It is reported where the column is used.
        if column.content in ("numbers", "dates"):
            return column.numbers if column.content == "numbers" else column.timestamps
    return column.either_mark[0]


def _cells(column: Column, numbers: Floats) -> Hashes:
    """A cell whose number is NaN counts as a word."""
    cells, words = (numbers + 0.0).view(np.uint64), np.isnan(numbers)  # The sum turns -0 into 0.
    codes, places = np.unique(column.codes[words], return_inverse=True)
    cells[words] = np.array([_word(column.texts[code]) for code in codes], np.uint64)[places]
    return cells


def _word(text: str) -> int:
    key = code_key(text)
    return int(np.float64(key).view(np.uint64)) if key in ("0", "1") else derive_seed(0, key)


def _mix(words: Hashes) -> Hashes:
    """SplitMix64's output function, after which each bit depends on all."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
