"""A site's lasting record of its DP-SGD steps.

The account belongs to the site's data and not to a run, so a server gains nothing by starting again. It is a
file with a JSON line for each turn. A line that release 0.2.0 wrote has no time and no run, and an account
with such a line stays under the Rényi accountant.
"""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from fedtide_client.privacy.accountant import History, Mechanism, quick_epsilon, renyi_epsilon, tight_epsilon
from fedtide_client.site.folder import OWNER_ONLY, file_name
from fedtide_proto.durable import append_lines
from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import BUDGET_SPENT, RefusalError, Terms


class Turn(NamedTuple):
    """One round's DP-SGD."""

    noise_multiplier: float
    sample_rate: float
    steps: int

    @property
    def is_valid(self) -> bool:
        whole = isinstance(self.steps, int)
        return self.noise_multiplier > 0 and 0 < self.sample_rate <= 1 and whole and self.steps > 0


def account_file(folder: Path, client: str) -> Path:
    return folder / f"{file_name(client)}.jsonl"


class Account:
    def __init__(self, folder: Path, client: str, others: Iterable[Path] = ()) -> None:
        """`others` are files in which the same account may have been kept. Those that exist stay in step."""
        self.path = account_file(folder, client)
        self.others = [path for path in others if path.exists() and path.resolve() != self.path.resolve()]
        self._unmerged = list(self.others)
        self._steps: Counter[Mechanism] = Counter()
        self._runs: set[str] = set()
        self._renyi = False
        self._bytes_read = 0

    def uses_renyi(self) -> bool:
        with self._locked():
            return self._renyi

    def has_run(self, run: str) -> bool:
        with self._locked():
            return run in self._runs

    def epsilon(self, delta: float, budget: float = 0.0) -> float:
        """What has been spent. Within a `budget`, it may be overstated by a few percent, which is quicker."""
        with self._locked():
            return self._epsilon(self._steps, delta, budget)

    def charge(self, turn: Turn, budgets: Sequence[Terms], run: str = "", round: int = 0) -> None:
        """Put a turn on disk before it is taken, or refuse it if it would exceed one of the budgets."""
        with self._locked():
            after = self._steps + Counter({Mechanism(*turn[:2]): turn.steps})
            for budget in budgets:
                if not (
                    turn.is_valid and self._epsilon(after, budget.delta, budget.epsilon) <= budget.epsilon
                ):
                    raise RefusalError(BUDGET_SPENT, f"its privacy budget of {budget.guarantee} is spent")
            entry = {"time": datetime.now(UTC).isoformat(), "run": run, "round": round, **turn._asdict()}
            append_lines(self.path, [entry])
            for path in self.others:
                with suppress(OSError):  # The site's own file is enough.
                    append_lines(path, [entry])

    def _epsilon(self, history: History, delta: float, budget: float) -> float:
        if self._renyi:
            return renyi_epsilon(history, delta)
        quick = quick_epsilon(history, delta)
        return quick if quick <= budget else min(quick, tight_epsilon(history, delta))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Catch up with what other processes have written, and keep them from writing."""
        try:
            self.path.parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            with FileLock(self.path.with_name(".lock")):
                while self._unmerged:
                    self._merge(self._unmerged[-1])
                    self._unmerged.pop()
                entries, self._bytes_read = _read(self.path, self._bytes_read)
                for entry in entries:
                    self._steps[Mechanism(entry["noise_multiplier"], entry["sample_rate"])] += entry["steps"]
                    self._runs.add(str(entry.get("run")))
                    self._renyi |= "time" not in entry
                yield
        except OSError as error:
            raise unusable_folder(error) from None

    def _merge(self, other: Path) -> None:
        """Copy the entries that this account lacks. One without a time is known by where it first stood."""
        note = other.with_suffix(".origin")  # It moves with the file, which is then not counted again.
        origin = (note.read_text() if note.exists() else "") or str(other.resolve())
        with suppress(OSError):
            note.write_text(origin)
        known = set(map(json.dumps, _read(self.path)[0]))
        entries = (
            entry if entry.keys() & {"time", "from"} else entry | {"from": f"{origin}:{number}"}
            for number, entry in enumerate(_read(other)[0], 1)
        )
        append_lines(self.path, [entry for entry in entries if json.dumps(entry) not in known])


def unusable_folder(error: OSError) -> InputError:
    return InputError(
        f"Cannot keep the privacy account in {error.filename or 'its folder'}: {error.strerror}. Give "
        "--site, or privacy.accounts, a folder that this client can write to and that outlasts it."
    )


def _read(path: Path, start: int = 0) -> tuple[list[dict[str, Any]], int]:
    """Return the entries from an offset on, and the next offset."""
    if not (start or path.exists()):
        return [], 0
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(start)
        # If a crash cut the last line short, that turn was never taken.
        *lines, unfinished = file.read(max(0, end - start)).split(b"\n")
    try:
        entries = list(map(json.loads, lines))
        if end < start or not all(
            Turn(*(entry[name] for name in Turn._fields)).is_valid for entry in entries
        ):
            raise ValueError("turns are missing, or have impossible values")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The privacy account {path} is damaged ({error}), so what this client has spent is unknown. "
            "Restore it."
        ) from None
    return entries, end - len(unfinished)
