"""The files through which other processes see and steer a run. Reading them imports no torch."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedtide_proto.errors import InputError
from fedtide_server.storage.file_names import LOCK, ROSTER_CHANGES


def is_live(run: Path) -> bool:
    """Whether a server holds the run's directory."""
    try:
        if sys.platform != "win32":
            import fcntl

            # Unlike a FileLock, a shared lock needs no right to write, and two who ask do not see each other.
            with (run / LOCK).open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        elif (run / LOCK).exists():
            from filelock import FileLock

            with FileLock(run / LOCK, timeout=0.1):
                pass
    except (BlockingIOError, TimeoutError):
        return True
    except FileNotFoundError:
        pass
    return False


def read_roster_changes(run: Path) -> list[dict[str, Any]]:
    """Each is `{"add": ids, "weight": w}` or `{"remove": ids}`, with the `time` that tells it apart.

    A line that is still being written is left.
    """
    path = run / ROSTER_CHANGES
    try:
        return [dict(json.loads(line)) for line in path.read_bytes().split(b"\n")[:-1]]
    except FileNotFoundError:
        return []
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it.") from None


@contextmanager
def changing_roster(run: Path) -> Iterator[IO[bytes]]:
    """The file of changes, open for appending by this process alone."""
    from filelock import FileLock  # It would slow the start of every command.

    with FileLock(run / f".{ROSTER_CHANGES}{LOCK}"), (run / ROSTER_CHANGES).open("a+b") as file:
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
        yield file


def write_changes(file: IO[bytes], changes: Iterable[Mapping[str, Any]]) -> None:
    file.write(b"".join(json.dumps(change).encode() + b"\n" for change in changes))
    file.flush()
    os.fsync(file.fileno())


def restore_changes(run: Path, applied: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the changes that a run has `applied` back at the start of the file, and return all of it."""
    with changing_roster(run) as file:
        changes = [*applied, *(change for change in read_roster_changes(run) if change not in applied)]
        file.truncate(0)
        write_changes(file, changes)
    return changes


def members_after(first: Iterable[str], changes: Iterable[dict[str, Any]]) -> dict[str, bool]:
    """Every id that the roster has ever had, in order, and whether it is still a member."""
    members = dict.fromkeys(first, True)
    for change in changes:
        members |= dict.fromkeys(change.get("add", ()), True) | dict.fromkeys(change.get("remove", ()), False)
    return members


def current_members(first: Iterable[str], run: Path) -> list[str]:
    """The roster once the run has applied every change that was asked for."""
    return [id for id, stays in members_after(first, read_roster_changes(run)).items() if stays]


class KnownIds:
    """The ids that may connect. It looks for additions when it meets one that it does not know."""

    def __init__(self, first: Iterable[str], run: Path) -> None:
        self._run = run
        self._ids = members_after(first, read_roster_changes(run))

    def __contains__(self, id: object) -> bool:
        if id not in self._ids:
            self._ids = members_after(self._ids, read_roster_changes(self._run))
        return id in self._ids

    def __iter__(self) -> Iterator[str]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)
