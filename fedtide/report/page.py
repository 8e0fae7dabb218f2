"""The page itself."""

from collections.abc import Sequence
from html import escape

from fedtide.analysis.history import History
from fedtide.report.groups import Group

SIGNATURE = '<meta name="generator" content="Fedtide report">'


def render(groups: Sequence[Group]) -> str:
    rows = "".join(
        f"<tr><td>{escape(group.label)}<td>{run.experiment.seed}<td>{escape(str(History(run).metrics))}"
        for group in groups
        for run in group.runs
    )
    return (
        f'<!doctype html><meta charset="utf-8">{SIGNATURE}<title>Fedtide report</title><table>{rows}</table>'
    )
