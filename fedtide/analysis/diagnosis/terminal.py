"""A diagnosis as plain text."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.findings import findings, no_advice
from fedtide.analysis.participation import Participation

WIDTH = 100
CLIENTS_SHOWN = 12
PERIODS_SHOWN = 9


def as_text(diagnosis: Diagnosis, source: str) -> str:
    seen = diagnosis.participation
    parts = (
        _head(diagnosis, source),
        _findings(diagnosis),
        _clients(seen),
        _imbalance(seen),
        _advice(diagnosis),
    )
    # A trace's ids are anybody's text, which must not steer the terminal.
    return "\n\n".join(text for part in parts if (text := "\n".join(map(_visible, part))))


def set_words(settings: Iterable[str]) -> str:
    return shlex.join(word for setting in settings for word in ("--set", setting))


def _visible(line: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in line)


def _head(diagnosis: Diagnosis, source: str) -> Iterator[str]:
    seen, history = diagnosis.participation, diagnosis.history
    if history is None:
        yield f"{source}: {seen.turns.rounds:,} rounds of {len(seen.ids):,} clients, weighted as by FedAvg."
    else:
        experiment = history.run.experiment
        planned = "" if history.finished else f" of {experiment.rounds:,}"
        rounds = f"{history.rounds:,}{planned} rounds of {experiment.strategy.name}"
        yield f"{source}: {rounds} on {len(seen.ids):,} clients."


def _findings(diagnosis: Diagnosis) -> Iterator[str]:
    for topic, lines in findings(diagnosis).items():
        wrapped = [part for line in lines for part in textwrap.wrap(line, WIDTH - 11, break_on_hyphens=False)]
        yield from (f"{'' if place else topic:<11}{line}" for place, line in enumerate(wrapped))


def _clients(seen: Participation) -> Iterator[str]:
    turns, count = seen.turns, len(seen.ids)
    ratio = np.divide(seen.realised, seen.target, out=np.full(count, np.nan), where=seen.target > 0)
    shown = np.arange(count)
    if count > 2 * CLIENTS_SHOWN:
        order = np.argsort(np.nan_to_num(ratio, nan=1), kind="stable")
        shown = np.append(order[: CLIENTS_SHOWN // 2], order[-CLIENTS_SHOWN // 2 :])
        yield f"The {CLIENTS_SHOWN} clients furthest below and above their targets (--json has all):"
    columns = {
        "target": (100 * seen.target, "{:.3g}%"),
        "effective" if seen.method.memory else "realised": (100 * seen.realised, "{:.3g}%"),
        "ratio": (ratio, "{:.2f}"),
        "online": (turns.online / turns.rounds, "{:.1%}"),
        "counted": (turns.counted, "{:,}"),
        "missed": (turns.missed, "{:,}"),
        "staleness": (turns.staleness, "{:,.1f}"),
    }
    rows = [
        [
            seen.ids[n],
            *("-" if np.isnan(values[n]) else form.format(values[n]) for values, form in columns.values()),
        ]
        for n in shown.tolist()
    ]
    yield from _table([["client", *columns], *rows])


def _imbalance(seen: Participation) -> Iterator[str]:
    periods = list(seen.imbalance)
    if periods:
        places = np.linspace(0, len(periods) - 1, PERIODS_SHOWN - 1).round().astype(int)
        shown = sorted({periods[place] for place in places} | ({seen.cycle or 0} & set(periods)))
        yield "How far the weights of P rounds are from their targets (0 is exact):"
        yield from _table(
            [
                ["P", *(f"{period:,}" for period in shown)],
                ["imbalance", *(f"{seen.imbalance[period]:.3g}" for period in shown)],
            ]
        )


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  " + "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])


def _advice(diagnosis: Diagnosis) -> Iterator[str]:
    yield "Recommendations"
    if not diagnosis.recommendations:
        yield f"  {no_advice(diagnosis.participation)}"
    for number, advice in enumerate(diagnosis.recommendations, 1):
        yield ""
        sentences = f"{number}. {advice.action}. {advice.reason} {advice.where}:"
        yield from textwrap.wrap(sentences, WIDTH, subsequent_indent="   ")
        yield from ["", *(f"     {line}" for line in advice.toml.splitlines()), ""]
        yield f"   or add: {set_words(advice.settings)}"
