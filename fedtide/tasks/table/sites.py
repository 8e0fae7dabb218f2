"""Where each client's rows are, and which of them are held out."""

import logging
import math
import os
import unicodedata
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedtide.tables.column import Column, Mask, Rows
from fedtide.tables.files import read_table
from fedtide.tables.ids import normal_id
from fedtide.tables.table import Table
from fedtide.tables.words import label_text, name_key
from fedtide.tasks.table.holdout import Hashes, Split, divide, group_hashes, row_hashes
from fedtide.tasks.table.options import Options
from fedtide_proto.errors import InputError, MismatchError, listing

logger = logging.getLogger(__name__)

_SUFFIXES = {".csv", ".tsv", ".parquet"}


class SiteRows(NamedTuple):
    table: Table
    training: Rows
    held_out: Rows
    unusable: Rows
    """They lack a target or any feature."""


class SiteFiles:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._clients = dict.fromkeys(options.clients)
        self._reported: set[Path] = set()
        self._open = lru_cache(maxsize=1)(self._split)  # One file may serve every client.

    def rows_of(self, client: str, split: Split = "hash") -> SiteRows:
        options = self._options
        if client not in self._clients:  # It was added to the roster later.
            self._clients[client] = None
            self._open.cache_clear()
        path = self._path(client)
        table, hashes, usable, owned = self._open(path)
        if options.client_column and client not in owned:
            raise InputError(
                f"{path} has no row for client {client!r} in column {options.client_column!r}, which holds "
                f"{listing(sorted(set(table[options.client_column].ids())))}. Use those ids in clients.names."
            )
        own = owned[client if options.client_column else ""]
        rows = own[usable[own]]
        if not len(rows):
            raise InputError(
                f"{path}: no row of client {client!r} has a value for {options.target!r} and a feature."
            )
        return SiteRows(table, *divide(options, client, rows, hashes[rows], split), own[~usable[own]])

    def enough(self, table: Table, rows: Rows) -> bool:
        """Whether metrics on these rows would hide each person."""
        group = self._options.group_column
        return len(np.unique(group_hashes(table[group])[rows] if group else rows)) >= self._options.min_rows

    def test_rows(self, client: str | None) -> tuple[Table, Rows]:
        """Those of a site's own test file, or with None of the server's."""
        options = self._options
        if options.test_file is None:
            raise MismatchError("In this run each site has its own test file. Set task.test_file.")
        path = _named_for(client, options.test_file) if client else Path(options.test_file)
        table, usable = self.read(path)
        if not usable.any():
            raise InputError(f"{path}: no row has a value for {options.target!r} and a feature.")
        rows = np.flatnonzero(usable)
        if client is None:
            return table, rows
        if path.resolve() == self._path(client).resolve():
            raise InputError(
                f"task.test_file is {path}, on which {client} trains. Name a file of other rows."
            )
        if name := options.group_column:
            site, people = self.rows_of(client), _groups(table[name], usable)[rows]
            seen = np.isin(people, group_hashes(site.table[name])[site.training])
            if seen.any():
                raise table[name].error(
                    rows[seen.argmax()],
                    f"is also in {site.table.source}, which would flatter the model. "
                    "Keep each group in one file.",
                )
        if not self.enough(table, rows):
            logger.warning("%s is too small for task.min_rows, so %s gives no metrics.", path, client)
            return table, rows[:0]
        return table, rows

    def read(self, path: Path) -> tuple[Table, Mask]:
        """A file, and which of its rows have a target and a feature."""
        options = self._options
        table = read_table(path, options.spelling, [options.target])
        table.require_header([options.target])
        target = table[options.target]
        numeric = options.kind == "regression" or target.content == "numbers"
        unlabelled = target.no_quantity if numeric else target.missing
        if options.classes:
            unlabelled = unlabelled & (target.indices(options.labels) < 0)
        # A spreadsheet's AutoSum below the target makes such a row.
        chosen = {*(options.named("features") or table.keys)} - options.not_features
        empty = [column.among({""}) for column in table.columns if name_key(column.name) in chosen]
        featureless = ~unlabelled & np.all(empty or False, axis=0)
        if path not in self._reported:
            self._reported.add(path)
            for lack, lacking in (
                (f"a value for {options.target!r}", unlabelled),
                ("any feature", featureless),
            ):
                if rows := [str(row) for row in table.rows[lacking]]:
                    logger.warning("%s: rows without %s are left out: %s.", path, lack, listing(rows))
        usable = ~unlabelled & ~featureless
        if target.content == "numbers":
            _refuse_sums(target, np.flatnonzero(usable))
        return table, usable

    def _path(self, client: str) -> Path:
        data = Path(self._options.data)
        if "{client}" in str(data):
            return _named_for(client, data)
        if not data.is_dir():
            if self._options.client_column is None and len(self._clients) > 1 and data.exists():
                raise InputError(
                    f"task.data is the one file {data}, so every client would train on the same rows. Set "
                    'task.client_column, or name a file per client, as in "sites/{client}.csv".'
                )
            return data
        tables = sorted(path for path in data.iterdir() if path.suffix.lower() in _SUFFIXES)
        own = [path for path in tables if unicodedata.normalize("NFC", path.stem) == normal_id(client)]
        own = own or [path for path in tables if name_key(path.stem) == name_key(client)]
        if len(own) != 1:
            raise InputError(
                f"{data} needs exactly one file {client}.csv or {client}.parquet for client {client!r}. "
                f"It has: {listing([path.name for path in own or tables]) or 'no tables'}."
            )
        return own[0]

    def _split(self, path: Path) -> tuple[Table, Hashes, Mask, dict[str, Rows]]:
        """A file, its rows' hashes, which are usable, and each client's: under "" without a client column."""
        table, usable = self.read(path)
        group = self._options.group_column
        hashes = _groups(table[group], usable) if group else row_hashes(self._options, table)
        if not self._options.client_column:
            return table, hashes, usable, {"": np.arange(len(usable))}
        column = table[self._options.client_column]
        exact = {normal_id(client): client for client in self._clients}
        loose = {name_key(label_text(client)): client for client in self._clients}
        owners = [exact.get(id) or loose.get(name_key(label_text(id)), "") for id in column.ids()]
        if unknown := [text for text, owner in zip(column.texts, owners, strict=True) if not owner]:
            logger.warning("%s: not in the roster, so left out: %s.", path, listing(unknown))
        groups = pd.Series(usable).groupby(np.array(owners, object)[column.codes]).indices
        return table, hashes, usable, {str(client): np.asarray(rows) for client, rows in groups.items()}


def _named_for(client: str, pattern: Path) -> Path:
    # A file that was named on macOS may have its accents as separate characters.
    names = client, unicodedata.normalize("NFC", client), unicodedata.normalize("NFD", client)
    paths = [Path(str(pattern).replace("{client}", name)) for name in names]
    return next(filter(os.path.exists, paths), paths[0])


def _groups(column: Column, usable: Mask) -> Hashes:
    column.refuse(column.missing & usable, "names no group. Fill it in or delete the row.")
    return group_hashes(column)


def _refuse_sums(target: Column, rows: Rows) -> None:
    """Refuse a target that is the sum of those above it, in any of the last three rows."""
    values = np.nan_to_num(target.numbers[rows], posinf=0, neginf=0)
    for at in range(1, len(rows))[-3:]:
        above, value = values[:at], values[at]
        # The tolerance is for cells that were saved as rounded as they were shown.
        if abs(value) > 3 * np.abs(above).max() and math.isclose(value, above.sum(), rel_tol=1e-3):
            parts = above[above != 0]
            if len(parts) >= 10 or len(np.unique(parts)) >= 4:  # A few small counts can add up by chance.
                raise target.error(
                    rows[at], "is the sum of the rows above. Delete that row and any others below the data."
                )
