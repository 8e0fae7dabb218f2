"""What the page says and what its charts draw."""

from collections.abc import Sequence
from importlib.resources import files
from statistics import mean
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from fedtide.analysis.diagnosis import Diagnosis, diagnose_run, findings, no_rounds
from fedtide.analysis.diagnosis.problems import UNDECIDED
from fedtide.analysis.diagnosis.terminal import set_options
from fedtide.analysis.formatting import format_duration
from fedtide.analysis.participation.chunks import chunks_of_run
from fedtide.analysis.run_log import RunLog
from fedtide.report.abbreviation import short_names
from fedtide.report.curves import curves_of, rounded
from fedtide.report.groups import SeedGroup
from fedtide.report.picture import LEVELS, OTHER_STATES, Pictures, Rows
from fedtide.report.results import best_groups, finished_or_all, summary
from fedtide.report.settings import shared_and_own, subtitle

SIGNATURE = '<meta name="generator" content="Fedtide report">'
COLOURS = 13
"""page.css has this many for each theme."""
SCRIPTS = ("plotting.js", "curves.js", "clients.js", "page.js")
TICK_LENGTH = 14
MOST_CHANGES = 50
CLIENT_VALUES = {
    "norm": "mean update norm",
    "largest_norm": "largest update norm",
    "loss": "latest training loss",
    "staleness": "mean age of its update",
    "delay": "mean delay of late updates",
}


def render(groups: Sequence[SeedGroup]) -> str:
    logs = [[RunLog(run) for run in group.runs] for group in groups]
    if not any(log.rounds for seeds in logs for log in seeds):
        raise no_rounds(groups[0].runs[0])
    curves = curves_of(logs)
    names = {name.removeprefix("averaged_") for curve in curves for name in curve} - {"coverage"}
    metrics = sorted(names, key=lambda name: (name != "accuracy", name == "train_loss", name != "loss", name))
    runs, best = [group.runs[0] for group in groups], best_groups(logs)
    shared, own = shared_and_own(runs)
    texts, charts = list[dict[str, Any]](), []
    for place, (group, seeds) in enumerate(zip(groups, logs, strict=True)):
        text, chart = _diagnosis(seeds, len(groups))
        identity = {"label": group.label, "colour": f"--run-{place % COLOURS}"}
        text |= summary(seeds, metrics[0] if metrics else "")
        texts.append(identity | text | {"settings": own[place], "lead": best.get(place)})
        facts = {"seeds": len(seeds), "simulated_clock": text["simulated_clock"]}
        charts.append(identity | chart | facts | {"curves": curves[place]})
    assets = files("fedtide.report")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        signature=SIGNATURE,
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((assets / name).read_text("utf-8") for name in SCRIPTS)],
        subtitle=subtitle(runs),
        groups=texts,
        shared=shared,
        metric=metrics[0] if metrics and metrics[0] != "train_loss" else None,
        set_options=set_options,
        format_duration=format_duration,
        phases=[
            name for name in findings.PHASES.values() if any(text["seconds"].get(name) for text in texts)
        ],
        longest=max(sum(text["seconds"].values()) for text in texts) or 1,
        data={"groups": charts, "metrics": metrics, "levels": LEVELS, "other_states": OTHER_STATES},
    )


def _diagnosis(seeds: Sequence[RunLog], groups: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text and the charts of the seed that got furthest."""
    log = max(seeds, key=lambda log: log.rounds)
    if not log.rounds:
        return {"findings": None, "verdict": "–", "tone": "", "seconds": {}}, {}
    run = log.run
    pictures = Pictures(run.ids, log.rounds, log.cycle, groups)
    diagnosis = diagnose_run(log, pictures.record(chunks_of_run(log)))
    measured, rows, problems = diagnosis.participation, pictures.rows, diagnosis.problems
    text = {
        "seed": run.experiment.seed,
        "findings": findings.findings(diagnosis),
        "verdict": problems[0].label if problems else "no problem found",
        "tone": "good" if not problems else "" if problems[0].kind in UNDECIDED else "warn",
        "recommendations": diagnosis.recommendations,
        "no_advice": findings.no_advice(diagnosis),
        "seconds": {
            name: mean(seed.seconds.get(phase, 0.0) for seed in finished_or_all(seeds))
            for phase, name in findings.PHASES.items()
        },
    }
    chart = {
        "advised": text["tone"] == "warn" or bool(diagnosis.recommendations),
        "cycle": measured.cycle,
        "memory": measured.method.traits.memory > 0,
        "rows": rows.names,
        "ticks": short_names([run.ids[start] for start in rows.starts], TICK_LENGTH),
        "clients_a_row": int(rows.sizes[0]),
        "pictures": pictures.to_json(),
        "target": rounded(rows.means(measured.target)),
        "realised": rounded(rows.means(measured.realised)) if measured.method.shares_from else None,
        "periods": list(measured.imbalance),
        "imbalance": rounded(list(measured.imbalance.values())),
        "imbalance_of_replies": rounded(list(measured.imbalance_of_replies.values())),
        "sampling": max(0.0, run.roster.size / (run.experiment.server.buffer or run.cohort) - 1),
        "values": _client_values(diagnosis, log, rows),
        "changes": [
            {"round": round, "text": findings.describe_change(changes, run.settings)}
            for round, changes in list(run.roster.changes.items())[-MOST_CHANGES:]
        ],
    }
    return text, chart


def _client_values(diagnosis: Diagnosis, log: RunLog, rows: Rows) -> list[tuple[str, list[float | None]]]:
    """For each measurement that the run has, the largest value in each row, so that an outlier shows."""
    measured = diagnosis.columns
    columns = {name: measured[key] for key, name in CLIENT_VALUES.items()}
    for metric in dict.fromkeys(name for metrics in log.worst.values() for name in metrics):
        columns[f"held-out {metric}"] = np.array(
            [log.worst.get(id, {}).get(metric, np.nan) for id in log.run.ids]
        )
    values = []
    for name, column in columns.items():
        largest = rows.largest(column)
        if np.nan_to_num(largest).any():
            known = zip(rounded(largest), np.isfinite(largest), strict=True)
            values.append((name, [value if finite else None for value, finite in known]))
    return values
