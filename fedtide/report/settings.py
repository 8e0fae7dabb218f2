"""The runs' settings as a reader needs them: what the runs share, and what sets each apart."""

from collections.abc import Sequence
from typing import Any

from fedtide.analysis.redaction import HIDDEN, is_hidden, shown
from fedtide.analysis.stored_run import StoredRun, by_key
from fedtide.report.abbreviation import short_lists, short_names

ALWAYS_SHOWN = ("local.steps", "local.batch_size", "local.lr", "strategy.name")
LONGEST = 80


def shared_and_own(runs: Sequence[StoredRun]) -> tuple[dict[str, str], list[dict[str, str]]]:
    """A shared setting is left out if it is at its default. One that differs is given for every run."""
    notable = {key for run in runs for key in _not_at_default(run)}
    notable |= {*ALWAYS_SHOWN} if any(run.experiment.rounds for run in runs) else set()
    shared: dict[str, str] = {}
    own: list[dict[str, str]] = [{} for _ in runs]
    for key in dict.fromkeys(key for run in runs for key in run.settings if key != "seed"):
        values: list[Any] = []
        for run in runs:
            if run.settings.get(key) not in values:
                values.append(run.settings.get(key))
        texts = _texts(values, hidden=any(is_hidden(key, run.settings) for run in runs))
        if len(values) > 1:
            for settings, run in zip(own, runs, strict=True):
                settings[key] = texts[values.index(run.settings.get(key))]
        elif key in notable:
            shared[key] = texts[0]
    return shared, own


def subtitle(runs: Sequence[StoredRun]) -> str:
    """One line of what every run has in common."""
    phrases = []
    for run in runs:
        task, kind = shown(run.experiment.task.name), run.experiment.availability.kind
        availability = "" if kind == "always" else f"availability: {kind}"
        cohort = f"{run.cohort:,} a round" if run.experiment.rounds else "no training"
        phrases.append((task, f"{run.roster.size:,} clients", cohort, availability))
    return " · ".join(alike[0] for alike in zip(*phrases, strict=True) if alike[0] and len(set(alike)) == 1)


def _not_at_default(run: StoredRun) -> set[str]:
    changed = by_key(run.experiment.model_dump(exclude_defaults=True))
    at_default = by_key(run.experiment.to_dict()).keys() - changed
    return run.settings.keys() - at_default


def _texts(values: Sequence[Any], *, hidden: bool) -> list[str]:
    """A different text for each of these different values."""
    if hidden:
        texts = [shown(None) if value is None else HIDDEN for value in values]
    elif any(isinstance(value, list) for value in values):
        items = [
            [shown(item) for item in value] if type(value) is list else [shown(value)] for value in values
        ]
        texts = short_lists(items, LONGEST)
    else:
        texts = short_names([shown(value) for value in values], LONGEST)
    return [
        f"{text} #{texts[: place + 1].count(text)}" if texts.count(text) > 1 else text
        for place, text in enumerate(texts)
    ]
