"""Finding the table in a file: its separator, its header and the rows that hold data."""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from statistics import median_low
from typing import TextIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedtide.tables.column import Spelling
from fedtide.tables.summary_rows import MOST_ROWS, count_summary_rows
from fedtide.tables.table import Table
from fedtide.tables.words import name_key
from fedtide_proto.errors import InputError, listing

logger = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30
MAX_CELLS = 500_000_000
_SEPARATORS = "\t;,|"  # In a tie the comma loses, since it also stands inside numbers.
_SAMPLE_ROWS = 100
_CHUNK_CELLS = 200_000
_MANY_ROWS = 20
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(path: Path, spelling: Spelling, expected: Collection[str] = ()) -> Table:
    """The table in a CSV or Parquet file. `expected` column names help to tell the header from a title."""
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if magic in _WORKBOOKS:
            raise InputError(f'{path} is a workbook or an archive. Save the table as "CSV UTF-8".')
        if path.stat().st_size > MAX_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_BYTES / 2**30:g} GiB. Split it or leave out columns."
            )
        table = _read_parquet(path, spelling) if magic == b"PAR1" else _read_csv(path, spelling, expected)
    except UnicodeDecodeError:
        raise InputError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not len(table.rows):
        raise InputError(f"{path} has no rows below its header.")
    return table


def frame_table(frame: pd.DataFrame, spelling: Spelling) -> Table:
    """A DataFrame under the same rules as a file. Rows count from 0."""

    def cells(position: int) -> pa.Array:
        return pa.array(frame.iloc[:, position].astype("string").fillna("").tolist(), pa.large_string())

    return Table("The DataFrame", tuple(map(str, frame.columns)), np.arange(len(frame)), cells, spelling)


def _read_parquet(path: Path, spelling: Spelling) -> Table:
    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
            raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Split it or leave out columns.")
        table = file.read()

    def cells(position: int) -> pa.Array:
        values = table.column(position)
        if pa.types.is_duration(values.type):
            values = pc.divide(values.cast(pa.duration("ns")).cast(pa.int64()).cast(pa.float64(), False), 1e9)
        try:
            return values.cast(pa.large_string()).fill_null("").combine_chunks()
        except pa.ArrowException:
            raise InputError(
                f"{path}, column {names[position]!r} holds {values.type}, not numbers, dates or text. "
                "Leave it out."
            ) from None

    names = tuple("" if name.startswith("__index_level_") else name.strip() for name in table.column_names)
    return Table(str(path), names, np.arange(1, table.num_rows + 1), cells, spelling)


def _read_csv(path: Path, spelling: Spelling, expected: Collection[str]) -> Table:
    with path.open(encoding="utf-8-sig", newline="") as file:
        separator = _separator(list(islice(file, _SAMPLE_ROWS)))
        file.seek(0)
        records = _records(path, file, separator)
        sample = list(islice(records, _SAMPLE_ROWS))
        if not sample:
            raise InputError(f"{path} is empty. It needs a header and at least one row.")
        at = _header_position([row for _, row in sample], spelling.column_names or expected)
        header_row, header = sample[at]
        given = set(map(name_key, spelling.column_names or ()))
        filled = [name_key(cell) for cell in header if cell.strip()]
        if spelling.column_names and 2 * sum(key in given for key in filled) <= len(filled):
            at, header, origin = -1, list(spelling.column_names), "task.column_names"
        else:
            origin = f"the header in row {header_row}"
        names = [cell.strip() for cell in header]
        while not names[-1]:
            names.pop()
        width = len(names)

        rows: list[int] = []
        chunks: list[pa.Array] = []
        chunk: list[str] = []
        for number, row in chain(sample[at + 1 :], records):
            if row[1:] == header[1:] and name_key(row[0]) == name_key(header[0]):  # From joined files.
                continue
            if len(row) < width or "".join(row[width:]).strip():
                raise InputError(
                    f"{path}, row {number} has {len(row)} cells, but {origin} names "
                    f"{width}. Name every column, fill up or delete short rows, and put quotes around a "
                    f"cell that contains {separator!r}."
                )
            rows.append(number)
            chunk += row[:width]
            if len(chunk) >= _CHUNK_CELLS:
                chunks.append(pa.array(chunk, pa.large_string()))
                chunk = []
    grid = pa.concat_arrays([*chunks, pa.array(chunk, pa.large_string())])
    starts = np.arange(len(rows)) * width
    table = Table(
        str(path), tuple(names), np.array(rows), lambda at: grid.take(starts + at), spelling, separator
    )
    if (
        at < 0
        and len(rows) >= _MANY_ROWS
        and not any(own.could_hold(own.texts[0], 1) for own in table.columns)
    ):
        raise InputError(
            f"{path}, row {rows[0]} looks like a header, but does not have the names in task.column_names. "
            "Use the same names in both, or delete the row."
        )
    last_rows = [grid[start : start + width].to_pylist() for start in starts[-MOST_ROWS:]]
    if count := count_summary_rows(table, last_rows):
        logger.warning("%s: summary rows are left out: %s.", path, listing(list(map(str, rows[-count:]))))
        return replace(table, rows=table.rows[:-count], cells=lambda at: table.cells(at)[:-count])
    return table


def _separator(lines: Sequence[str]) -> str:
    """The separator that cuts the most lines into equally many cells."""

    def regular_rows(separator: str) -> int:
        widths: Counter[int] = Counter()
        with suppress(csv.Error):  # Reported with its row when the file is read in full.
            for row in csv.reader(lines, delimiter=separator, skipinitialspace=True):
                widths[len(row)] += len(row) > 1
        return max(widths.values(), default=0)

    best = max(_SEPARATORS, key=regular_rows)
    return best if regular_rows(best) else ","


def _records(path: Path, file: TextIO, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, with their numbers."""
    number = 0
    try:
        for number, row in enumerate(
            csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True), 1
        ):
            decoration = len(row) <= 2 and not any(row[1:]) and "".join(row).startswith(("```", "sep="))
            if any(map(str.strip, row)) and not decoration:
                yield number, row
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1} is not valid CSV ({error}). Look there for a stray or unclosed quote."
        ) from None


def _header_position(rows: Sequence[Sequence[str]], expected: Collection[str]) -> int:
    """Find the header: the first row with as many filled cells as the data. Titles have fewer."""
    wanted = set(map(name_key, expected))
    # The first cell always counts: pandas and R leave it empty above their row labels.
    filled = [1 + sum(bool(cell.strip()) for cell in row[1:]) for row in rows]
    margin = min(next(at for at, cell in enumerate(row) if cell.strip()) for row in rows) > 0
    typical = max(median_low(filled[len(rows) // 2 :]), 2 + margin)

    def score(at: int) -> tuple[bool, int]:
        named = 2 * filled[at] > typical + 1 and not wanted.isdisjoint(map(name_key, rows[at]))
        return named, min(filled[at], typical)

    return max(range(len(rows)), key=score)
