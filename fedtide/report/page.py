"""What the page says and what its charts draw."""

from collections.abc import Sequence
from importlib.resources import files
from statistics import mean, stdev
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from fedtide.analysis.diagnosis import diagnose_run, findings
from fedtide.analysis.diagnosis.terminal import set_words
from fedtide.analysis.participation.chunks import stretches_of_run
from fedtide.analysis.run_log import RunLog
from fedtide.report.curves import brief, curves_of
from fedtide.report.groups import SeedGroup
from fedtide.report.picture import LEVELS, Pictures
from fedtide.report.settings import described, lead
from fedtide_proto.errors import InputError
from fedtide_strategies.round import Floats

SIGNATURE = '<meta name="generator" content="Fedtide report">'
COLOURS = (
    *("#0b6fb8", "#e0701a", "#0f9272", "#b8478f", "#6a55c2", "#a88a00", "#3aa9dc"),
    *("#c93a3a", "#5c6b7a", "#7a4a21", "#74a12e", "#ef8fb0", "#14314f"),
)


def render(groups: Sequence[SeedGroup]) -> str:
    histories = [[RunLog(run) for run in group.runs] for group in groups]
    if not any(history.rounds for seeds in histories for history in seeds):
        raise InputError(f"No round has finished in {groups[0].runs[0].path} yet. Try again when one has.")
    curves = curves_of(histories)
    names = {name.removeprefix("averaged_") for curve in curves for name in curve} - {"coverage"}
    metrics = sorted(names, key=lambda name: (name != "accuracy", name == "train_loss", name != "loss", name))
    shared, own = described([group.runs[0].experiment for group in groups])
    texts, charts = [], []
    for place, (group, seeds) in enumerate(zip(groups, histories, strict=True)):
        text, chart = _inside(seeds, len(groups))
        known_by = {"label": group.label, "colour": COLOURS[place % len(COLOURS)]}
        texts.append(
            known_by | text | _summary(seeds, metrics[0] if metrics else "") | {"settings": own[place]}
        )
        charts.append(known_by | chart | {"curves": curves[place], "seeds": len(seeds)})
    assets = files("fedtide.report")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.from_string((assets / "page.html").read_text("utf-8")).render(
        signature=SIGNATURE,
        style=(assets / "page.css").read_text("utf-8"),
        scripts=[get_plotlyjs(), *((assets / name).read_text("utf-8") for name in ("charts.js", "page.js"))],
        lead=lead([group.runs[0].experiment for group in groups]),
        groups=texts,
        shared=shared,
        metric=metrics[0] if metrics and metrics[0] != "train_loss" else None,
        set_words=set_words,
        data={"groups": charts, "metrics": metrics, "levels": LEVELS},
    )


def _for_figures(seeds: Sequence[RunLog]) -> Sequence[RunLog]:
    """A seed that stopped early would drag down a figure that is about the end."""
    return [history for history in seeds if history.finished] or seeds


def _late_mean(points: Floats) -> float:
    """Over the last tenth of the rounds, because under a cycle any one round is a matter of luck."""
    return float(points[points[:, 0] > 0.9 * points[-1, 0], 3].mean())


def _summary(seeds: Sequence[RunLog], metric: str) -> dict[str, Any]:
    counted = _for_figures(seeds)

    def spread(name: str) -> str:
        values = [_late_mean(history.curves[name]) for history in counted if name in history.metrics]
        if len(values) < 2:
            return findings.figure(name, values[0]) if values else "–"
        return f"{findings.figure(name, mean(values))} ± {findings.figure(name, stdev(values))}"

    return {
        "seeds": len(seeds),
        "unfinished": [
            (history.run.experiment.seed, history.rounds) for history in seeds if not history.finished
        ],
        "rounds": max(history.rounds for history in seeds),
        "last": spread(metric),
        "averaged": spread(f"averaged_{metric}"),
        "time": findings.duration(mean(sum(history.seconds.values()) for history in counted)),
    }


def _inside(seeds: Sequence[RunLog], groups: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The text and the charts of the seed that got furthest."""
    history = max(seeds, key=lambda history: history.rounds)
    if not history.rounds:
        return {"findings": None, "verdict": "–"}, {}
    run = history.run
    pictures = Pictures(run.ids, history.rounds, history.cycle, groups)
    diagnosis = diagnose_run(history, pictures.drawing(stretches_of_run(run, history.rounds)))
    seen, rows = diagnosis.participation, pictures.rows
    text = {
        "seed": run.experiment.seed,
        "findings": findings.findings(diagnosis),
        "verdict": findings.verdict(seen),
        "recommendations": diagnosis.recommendations,
        "no_advice": findings.no_advice(seen),
    }
    chart = {
        "advised": bool(diagnosis.recommendations),
        "cycle": seen.cycle,
        "memory": seen.method.memory > 0,
        "rows": rows.names,
        "clients_a_row": int(rows.sizes[0]),
        "pictures": pictures.to_json(),
        "target": brief(rows.means(seen.target)),
        "realised": brief(rows.means(seen.realised)),
        "periods": list(seen.imbalance),
        "imbalance": brief(np.array(list(seen.imbalance.values()))),
        "imbalance_of_replies": brief(np.array(list(seen.imbalance_of_replies.values()))),
        "sampling": len(run.ids) / run.experiment.clients.cohort - 1,
        "seconds": {
            name: mean(seed.seconds.get(phase, 0.0) for seed in _for_figures(seeds))
            for phase, name in findings.PHASES.items()
        },
    }
    return text, chart
