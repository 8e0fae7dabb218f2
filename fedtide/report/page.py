"""What the page says and what its charts draw."""

import re
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from itertools import islice
from statistics import mean
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from fedtide.analysis.description import labels_of, tables_of
from fedtide.analysis.diagnosis import Diagnosis, diagnose_run, findings, no_rounds
from fedtide.analysis.diagnosis.problems import HARMS
from fedtide.analysis.diagnosis.terminal import set_options
from fedtide.analysis.formatting import format_duration
from fedtide.analysis.participation.chunks import chunks_of_run
from fedtide.analysis.ranking import Ranking
from fedtide.analysis.run_log import RunLog
from fedtide.report.clients import client_table, site_charts
from fedtide.report.curves import curves_of, rounded, rounded_or_none
from fedtide.report.groups import SeedGroup
from fedtide.report.methods import hashes, methods
from fedtide.report.picture import LEVELS, OTHER_STATES, Pictures, Rows
from fedtide.report.results import (
    Seeds,
    best_groups,
    finished_or_all,
    may_be_best,
    most_telling,
    summary,
    verdict,
)
from fedtide.report.settings import shared_and_own, subtitle

SIGNATURE = '<meta name="generator" content="Fedtide report">'
COLOURS = 13
"""page.css has this many for each theme."""
SCRIPTS = ("plotting.js", "curves.js", "clients.js", "sites.js", "table.js", "page.js")
DESCRIBED_IN_ALL = 10_000
"""The most pairs of a site and a column of its data that a report shows."""
MOST_CHANGES = 50
CLIENT_VALUES = {
    "norm": "mean update norm",
    "largest_norm": "largest update norm",
    "loss": "latest training loss",
    "staleness": "mean age of its update",
    "delay": "mean delay of late updates",
    "lowered": "share of its weight that the defence took",
}


def render(groups: Sequence[SeedGroup], ranking: Ranking | None) -> str:
    logs = [[RunLog(run) for run in group.runs] for group in groups]
    if not any(log.is_examinable for seeds in logs for log in seeds):
        raise no_rounds(groups[0].runs[0])
    curves, runs = curves_of(logs), [group.runs[0] for group in groups]
    ranked_by = ranking and re.sub("^(best_|averaged_|delivered_|pooled_)+", "", ranking.metric)
    names = {name.removeprefix("averaged_") for curve in curves for name in curve} - {"coverage"}
    order = partial(_order_of_metrics, ranked_by)
    at_sites = {name for seeds in logs for log in seeds for name in log.sites.metrics}
    metric = min((names | at_sites) - {"train_loss"}, key=order, default="")
    shared, own = shared_and_own(runs)
    texts, charts, learnt = list[dict[str, Any]](), [], set[RunLog]()
    for place, (group, seeds) in enumerate(zip(groups, logs, strict=True)):
        found, log, pictures = _diagnose(seeds, len(groups))
        identity = {"place": place, "label": group.label, "colour": f"--run-{place % COLOURS}"}
        text = identity | summary(seeds, metric) | verdict(seeds, found) | {"settings": own[place]}
        chart = identity | {
            "seeds": len(seeds),
            "simulated_clock": text["simulated_clock"],
            "curves": curves[place],
        }
        if found:
            text |= _text(found[log], log, seeds, len(groups))
            chart |= _charts(found[log], log, pictures) if log.rounds else {}
            chart |= {"clients": client_table(found[log], log, len(groups)), "sites": site_charts(log.sites)}
            chart["advised"] = text["tone"] == "warn" or bool(text["recommendations"])
        texts.append({"findings": None, "seconds": {}} | text)
        charts.append(chart)
        learnt |= {log for log, diagnosis in found.items() if may_be_best(diagnosis)}
    scores = {name for seeds in logs for log in seeds for name in log.scores}
    ranking = ranking.among(scores) if ranking else Ranking.default(scores)
    return _page(
        groups=texts,
        leads=best_groups(logs, learnt, ranking) if ranking else {},
        ranking=ranking,
        subtitle=subtitle(runs),
        shared=shared,
        metric=metric,
        longest=max(sum(text["seconds"].values()) for text in texts) or 1,
        data={
            "groups": charts,
            "metrics": sorted(names, key=order),
            "levels": LEVELS,
            "other_states": OTHER_STATES,
        },
    )


def _diagnose(seeds: Sequence[RunLog], groups: int) -> tuple[Seeds, RunLog, Pictures]:
    """Every seed's diagnosis, and the seed to show. A lone seed is drawn in the same pass."""
    others = {log: diagnose_run(log) for log in seeds if log.is_examinable and len(seeds) > 1}
    log = most_telling(others) if others else seeds[0]
    pictures = Pictures(log.run.ids, log.rounds, log.cycle, groups)
    shown = {log: diagnose_run(log, pictures.record(chunks_of_run(log)))} if log.is_examinable else {}
    return others | shown, log, pictures


def _order_of_metrics(first: str | None, name: str) -> tuple[bool | str, ...]:
    return name != first, name != "accuracy", name == "train_loss", name != "loss", name


def _page(**values: Any) -> str:
    assets = files("fedtide.report")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        signature=SIGNATURE,
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((assets / name).read_text("utf-8") for name in SCRIPTS)],
        set_options=set_options,
        format_duration=format_duration,
        **values,
    )


def _text(diagnosis: Diagnosis, log: RunLog, seeds: Sequence[RunLog], groups: int) -> dict[str, Any]:
    description = log.run.description
    width = max((len(site.get("columns", ())) for site in description.values()), default=0)
    described = dict(islice(description.items(), max(1, DESCRIBED_IN_ALL // (groups * width or 1))))
    seconds = [seed.seconds for seed in finished_or_all(seeds)]
    return {
        "seed": log.run.experiment.seed,
        "findings": findings.findings(diagnosis),
        "recommendations": diagnosis.recommendations,
        "no_advice": findings.no_advice(diagnosis),
        "seconds": {
            name: mean(own.get(phase, 0.0) for own in seconds) for phase, name in findings.PHASES.items()
        },
        "description": {label: list(tables_of(described, label)) for label in (None, *labels_of(described))},
        "undescribed": len(description) - len(described),
        "target": next((site["target"] for site in described.values() if site.get("target")), None),
        "warnings": [own.text for own in diagnosis.problems if own.kind == "data"][: findings.MOST_WARNINGS],
        "harms": [own.text for own in diagnosis.problems if own.kind in HARMS],
        "warned": {(id, own.get("column")) for own in log.run.warnings for id in own["sites"]},
        "methods": methods(log),
        "hashes": hashes(log.run),
    }


def _charts(diagnosis: Diagnosis, log: RunLog, pictures: Pictures) -> dict[str, Any]:
    run, measured, rows = log.run, diagnosis.participation, pictures.rows
    return {
        "cycle": measured.cycle,
        "memory": measured.method.traits.memory > 0,
        "rows": rows.names,
        "ticks": rows.ticks,
        "clients_a_row": int(rows.sizes[0]),
        "pictures": pictures.to_json(),
        "target": rounded(rows.means(measured.target)),
        "realised": rounded(rows.means(measured.realised)) if measured.method.shares_from else None,
        "periods": list(measured.imbalance),
        "imbalance": rounded([measured.normalised_imbalance.get(period, 0) for period in measured.imbalance]),
        "imbalance_unscaled": rounded(list(measured.imbalance.values())),
        "imbalance_of_replies": rounded(list(measured.imbalance_of_replies.values())),
        "sampling": max(0.0, run.roster.size / (run.experiment.server.buffer or run.cohort) - 1),
        "values": _client_values(diagnosis, log, rows),
        "changes": [
            {"round": round, "text": findings.describe_change(changes, run.settings)}
            for round, changes in list(run.roster.changes.items())[-MOST_CHANGES:]
        ],
    }


def _client_values(diagnosis: Diagnosis, log: RunLog, rows: Rows) -> list[tuple[str, list[float | None]]]:
    """For each measurement that the run has, the largest value in each row, so that an outlier shows."""
    measured = diagnosis.columns
    columns = {name: measured[key] for key, name in CLIENT_VALUES.items() if key in measured}
    for metric in dict.fromkeys(
        name for metrics in log.worst.values() for name in metrics if not log.sites.scored
    ):
        columns[f"held-out {metric}"] = np.array(
            [log.worst.get(id, {}).get(metric, np.nan) for id in log.run.ids]
        )
    largest = {name: rows.largest(column) for name, column in columns.items()}
    return [(name, rounded_or_none(own)) for name, own in largest.items() if np.nan_to_num(own).any()]
