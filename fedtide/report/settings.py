"""The experiments' settings as a reader needs them: what the runs share, and what sets each apart."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from fedtide.experiment.schema import Experiment


def described(experiments: Sequence[Experiment]) -> tuple[dict[str, str], list[dict[str, str]]]:
    every = [_settings(experiment) for experiment in experiments]
    shared = {key: value for key, value in every[0].items() if all(own.get(key) == value for own in every)}
    return shared, [{key: value for key, value in own.items() if key not in shared} for own in every]


def lead(experiments: Sequence[Experiment]) -> str:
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
    """Those that are not at their defaults, and those that always matter."""
    tables = experiment.model_dump(mode="json", exclude_defaults=True, exclude={"seed"})
    tables["local"] = experiment.local.model_dump(include={"steps", "batch_size", "lr"}) | tables.get(
        "local", {}
    )
    tables["strategy"] = {"name": experiment.strategy.name} | tables.get("strategy", {})
    flat: dict[str, object] = {}
    for name, table in tables.items():
        flat |= (
            {f"{name}.{key}": value for key, value in table.items()}
            if isinstance(table, dict)
            else {name: table}
        )
    return {key: _text(value) for key, value in flat.items()}


def _text(value: object) -> str:
    # A report gets passed on, and the folders of its author's machine should not go with it.
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    if isinstance(value, list):
        return shorten(", ".join(map(_text, value[:50])), 80, placeholder=" …")
    return str(value)
