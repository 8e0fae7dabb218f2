"""A site's lasting record of its DP-SGD steps, and their ε by Opacus's Rényi accountant.

The account belongs to the site's data and not to a run, so a server gains nothing by starting again.
"""

import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple
from urllib.parse import quote

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from opacus.accountants.analysis.rdp import compute_rdp, get_privacy_spent
from opacus.accountants.utils import get_noise_multiplier

from fedtide_proto.errors import InputError
from fedtide_proto.messages.privacy import BUDGET_SPENT, RefusalError, Terms

ORDERS = [1.1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 48, 64, 128, 256, 512]


class Turn(NamedTuple):
    """One round's DP-SGD."""

    noise_multiplier: float
    sample_rate: float
    steps: int

    @property
    def is_valid(self) -> bool:
        return self.noise_multiplier > 0 and 0 < self.sample_rate <= 1 and self.steps > 0


@lru_cache(4096)
def noise_multiplier(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """The noise with which these steps spend just under the budget."""
    try:
        with warnings.catch_warnings(action="ignore"):  # On its way, it tries noise that no order suits.
            found = get_noise_multiplier(
                target_epsilon=epsilon * (1 - 1e-9),
                target_delta=delta,
                sample_rate=sample_rate,
                steps=steps,
                epsilon_tolerance=epsilon / 500,
                alphas=ORDERS,
            )
    except ValueError:
        raise InputError(f"No noise gives so small an ε. Raise privacy.epsilon = {epsilon:g}.") from None
    return float(found)


def epsilon_of(turns: Iterable[Turn], delta: float) -> float:
    divergences = [_divergence(*turn[:2]) * turn.steps * times for turn, times in Counter(turns).items()]
    if not divergences:
        return 0.0
    with warnings.catch_warnings(action="ignore"):  # The bound also holds at the first or the last order.
        return float(get_privacy_spent(orders=ORDERS, rdp=sum(divergences), delta=delta)[0])


@lru_cache(4096)
def _divergence(noise_multiplier: float, sample_rate: float) -> NDArray[np.float64]:
    return np.asarray(compute_rdp(q=sample_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS))


class Account:
    """A file with a line for each turn."""

    def __init__(self, folder: Path, client: str) -> None:
        # The hash tells apart ids that differ only in case, or only far from their start.
        digest = hashlib.sha256(client.encode()).hexdigest()[:8]
        self.path = folder / f"{quote(client, safe='')[:100]}-{digest}.jsonl"

    def epsilon(self, delta: float) -> float:
        with self._opened() as (_, turns):
            return epsilon_of(turns, delta)

    def charge(self, turn: Turn, budgets: Sequence[Terms]) -> None:
        """Put a turn on disk before it is taken, or refuse it if it would exceed one of the budgets."""
        with self._opened() as (file, turns):
            for budget in budgets:
                if not (turn.is_valid and epsilon_of([*turns, turn], budget.delta) <= budget.epsilon):
                    raise RefusalError(BUDGET_SPENT, f"its privacy budget of ε = {budget.epsilon:g} is spent")
            file.write(json.dumps(turn._asdict()).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
            if not turns:  # The file's name must outlast a power cut too.
                folder = os.open(self.path.parent, os.O_RDONLY)
                os.fsync(folder)
                os.close(folder)

    @contextmanager
    def _opened(self) -> Iterator[tuple[BinaryIO, list[Turn]]]:
        try:
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)  # A turn shows the number of examples.
            with FileLock(self.path.with_name(".lock")), self.path.open("a+b") as file:
                file.seek(0)
                *lines, unfinished = file.read().split(b"\n")
                turns = self._parse(lines)
                if unfinished:  # A crash cut the line short, and so that turn was never taken.
                    file.truncate(file.tell() - len(unfinished))
                yield file, turns
        except OSError as error:
            raise InputError(
                f"Cannot keep the privacy account {self.path}: {error.strerror}. Set privacy.accounts to a "
                "folder that this client can write to, and that outlasts it."
            ) from None

    def _parse(self, lines: Sequence[bytes]) -> list[Turn]:
        try:
            distinct = {line: Turn(**json.loads(line)) for line in set(lines)}
            if not all(turn.is_valid for turn in distinct.values()):
                raise ValueError("a turn has impossible values")
        except (TypeError, ValueError) as error:
            raise InputError(
                f"The privacy account {self.path} is damaged ({error}), so what this client has spent is "
                "unknown. Restore it."
            ) from None
        return [distinct[line] for line in lines]
