"""What a run shows while it goes: a live bar on a terminal, and plain log lines elsewhere."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from fedtide_server.ledger.record import RoundRecord

log = logging.getLogger("fedtide")

_LINE_SECONDS = 10.0


def describe_metrics(metrics: Mapping[str, float], prefix: str = "") -> str:
    """One model's evaluation: the last, or with the prefix `averaged_` the running average."""
    names = [name for name in metrics if not name.startswith("averaged_") and name != "coverage"]
    return ", ".join(
        f"{name} {metrics[prefix + name]:{'.1%' if name == 'accuracy' else '.4g'}}"
        for name in names
        if prefix + name in metrics
    )


class Progress:
    """A log line for each evaluated round, and one every so often between them."""

    def __init__(self) -> None:
        self._rounds = 0
        self._next_line = 0.0

    def say(self, text: str, **fields: object) -> None:
        log.info("%s", text, extra={"fields": fields})

    @contextmanager
    def showing(self, done: int, rounds: int) -> Iterator[None]:
        self._rounds = rounds
        yield

    def __call__(self, record: RoundRecord) -> None:
        if not record.metrics and time.monotonic() < self._next_line:
            return
        self._next_line = time.monotonic() + _LINE_SECONDS
        line = f"Round {record.round}/{self._rounds}: {_describe_replies(record)}"
        if metrics := record.metrics:
            line += f"; {describe_metrics(metrics)}; averaged {describe_metrics(metrics, 'averaged_')}"
        self.say(line, round=record.round, metrics=record.metrics or {})


class Silence(Progress):
    def say(self, text: str, **fields: object) -> None:
        """Shows nothing."""


class LiveProgress(Progress):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._bar = progress.Progress(
            progress.TextColumn("Round"),
            progress.MofNCompleteColumn(),
            progress.BarColumn(bar_width=None),
            progress.TimeRemainingColumn(compact=True),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=5,
        )
        self._task = self._bar.add_task("")
        self._metric = ""

    @contextmanager
    def showing(self, done: int, rounds: int) -> Iterator[None]:
        self._bar.reset(self._task, total=rounds, completed=done)
        with self._bar:
            yield

    def __call__(self, record: RoundRecord) -> None:
        if metrics := record.metrics:
            name = "accuracy" if "accuracy" in metrics else "loss"
            self._metric = f", {describe_metrics({name: metrics[name]})}" if name in metrics else ""
        self._bar.update(
            self._task, completed=record.round, description=_describe_replies(record) + self._metric
        )


def _describe_replies(record: RoundRecord) -> str:
    return f"{record.reachable} reachable, {len(record.weights)}/{len(record.asked)} replied"
