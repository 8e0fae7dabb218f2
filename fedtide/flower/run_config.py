"""The run config of an app that runs an experiment: the options of `fedtide server`, as Flower has them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from fedtide.experiment.loading import flatten, parse_settings
from fedtide.experiment.section import NonNegative, Section
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import MismatchError

# A run config has no lists, so settings share one text. A key inside braces belongs to an inline table.
_BETWEEN_SETTINGS = re.compile(r"[;,\s]+(?=[\w.-]+\s*=(?![^{]*}))")


class RunConfig(Section):
    experiment: str = "experiment.toml"
    set: str = ""
    out: str = ""
    resume: bool = False
    device: str = "auto"
    metrics: str | int = ""
    linger: NonNegative = 20.0

    @classmethod
    def read(cls, values: Mapping[str, object]) -> Self:
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            raise MismatchError(f"The run config: {explain(error, cls)}") from None
        # Flower's bundle is the one way for code to reach a node, and the one that a site can have signed.
        if {"task", "task.name"} & flatten(parse_settings(config.settings)).keys():
            raise MismatchError("The run config cannot set task.name. Set it in the app's experiment file.")
        return config

    @property
    def settings(self) -> list[str]:
        return [setting for setting in _BETWEEN_SETTINGS.split(self.set.strip("; ")) if setting]

    def file_in(self, app: Path) -> Path:
        path = (app / self.experiment).resolve()
        if not (path.is_relative_to(app.resolve()) and path.is_file()):
            raise MismatchError(
                f"The app has no file {self.experiment!r}. Put the experiment in the app's folder, and give "
                "the run config's `experiment` its path from there."
            )
        return path
