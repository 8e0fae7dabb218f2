"""Reads a ledger as records, without changing it. The run may still be writing it."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path

from pydantic_core import from_json

from fedtide_proto.errors import InputError
from fedtide_server.ledger.record import RoundRecord
from fedtide_server.storage.file_names import LEDGER

_required = itemgetter("round", "time", "asked", "weights", "missed", "online", "offline", "steps", "seconds")
_RECORD_ERRORS = AttributeError, KeyError, TypeError, ValueError
"""What is raised by using a line that is not a round of this run."""


class Ledger:
    """Every pass stops at the length that the file had at first, so all see the same rounds."""

    def __init__(self, run: Path) -> None:
        self.path = run / LEDGER
        self._size = self.path.stat().st_size if self.path.exists() else 0
        self._round = 0

    def records(self, having: str | None = None) -> Iterator[RoundRecord]:
        """Each finished round from 1, or only those `having` a field, which is much faster."""
        key = f'"{having}"'.encode() if having else b""
        for number, line in enumerate(self._lines(), 1):
            self._round = number
            record = self._parse(line, number) if key in line else None
            if record is not None and (not having or getattr(record, having)):
                yield record

    def last(self, having: str | None = None) -> RoundRecord | None:
        """The last finished round, or the last `having` a field that is a dict."""
        key = f'"{having}":{{'.encode() if having else b"{"
        with (
            suppress(FileNotFoundError, ValueError),
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), self._size, access=mmap.ACCESS_READ) as text,
        ):
            end = text.rfind(b"\n") + 1
            while (found := text.rfind(key, 0, end)) >= 0:  # The key may also be a client's id.
                end = text.rfind(b"\n", 0, found) + 1
                record = self._parse(text[end : text.find(b"\n", found)])
                if record is not None and (not having or getattr(record, having)):
                    return record
        return None

    def metrics_in(self, round: int) -> dict[str, float]:
        return next((own.metrics or {} for own in self.records("metrics") if own.round == round), {})

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Report a record that cannot be used as damage at the round that was read last."""
        try:
            yield
        except _RECORD_ERRORS as error:
            raise self._damaged(error) from None

    def _lines(self) -> Iterator[bytes]:
        left = self._size
        try:
            with self.path.open("rb", buffering=2**18) as file:
                for line in file:
                    if (left := left - len(line)) < 0:
                        return
                    if not line.isspace():
                        yield line
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None

    def _parse(self, line: bytes, number: int | None = None) -> RoundRecord | None:
        """None for a last line that is still being written."""
        # This takes a fraction of the constructor's time, and keeps the fields of later releases.
        record = object.__new__(RoundRecord)
        try:
            record.__dict__ = fields = from_json(line)
            if number and fields["round"] != number:
                raise ValueError(f"the line there is for round {fields['round']}")
            _required(fields)
        except _RECORD_ERRORS as error:
            if line.endswith(b"\n"):
                raise self._damaged(error) from None
            return None
        fields.setdefault("bytes", {})
        return record

    def _damaged(self, error: Exception) -> InputError:
        cause = f"no such field or client: {error}" if isinstance(error, KeyError) else error
        return InputError(
            f"{self.path} is damaged at round {self._round:,} ({cause}). "
            "Restore it, or work on a copy of the run whose ledger ends before that line."
        )
