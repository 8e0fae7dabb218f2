"""A diagnosis as plain text."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator

import numpy as np

from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.findings import findings, no_advice
from fedtide.analysis.formatting import format_table
from fedtide.analysis.participation import Participation
from fedtide.analysis.redaction import shown

WIDTH = 100
CLIENTS_SHOWN = 12
PERIODS_SHOWN = 9
FORMATS = {"online": "{:.1%}", "counted": "{:,}", "missed": "{:,}", "staleness": "{:,.1f}"}
FORMATS |= {"norm": "{:.3g}", "loss": "{:.3g}", "delay": "{:,.1f}"}


def as_text(diagnosis: Diagnosis, source: str) -> str:
    measured = diagnosis.participation
    parts = (
        [_heading(diagnosis, source)],
        _findings(diagnosis),
        _clients(diagnosis),
        _imbalance(measured),
        _advice(diagnosis),
    )
    # Anybody may have written a trace's ids, so control characters must not reach the terminal.
    return "\n\n".join(text for part in parts if (text := "\n".join(map(_printable, part))))


def set_options(settings: Iterable[str]) -> str:
    return shlex.join(word for setting in settings for word in ("--set", setting))


def _printable(line: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in line)


def _heading(diagnosis: Diagnosis, source: str) -> str:
    measured, log = diagnosis.participation, diagnosis.log
    rounds = f"{measured.counts.last_round:,}"
    if log is None:
        return f"{source}: {rounds} rounds of {len(measured.ids):,} clients, weighted as by FedAvg."
    experiment = log.run.experiment
    planned = "" if log.finished or experiment.time_limit else f" of {experiment.rounds:,}"
    strategy = shown(experiment.strategy.name)
    return f"{source}: {rounds}{planned} rounds of {strategy} on {log.run.roster.size:,} clients."


def _findings(diagnosis: Diagnosis) -> Iterator[str]:
    for topic, lines in findings(diagnosis).items():
        wrapped = [part for line in lines for part in textwrap.wrap(line, WIDTH - 11, break_on_hyphens=False)]
        yield from (f"{'' if place else topic:<11}{line}" for place, line in enumerate(wrapped))


def _clients(diagnosis: Diagnosis) -> Iterator[str]:
    measured, values = diagnosis.participation, diagnosis.columns
    key, count = "realised" if measured.method.shares_from else "replied", len(measured.ids)
    name = "effective" if key == "realised" and measured.method.traits.memory else key
    ratio = np.divide(values[key], measured.target, out=np.full(count, np.nan), where=measured.target > 0)
    listed = np.arange(count)
    if count > 2 * CLIENTS_SHOWN:
        ranked = np.argsort(np.nan_to_num(ratio, nan=1), kind="stable")
        listed = np.append(ranked[: CLIENTS_SHOWN // 2], ranked[-CLIENTS_SHOWN // 2 :])
        yield f"The {CLIENTS_SHOWN} clients furthest below and above their targets (--json has all):"
    columns = {"target": (100 * measured.target, "{:.3g}%"), name: (100 * values[key], "{:.3g}%")}
    columns["ratio"] = ratio, "{:.2f}"
    for name, form in FORMATS.items():
        if name in values and not np.isnan(values[name]).all():
            columns[name] = values[name], form
    removed = diagnosis.log.run.roster.removed if diagnosis.log else {}
    cells = [[id + " (removed)" * (id in removed) for id in (measured.ids[n] for n in listed.tolist())]]
    for column, form in columns.values():
        cells.append(["-" if np.isnan(value) else form.format(value) for value in column[listed]])
    yield from format_table([["client", *columns], *zip(*cells, strict=True)])


def _imbalance(measured: Participation) -> Iterator[str]:
    periods = list(measured.imbalance)
    if periods:
        places = np.linspace(0, len(periods) - 1, PERIODS_SHOWN - 1).round().astype(int)
        listed = sorted({periods[place] for place in places} | ({measured.cycle or 0} & set(periods)))
        yield "How far the weights of P rounds are from their targets (0 is exact):"
        values = [f"{measured.imbalance[period]:.3g}" for period in listed]
        yield from format_table([["P", *(f"{period:,}" for period in listed)], ["imbalance", *values]])


def _advice(diagnosis: Diagnosis) -> Iterator[str]:
    yield "Recommendations"
    if not diagnosis.recommendations:
        yield f"  {no_advice(diagnosis)}"
    for number, advice in enumerate(diagnosis.recommendations, 1):
        yield ""
        sentences = f"{number}. {advice.action}. {advice.reason} {advice.where}:"
        yield from textwrap.wrap(sentences, WIDTH, subsequent_indent="   ")
        yield from ["", *(f"     {line}" for line in advice.toml.splitlines()), ""]
        yield f"   or add: {set_options(advice.settings)}"
