"""site.toml: where the server is, the site's own values, and what may run without asking."""

import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from fedtide.experiment.schema import Privacy
from fedtide.experiment.section import Count, Section, Word
from fedtide.experiment.study import Study
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address

SITE_FILE = "site.toml"
TEMPLATE = """\
# A site that is serving takes up changes to this file at once.
server = {server}

# This site's own values, for each task that has such an option. Paths are relative to this file.
# [task]
# data = "patients.csv"

# Built-in tasks that run without asking, within these limits. Any other study waits for your answer.
# [policy]
# tasks = ["table"]
# min_batch_size = 16

# The least that this site accepts, whoever approves a study. The keys are those of an experiment.
# [privacy]
# secure_aggregation = true
"""


class Policy(Section):
    tasks: list[Annotated[Literal["table", "digits", "fashion-mnist", "cifar10"], Word]] = Field(
        default_factory=list
    )
    min_batch_size: Count = 16
    min_rows: Count = 5
    max_rounds: Count | None = None

    def objections(self, study: Study, own: Collection[str]) -> list[str]:
        """Why a study needs the owner's answer, if it does. `own` has the keys of the site's [task]."""
        experiment = study.experiment
        if experiment.task.name not in self.tasks or study.files:
            return ["it brings code" if study.files else f"policy.tasks lacks {experiment.task.name}"]
        sizes = experiment.local.batch_size, experiment.warmup.batch_size
        smallest = min((size for size in sizes if isinstance(size, int)), default=self.min_batch_size)
        rows = (experiment.task.model_extra or {}).get("min_rows", 5)
        limits = {
            f"its batches of {smallest} are below policy.min_batch_size = {self.min_batch_size}": (
                smallest < self.min_batch_size
            ),
            f"its task.min_rows = {rows} is below policy.min_rows = {self.min_rows}": (
                experiment.task.name == "table" and not (isinstance(rows, int) and rows >= self.min_rows)
            ),
            f"its {experiment.rounds:,} rounds are above policy.max_rounds = {self.max_rounds}": (
                experiment.rounds > (self.max_rounds or experiment.rounds)
            ),
            "it chooses its target, which the site's task.features does not limit": (
                experiment.task.name == "table" and "features" in own and "target" not in own
            ),
            "its probes send gradients": experiment.probes and experiment.probes.every,
        }
        return [objection for objection, holds in limits.items() if holds]


class SiteSettings(Section):
    server: str
    task: dict[str, Any] = Field(default_factory=dict)
    policy: Policy = Field(default_factory=Policy)
    privacy: Privacy | None = None

    @field_validator("privacy", mode="before")
    @classmethod
    def _with_any_clip(cls, table: Any) -> Any:
        """The study's applies."""
        return {"clip": 1.0} | table if isinstance(table, dict) and "unit" in table else table

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / SITE_FILE
        try:
            settings = cls.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
            Address.parse(settings.server)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{folder} has no {SITE_FILE}. `fedtide site init` makes a site.") from None
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Run this as its owner.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. Text needs quotes.") from None
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error, cls)}") from None
        except InputError as error:
            raise InputError(f"{path}: server = {error}") from None
        if "name" in settings.task:
            raise InputError(f"{path}: each study names its own task. Remove task.name.")
        return settings
