"""Where each client's rows are, and which of them are held out."""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedtide.tables import Sheet, name_key, read_sheet
from fedtide.tasks.table.columns import Reading, Rows, Table, label_text
from fedtide.tasks.table.schema import Options
from fedtide_proto.errors import InputError, listing
from fedtide_proto.randomness import generator

logger = logging.getLogger(__name__)

_SUFFIXES = {".csv", ".tsv", ".parquet"}


class Site(NamedTuple):
    table: Table
    training: Rows
    held_out: Rows


class _File(NamedTuple):
    path: Path
    table: Table
    labelled: NDArray[np.bool_]
    owned: dict[str, Rows]
    """Each client's rows, where the file has a client column."""


class Sites:
    """Keeps the last file read, which serves every client if they share one."""

    def __init__(self, options: Options, clients: Sequence[str], seed: int) -> None:
        self._options, self._clients, self._seed = options, clients, seed
        self._last: _File | None = None
        self._reading = threading.Lock()
        self._reported: set[Path] = set()

    def site(self, client: str) -> Site:
        options = self._options
        path = self._path(client)
        with self._reading:
            if self._last is None or self._last.path != path:
                table, labelled = self.read(path)
                self._last = _File(path, table, labelled, self._owners(table))
            _, table, labelled, owned = self._last
        if options.client_column is None:
            rows = np.flatnonzero(labelled)
        elif client in owned:
            rows = owned[client][labelled[owned[client]]]
        else:
            present = listing(table[options.client_column].column.texts)
            raise InputError(
                f"{path} has no row for client {client!r} in column {options.client_column!r}, which holds "
                f"{present}. Use those ids in clients.names."
            )
        if not len(rows):
            raise InputError(
                f"{path}: no row of client {client!r} has a value for {options.target!r} and a feature."
            )
        count = min(round(len(rows) * options.holdout), len(rows) - 1)
        if count < options.min_rows:  # The error on so few rows would tell of single people.
            count = 0
        shuffled = generator(self._seed, "holdout", client=client).permutation(rows)
        return Site(table, np.sort(shuffled[count:]), np.sort(shuffled[:count]))

    def read(self, path: Path) -> tuple[Table, NDArray[np.bool_]]:
        """A file, and which of its rows have a target and a feature."""
        options = self._options
        table = Table(read_sheet(path, [options.target]), options.spelling)
        target = table[options.target]
        numeric = options.kind == "regression" or target.content == "numbers"
        absent = target.no_quantity if numeric else target.missing
        if options.classes:
            absent = absent & (target.places(options.classes) < 0)
        labelled = ~absent[target.codes]
        bare = self._featureless(table.sheet, labelled)
        if path not in self._reported:
            self._reported.add(path)
            for lack, lacking in (f"a value for {options.target!r}", ~labelled), ("any feature", bare):
                if rows := [str(row) for row in table.sheet.rows[lacking]]:
                    logger.warning("%s: rows without %s are left out: %s.", path, lack, listing(rows))
        usable = labelled & ~bare
        if target.content == "numbers":
            _refuse_sums(target, np.flatnonzero(usable))
        return table, usable

    def _featureless(self, sheet: Sheet, labelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Such as the row that a spreadsheet's AutoSum puts below the target."""
        options = self._options
        chosen = set(map(name_key, options.features or sheet.names)) - options.barred
        positions = [at for at, name in enumerate(sheet.names) if name_key(name) in chosen]
        bare = labelled & bool(positions)
        for position in positions:
            if bare.any():
                column = sheet.column_at(position)
                bare &= column.among(frozenset({""}))[column.codes]
        return bare

    def _path(self, client: str) -> Path:
        data = self._options.data
        if "{client}" in str(data):
            return Path(str(data).replace("{client}", client))
        if not data.is_dir():
            if self._options.client_column is None and len(self._clients) > 1 and data.exists():
                raise InputError(
                    f"task.data is the one file {data}, so every client would train on the same rows. Set "
                    'task.client_column, or name a file per client, as in "sites/{client}.csv".'
                )
            return data
        tables = sorted(path for path in data.iterdir() if path.suffix.lower() in _SUFFIXES)
        own = [path for path in tables if path.stem == client]
        own = own or [path for path in tables if name_key(path.stem) == name_key(client)]
        if len(own) != 1:
            raise InputError(
                f"{data} needs exactly one file {client}.csv or {client}.parquet for client {client!r}. "
                f"It has: {listing([path.name for path in own or tables]) or 'no tables'}."
            )
        return own[0]

    def _owners(self, table: Table) -> dict[str, Rows]:
        if self._options.client_column is None:
            return {}
        column = table[self._options.client_column].column
        column.refuse(column.among(frozenset({""})), "names no client. Fill it in or delete the row.")
        exact = set(self._clients)
        loose = {name_key(label_text(client)): client for client in self._clients}
        order = np.argsort(column.codes, kind="stable")
        parts: dict[str, list[Rows]] = defaultdict(list)
        strangers = []
        for text, rows in zip(
            column.texts, np.split(order, np.bincount(column.codes).cumsum()), strict=False
        ):
            if owner := text if text in exact else loose.get(name_key(label_text(text))):
                parts[owner].append(rows)
            else:
                strangers.append(text)
        if strangers:
            logger.warning("%s: not in the roster, so left out: %s.", table.sheet.source, listing(strangers))
        return {client: np.sort(np.concatenate(own)) for client, own in parts.items()}


def _refuse_sums(target: Reading, rows: Rows) -> None:
    """A sum need not be the very last row, since an average or a count may follow it."""
    values = np.nan_to_num(target.any_numbers[target.codes[rows]], posinf=0, neginf=0)
    for at in range(1, len(rows))[-3:]:
        above, value = values[:at], values[at]
        # The tolerance is for cells that were saved as rounded as they were shown.
        if abs(value) > 3 * np.abs(above).max() and math.isclose(value, above.sum(), rel_tol=1e-3):
            parts = above[above != 0]
            if len(parts) >= 10 or len(np.unique(parts)) >= 4:  # A few small counts can add up by chance.
                raise target.column.fault(
                    rows[at], "is the sum of the rows above. Delete that row and any others below the data."
                )
