"""A diagnosis as plain text."""

import shlex
import textwrap
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from fedtide.analysis.description import WITHHELD, tables_of
from fedtide.analysis.diagnosis import Diagnosis
from fedtide.analysis.diagnosis.findings import findings, no_advice
from fedtide.analysis.formatting import format_metric, format_table
from fedtide.analysis.participation import Participation
from fedtide.analysis.redaction import shown
from fedtide.analysis.site_results import SiteResults

WIDTH = 100
CLIENTS_SHOWN = 12
PERIODS_SHOWN = 9
FORMATS = {"online": "{:.1%}", "counted": "{:,}", "missed": "{:,}", "staleness": "{:,.1f}"}
FORMATS |= {"norm": "{:.3g}", "loss": "{:.3g}", "delay": "{:,.1f}", "lowered": "{:.0%}"}


def as_text(diagnosis: Diagnosis, source: str) -> str:
    measured = diagnosis.participation
    parts = (
        [_heading(diagnosis, source)],
        _findings(diagnosis),
        _sites(diagnosis.log.sites) if diagnosis.log else (),
        _clients(diagnosis) if measured.counts.rounds else _description(diagnosis),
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
    if not log.rounds:
        what = "a model validated" if experiment.start_from else "the data"
        return f"{source}: {what} at {log.run.roster.size:,} clients, with no training."
    planned = "" if log.finished or experiment.time_limit else f" of {experiment.rounds:,}"
    strategy = shown(experiment.strategy.name)
    return f"{source}: {rounds}{planned} rounds of {strategy} on {log.run.roster.size:,} clients."


def _findings(diagnosis: Diagnosis) -> Iterator[str]:
    for topic, lines in findings(diagnosis).items():
        wrapped = [part for line in lines for part in textwrap.wrap(line, WIDTH - 11, break_on_hyphens=False)]
        yield from (f"{'' if place else topic:<11}{line}" for place, line in enumerate(wrapped))


def _sites(sites: SiteResults) -> Iterator[str]:
    """The sites that gain least come first."""
    ranked = sorted(sites.scored.items(), key=lambda item: (item[1].get("gain", 0), -item[1].get("loss", 0)))
    if len(ranked) > 2 * CLIENTS_SHOWN:
        yield f"The {2 * CLIENTS_SHOWN} sites that are served worst (--json has all):"
    names = "examples", "accuracy", "auc", "loss", "shared_loss", "alone_loss", "gain"
    keys = [key for key in names if any(key in own for _, own in ranked)]
    rows = [["client", "given", *keys]]
    for id, own in ranked[: 2 * CLIENTS_SHOWN]:
        cells = {key: format_metric(key, own[key]) if key in own else "-" for key in keys}
        if interval := own.get("intervals", {}).get("gain"):
            cells["gain"] = "{:+.3g} ({:+.3g} to {:+.3g})".format(own["gain"], *interval)
        rows.append([id, own.get("model", "-"), *cells.values()])
    yield from format_table(rows) if ranked else ()


def _description(diagnosis: Diagnosis) -> Iterator[str]:
    description = diagnosis.log.run.description if diagnosis.log else {}
    for ids, rows in islice(tables_of(description), 1):
        lines = ([f"{row.column} {row.label}".strip(), *row.cells] for row in rows if row.cells)
        yield from format_table([["", *ids], *lines])
        every = "every site, " * (len(ids) < len(description))
        yield f"{WITHHELD} is withheld. `fedtide report` has {every}histograms and the same by the target."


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
