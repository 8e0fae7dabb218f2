"""Keeps received tensors on disk once too many are waiting, so that memory does not grow with the cohort."""

import tempfile
import threading
import weakref
from collections import defaultdict
from io import FileIO
from pathlib import Path

import numpy as np

from fedtide_proto.errors import FedtideError
from fedtide_proto.flower_internals import Spooled

MEMORY_BYTES = 192 * 2**20
"""What a round's replies may take in memory. A tensor of over a third of it always goes to disk."""
SMALLEST_BYTES = 2**16
"""A smaller tensor always stays in memory."""
_READ_BYTES = 2**22
"""Read at a time, so that a reply that is arriving waits only briefly for the file."""


class FilePart(Spooled):
    def __init__(self, file: FileIO, lock: "threading.RLock", offset: int, size: int) -> None:
        self._file, self._lock, self._offset, self._size = file, lock, offset, size
        self._error: OSError | None = None

    def __len__(self) -> int:
        return self._size

    def write(self, start: int, chunk: memoryview) -> None:
        """A failure is raised by `read`, in the thread that can stop the run."""
        try:
            with self._lock:
                self._file.seek(self._offset + start)
                while chunk:
                    chunk = chunk[self._file.write(chunk) :]
        except OSError as error:
            self._error = error

    def read(self) -> memoryview:
        if self._error:
            raise FedtideError(
                f"Cannot keep an update in the run's directory: {self._error.strerror}. The last "
                "checkpoint is intact: make room on the disk, then run again with --resume."
            )
        data, done = np.empty(self._size, np.uint8).data, 0
        while done < self._size:
            with self._lock:
                self._file.seek(self._offset + done)
                done += self._file.readinto(data[done : done + _READ_BYTES])
        return data


class Spool:
    """One file with no name, whose parts are used again once their tensors are gone."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.RLock()
        self._in_memory = self._end = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        """Offsets, by size rounded up to a power of two."""

    def place(self, size: int) -> Spooled | None:
        """Where to write a tensor of this size, or None if it may stay in memory."""
        with self._lock:
            if size < SMALLEST_BYTES or max(self._in_memory + size, 3 * size) <= MEMORY_BYTES:
                self._in_memory += size
                return None
            room = 1 << (size - 1).bit_length()  # The file is sparse, so what is not written takes no disk.
            if not self._free[room]:
                self._free[room].append(self._end)
                self._end += room
            offset = self._free[room].pop()
            spooled = FilePart(self._file, self._lock, offset, size)
        weakref.finalize(spooled, self._give_back, room, offset)
        return spooled

    def begin_round(self) -> None:
        with self._lock:
            self._in_memory = 0

    def _give_back(self, room: int, offset: int) -> None:
        with self._lock:
            self._free[room].append(offset)
