"""A site's record of every offer, decision and study, to which lines are only ever added."""

import json
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from fedtide_client.site.folder import SiteFolder
from fedtide_proto.durable import append_lines
from fedtide_proto.errors import InputError, listing

log = logging.getLogger("fedtide")

RECORD = "record.jsonl"
_RUNNING = "running"
_LOG_SECONDS = 10.0
ENDINGS = {
    "finished": "has finished",
    "failed": "has failed",
    "interrupted": "was interrupted",
    "left": "was left",
}

Entry = dict[str, Any]


class Record:
    """Any number of processes may share it."""

    def __init__(self, folder: SiteFolder) -> None:
        self.folder, self.path = folder, folder.path / RECORD
        self._entries: list[Entry] = []
        self._bytes_read = 0

    def add(self, event: str, study: str, **fields: Any) -> None:
        """The line is on disk when this returns."""
        entry = {"time": datetime.now(UTC).isoformat(), "event": event, "study": study, **fields}
        with self.writing(), FileLock(self.folder.part(_RUNNING) / ".lock"):
            append_lines(self.path, [entry])

    def read(self) -> Sequence[Entry]:
        """All its lines. The list stays the same object for as long as the file does not change."""
        try:
            size = self.path.stat().st_size if self.path.exists() else 0
            if size < self._bytes_read:  # Its owner has moved it away.
                self._entries, self._bytes_read = [], 0
            if size == self._bytes_read:
                return self._entries
            with self.path.open("rb") as file:
                file.seek(self._bytes_read)
                *lines, _ = file.read().split(b"\n")
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}. Run this as its owner.") from None
        entries = list(self._entries)
        for line in lines:
            try:
                entry = json.loads(line)
                entries.append({key: entry[key] for key in ("time", "event", "study")} | entry)
            except (KeyError, TypeError, ValueError):
                raise InputError(f"Line {len(entries) + 1} of {self.path} is damaged. Restore it.") from None
        self._entries, self._bytes_read = entries, self._bytes_read + sum(len(line) + 1 for line in lines)
        return entries

    def settle(self) -> dict[str, Entry]:
        """Write the end of each part whose process was killed. Return the others' progress, by part."""
        running = {}
        for path in (self.folder.path / _RUNNING).glob("*.json"):
            progress = _read_progress(path)
            try:
                with self.writing(), _lock_of(path):
                    own = [entry for entry in self.read() if entry.get("part") == path.stem]
                    if own and own[-1]["event"] != "end":
                        reason = "Its process was killed."
                        self.add(
                            "end",
                            own[0]["study"],
                            part=path.stem,
                            outcome="interrupted",
                            reason=reason,
                            **progress,
                        )
                    path.unlink(missing_ok=True)
            except Timeout:
                running[path.stem] = progress
            else:
                _remove_lock_of(path)
        return running

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise
        except OSError as error:
            raise InputError(
                f"Cannot keep the site's record in {self.folder.path}: {error.strerror}. Nothing is sent "
                "without it. Make that folder writable, or give a client another with --site."
            ) from None


class Participation:
    """One process's part in a study, from its `start` line to its `end` line.

    Between them a small file has the amounts so far. It is written before each reply leaves, so that
    `Record.settle` can finish the lines after a kill.
    """

    def __init__(self, record: Record, study: str, clients: Sequence[str], **facts: Any) -> None:
        self.study, self._record, self._clients = study, record, listing(clients)
        self.sent: Counter[str] = Counter()
        self.progress: Entry = {"sent": self.sent}
        self._part = secrets.token_hex(8)
        self._logged_at, self._width = -math.inf, 0
        self._settings: object = None
        self._examples: dict[str, int] = {}
        record.settle()
        with record.writing():
            self._path = record.folder.part(_RUNNING) / f"{self._part}.json"
            self._lock = _lock_of(self._path)
            self._lock.acquire()
            self._file: IO[bytes] = self._path.open("wb", buffering=0)
        self._add("start", clients=list(clients), **facts)

    def note(self, reply: Mapping[str, Any]) -> None:
        """Take what the `Witness` says of a reply that is about to leave."""
        if (settings := reply.get("settings", self._settings)) != self._settings:
            self._settings = settings
            self._add("settings", local=settings)
            log.info("The server asks for %s.", ", ".join(f"{key} = {v}" for key, v in settings.items()))
        if reply["kind"] == "setups":  # No line of its own, since a process may be thousands of clients.
            earlier, now = self._examples.get(reply["client"], 0), reply["summary"].get("examples", 0)
            self._examples[reply["client"]] = now
            self.progress["examples"] = self.progress.get("examples", 0) + now - earlier
        elif "summary" in reply:
            self._add("summary", kind=reply["kind"], client=reply["client"], summary=reply["summary"])
        self.sent.update({reply["kind"]: 1, "bytes": reply["bytes"]})
        self.progress |= {
            key: reply[key] for key in ("round", "train_loss", "metrics", "epsilon") if key in reply
        }
        data = json.dumps(self.progress).encode().ljust(self._width)
        self._width = len(data)
        with self._record.writing():
            self._file.seek(0)
            self._file.write(data)
        if "round" in self.progress and time.monotonic() > self._logged_at + _LOG_SECONDS:
            self._log(f"Client {self._clients}: ")

    def end(self, outcome: str, reason: str = "") -> None:
        self._add("end", outcome=outcome, **({"reason": reason} if reason else {}), **self.progress)
        self._file.close()
        self._path.unlink(missing_ok=True)
        self._lock.release()
        _remove_lock_of(self._path)
        self._log(f"Study {self.study[:12]} {ENDINGS[outcome]}: ")

    def _add(self, event: str, **fields: Any) -> None:
        self._record.add(event, self.study, part=self._part, **fields)

    def _log(self, opening: str) -> None:
        self._logged_at = time.monotonic()
        log.info("%s%s.", opening, describe(self.progress), extra={"fields": self.progress})


def describe(progress: Mapping[str, Any]) -> str:
    sent = dict(progress.get("sent", {}))
    size = sent.pop("bytes", 0)
    parts = [f"round {progress['round']:,}"] if "round" in progress else []
    parts += [f"training loss {progress['train_loss']:.4g}"] if "train_loss" in progress else []
    parts += [f"{name} {value:.4g}" for name, value in progress.get("metrics", {}).items()]
    parts += [f"ε {progress['epsilon']:.3g}"] if "epsilon" in progress else []
    amounts = ", ".join(f"{kind} {count:,}" for kind, count in sent.items())
    return ", ".join([*parts, f"sent {size:,} bytes ({amounts})" if sent else "sent nothing"])


def _read_progress(path: Path) -> Entry:
    for _ in range(3):  # It may be being written.
        with suppress(OSError, ValueError):
            return dict(json.loads(path.read_bytes()))
    return {}  # Nothing has been sent, or a power cut has emptied it.


def _lock_of(progress: Path) -> FileLock:
    return FileLock(progress.with_suffix(".lock"), timeout=0, thread_local=False)


def _remove_lock_of(progress: Path) -> None:
    with suppress(OSError):
        progress.with_suffix(".lock").unlink()
