"""What the page says and what its charts draw."""

from collections.abc import Sequence
from importlib.resources import files
from statistics import mean, stdev
from typing import Any

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from fedtide.analysis.diagnosis import diagnose_run, findings
from fedtide.analysis.diagnosis.findings import format_duration, format_metric
from fedtide.analysis.diagnosis.terminal import set_options
from fedtide.analysis.participation.chunks import chunks_of_run
from fedtide.analysis.run_log import RunLog
from fedtide.report.curves import curves_of, rounded
from fedtide.report.groups import SeedGroup
from fedtide.report.picture import LEVELS, Pictures
from fedtide.report.settings import shared_and_own, subtitle
from fedtide_proto.errors import InputError

SIGNATURE = '<meta name="generator" content="Fedtide report">'
COLOURS = (
    *("#0b6fb8", "#e0701a", "#0f9272", "#b8478f", "#6a55c2", "#a88a00", "#3aa9dc"),
    *("#c93a3a", "#5c6b7a", "#7a4a21", "#74a12e", "#ef8fb0", "#14314f"),
)


def render(groups: Sequence[SeedGroup]) -> str:
    logs = [[RunLog(run) for run in group.runs] for group in groups]
    if not any(log.rounds for seeds in logs for log in seeds):
        raise InputError(f"No round has finished in {groups[0].runs[0].path} yet. Try again when one has.")
    curves = curves_of(logs)
    names = {name.removeprefix("averaged_") for curve in curves for name in curve} - {"coverage"}
    metrics = sorted(names, key=lambda name: (name != "accuracy", name == "train_loss", name != "loss", name))
    experiments = [group.runs[0].experiment for group in groups]
    shared, own = shared_and_own(experiments)
    texts, charts = [], []
    for place, (group, seeds) in enumerate(zip(groups, logs, strict=True)):
        text, chart = _diagnosis(seeds, len(groups))
        identity = {"label": group.label, "colour": COLOURS[place % len(COLOURS)]}
        texts.append(
            identity | text | _summary(seeds, metrics[0] if metrics else "") | {"settings": own[place]}
        )
        charts.append(identity | chart | {"curves": curves[place], "seeds": len(seeds)})
    assets = files("fedtide.report")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        signature=SIGNATURE,
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((assets / name).read_text("utf-8") for name in ("charts.js", "page.js"))],
        subtitle=subtitle(experiments),
        groups=texts,
        shared=shared,
        metric=metrics[0] if metrics and metrics[0] != "train_loss" else None,
        set_options=set_options,
        data={"groups": charts, "metrics": metrics, "levels": LEVELS},
    )


def _finished_or_all(seeds: Sequence[RunLog]) -> Sequence[RunLog]:
    """The finished seeds, if there are any. One that stopped early would distort the final results."""
    return [log for log in seeds if log.finished] or seeds


def _summary(seeds: Sequence[RunLog], metric: str) -> dict[str, Any]:
    counted = _finished_or_all(seeds)

    def spread(name: str) -> str:
        values = [log.late_metrics[name] for log in counted if name in log.late_metrics]
        if len(values) < 2:
            return format_metric(name, values[0]) if values else "–"
        return f"{format_metric(name, mean(values))} ± {format_metric(name, stdev(values))}"

    return {
        "seeds": len(seeds),
        "unfinished": [(log.run.experiment.seed, log.rounds) for log in seeds if not log.finished],
        "rounds": max(log.rounds for log in seeds),
        "last": spread(metric),
        "averaged": spread(f"averaged_{metric}"),
        "time": format_duration(mean(sum(log.seconds.values()) for log in counted)),
    }


def _diagnosis(seeds: Sequence[RunLog], groups: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text and the charts of the seed that got furthest."""
    log = max(seeds, key=lambda log: log.rounds)
    if not log.rounds:
        return {"findings": None, "verdict": "–"}, {}
    run = log.run
    pictures = Pictures(run.ids, log.rounds, log.cycle, groups)
    diagnosis = diagnose_run(log, pictures.record(chunks_of_run(run, log.rounds)))
    measured, rows = diagnosis.participation, pictures.rows
    text = {
        "seed": run.experiment.seed,
        "findings": findings.findings(diagnosis),
        "verdict": findings.verdict(measured),
        "recommendations": diagnosis.recommendations,
        "no_advice": findings.no_advice(measured),
    }
    chart = {
        "advised": bool(diagnosis.recommendations),
        "cycle": measured.cycle,
        "memory": measured.rule.memory > 0,
        "rows": rows.names,
        "clients_a_row": int(rows.sizes[0]),
        "pictures": pictures.to_json(),
        "target": rounded(rows.means(measured.target)),
        "realised": rounded(rows.means(measured.realised)),
        "periods": list(measured.imbalance),
        "imbalance": rounded(list(measured.imbalance.values())),
        "imbalance_of_replies": rounded(list(measured.imbalance_of_replies.values())),
        "sampling": len(run.ids) / run.experiment.clients.cohort - 1,
        "seconds": {
            name: mean(seed.seconds.get(phase, 0.0) for seed in _finished_or_all(seeds))
            for phase, name in findings.PHASES.items()
        },
    }
    return text, chart
