"""The experiments' settings as a reader needs them: what the runs share, and what sets each apart."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from fedtide.experiment.schema import Experiment


def shared_and_own(experiments: Sequence[Experiment]) -> tuple[dict[str, str], list[dict[str, str]]]:
    every = [_settings(experiment) for experiment in experiments]
    shared = {key: value for key, value in every[0].items() if all(own.get(key) == value for own in every)}
    return shared, [{key: value for key, value in own.items() if key not in shared} for own in every]


def subtitle(experiments: Sequence[Experiment]) -> str:
    """One line of what every run has in common."""
    phrases = [
        (
            _text(own.task.name),
            f"{len(own.clients.ids):,} clients",
            f"{own.clients.cohort:,} a round",
            "" if own.availability.kind == "always" else f"availability: {own.availability.kind}",
        )
        for own in experiments
    ]
    return " · ".join(alike[0] for alike in zip(*phrases, strict=True) if alike[0] and len(set(alike)) == 1)


def _settings(experiment: Experiment) -> dict[str, str]:
    """The settings that are not at their defaults, and a few that always matter."""
    always = experiment.model_dump(include={"local": {"steps", "batch_size", "lr"}, "strategy": {"name"}})
    tables = experiment.model_dump(mode="json", exclude_defaults=True, exclude={"seed"})
    tables |= {name: table | tables.get(name, {}) for name, table in always.items()}
    settings: dict[str, str] = {}
    for name, table in tables.items():
        if isinstance(table, dict):
            settings |= {f"{name}.{key}": _text(value) for key, value in table.items()}
        else:
            settings[name] = _text(table)
    return settings


def _text(value: object) -> str:
    # A report gets shared, so it must not show the folders of its author's machine.
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    if isinstance(value, list):
        return shorten(", ".join(map(_text, value[:50])), 80, placeholder=" …")
    return str(value)
