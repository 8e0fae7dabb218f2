"""The tables and keys of an experiment file, with their defaults and the rules between them."""

import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from unicodedata import normalize

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    model_validator,
)

from fedtide.experiment.local import Local, Warmup
from fedtide.experiment.section import (
    Chance,
    Count,
    Interval,
    NonNegative,
    Positive,
    Seconds,
    Section,
    Whole,
    Word,
    plain_word,
)
from fedtide_proto.errors import listing
from fedtide_proto.wire import limits

MOST_CLIENTS = 1_000_000
DEFAULT_STRATEGY = "auto"
FROM_PYTHON = "<given in Python>"


def valid_id(id: str) -> str:
    """The id in composed Unicode form, so that it is one id however its accents were typed."""
    id = normalize("NFC", id)
    if not 0 < len(id) <= limits.ID_LENGTH or not id.isprintable() or "," in id or id != id.strip():
        raise ValueError(
            f"an id has 1 to {limits.ID_LENGTH} printable characters, no comma and no outer spaces"
        )
    return id


AVAILABILITY_KEYS = {
    # kind: (required, optional)
    "always": ((), ()),
    "cycle": (("groups", "rounds_online"), ("offset",)),
    "bernoulli": (("probability",), ("groups",)),
    "markov": (("rounds_online", "rounds_offline"), ("groups",)),
    "trace": (("file", "round_seconds"), ()),
}
KEYS_OF_EVERY_KIND = ("kind", "lost", "join", "leave", "seconds")


class TaskSection(Section):
    """Every other key is an option of the task."""

    model_config = ConfigDict(extra="allow")

    name: str

    @property
    def is_partitioned(self) -> bool:
        """Whether it is a built-in task that deals one data set out over the roster."""
        return plain_word(self.name) in ("digits", "fashion-mnist", "cifar10")


class Clients(Section):
    count: Annotated[int, Field(ge=1, le=MOST_CLIENTS)] | None = None
    names: (
        Annotated[
            list[Annotated[str, AfterValidator(valid_id)]], Field(min_length=1, max_length=MOST_CLIENTS)
        ]
        | None
    ) = None
    per_round: Count | None = None
    """None stands for everybody, however the roster changes."""
    target: Annotated[Literal["uniform", "examples"] | list[NonNegative], Word] = "uniform"
    own_options: list[str] | None = None

    @cached_property
    def ids(self) -> list[str]:
        return self.names or [str(number) for number in range(self.count or 0)]

    @property
    def cohort(self) -> int:
        return self.per_round or len(self.ids)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        size = len(self.names) if self.names else self.count
        if size is None or self.count not in (None, size):
            raise ValueError("give either `count` or `names`")
        if twice := [name for name, times in Counter(self.names or ()).items() if times > 1]:
            raise ValueError(
                f"`names` has the duplicate {listing(twice)}; every client needs an id of its own"
            )
        if isinstance(self.target, list) and (len(self.target) != size or not sum(self.target) > 0):
            raise ValueError(f"`target` needs a weight for each of the {size} clients, and not all zero")
        return self


class Availability(Section):
    kind: Annotated[Literal["always", "cycle", "bernoulli", "markov", "trace"], Word] = "always"
    groups: Count | None = None
    rounds_online: Count | Interval | list[Interval] | None = None
    rounds_offline: Interval | list[Interval] | None = None
    offset: Annotated[Whole | Literal["random"], Word] | None = None
    probability: Chance | list[Chance] | None = None
    file: str | None = None
    round_seconds: Seconds | None = None
    lost: Annotated[float, Field(ge=0, lt=1)] = 0.0
    join: dict[str, Count] | None = None
    leave: dict[str, Count] | None = None
    seconds: Seconds | Annotated[list[Seconds], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        required, optional = AVAILABILITY_KEYS[self.kind]
        given = [key for key, value in self if value is not None and key not in KEYS_OF_EVERY_KIND]
        if stray := [key for key in given if key not in (*required, *optional)]:
            raise ValueError(
                f'kind = "{self.kind}" does not take {listing(stray)}; remove it or change `kind`'
            )
        if missing := [key for key in required if key not in given]:
            raise ValueError(f'kind = "{self.kind}" needs {listing(missing)}')
        if self.kind == "cycle":
            self.offset = self.offset or 0
            if not isinstance(self.rounds_online, int):
                raise ValueError("a cycle's rounds_online is one whole number")
        return self


class StrategySection(Section):
    """Every other key is a parameter of the recipe."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Word] = DEFAULT_STRATEGY
    selection: Annotated[str, Word] | None = None
    weighting: str | None = None
    period: Annotated[Count | Literal["auto"], Word] | None = None
    screen: bool | Annotated[float, Field(ge=2)] | None = None


class Server(Section):
    deadline: Seconds = 60.0
    start_with: Count | None = None
    patience: Annotated[float, Field(ge=0, le=10**8)] = 120.0
    round_seconds: Seconds | None = None
    over_select: Whole = 0
    min_replies: Count = 1
    late_updates: bool | None = None
    buffer: Count | None = None
    max_staleness: Count | None = None
    max_update_norm: Positive | None = None
    compression: bool | None = None
    checkpoint_every: Count | None = None
    memory_budget_gb: Positive = 4.0


class EvaluationSection(Section):
    every: Count | None = None
    batch_size: Count | None = None
    keep_best: str | None = None
    better: Annotated[Literal["lower", "higher"], Word] | None = None
    stop_after: Count | None = None
    average_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    sites: bool | None = None
    alone: bool | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None


class Probes(Section):
    """Having this table turns probe rounds on, unless `every` is 0."""

    every: Whole | None = None
    clients: Annotated[int, Field(ge=2, le=2000)] = 30
    examples: Annotated[int, Field(ge=8, le=10**7)] = 256
    deadline: Seconds | None = None


class Privacy(Section):
    unit: Annotated[Literal["client", "example"] | None, Word] = None
    epsilon: Annotated[float, Field(ge=1e-3, le=1e15)] | None = None
    delta: Annotated[float, Field(ge=1e-30, lt=1)] | None = None
    clip: Annotated[Annotated[float, Field(ge=1e-12, le=1e12)] | Literal["auto"], Word] | None = None
    rounds: Count | None = None
    turns: Count | None = None
    separation: Count | None = None
    disclose: list[Annotated[Literal["counts", "evaluations", "summaries", "descriptions"], Word]] | None = (
        None
    )
    accounts: str | None = None
    secure_aggregation: bool = False
    min_cohort: Annotated[int, Field(ge=2, le=limits.SECURE_COHORT)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        required, optional = ("epsilon", "delta", "clip"), ("rounds", "turns", "separation")
        if self.unit == "client":
            self.clip = self.clip or "auto"
        if self.unit == "example" and self.clip == "auto":
            raise ValueError('unit = "example" needs a number for `clip`, such as 1.0')
        if self.unit and (missing := [key for key in required if getattr(self, key) is None]):
            raise ValueError(f'unit = "{self.unit}" needs {listing(missing)}')
        if not self.unit and (stray := [key for key in (*required, *optional) if getattr(self, key)]):
            raise ValueError(f'{listing(stray)} would protect nothing; add unit = "client" or "example"')
        if self.unit == "example" and self.separation:
            raise ValueError('unit = "example" does not take `separation`; remove it')
        if self.disclose and not (self.unit or self.secure_aggregation):
            raise ValueError("`disclose` needs a unit or secure_aggregation = true")
        if self.min_cohort and not self.secure_aggregation:
            raise ValueError("`min_cohort` needs secure_aggregation = true")
        if self.secure_aggregation:
            self.min_cohort = self.min_cohort or 3  # Of two clients, each could work out the other's update.
        return self


class Compare(Section):
    """What `fedtide compare` runs when its command line does not say."""

    seeds: Count = 1
    grid: dict[str, Any] = Field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)


class StudySection(Section):
    """What is offered to sites beside the settings and the task's code."""

    description: Annotated[str, Field(max_length=10_000)] | None = None
    files: list[str] | None = None


class Experiment(Section):
    rounds: Whole
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    time_limit: Seconds | None = None
    start_from: str | None = None
    save_frozen: bool | None = None
    task: TaskSection
    clients: Clients
    availability: Availability = Field(default_factory=Availability)
    local: Local = Field(default_factory=Local)
    warmup: Warmup = Field(default_factory=Warmup)
    strategy: StrategySection = Field(default_factory=StrategySection)
    server: Server = Field(default_factory=Server)
    evaluation: EvaluationSection = Field(default_factory=EvaluationSection)
    probes: Probes | None = None
    privacy: Privacy | None = None
    study: StudySection | None = None
    compare: Compare | None = None

    _option_folders: dict[str, Path] = PrivateAttr(default_factory=dict)
    """What each task option is relative to, should it turn out to be a path. "" stands for the defaults."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        size, server = len(self.clients.ids), self.server
        for key, value, most, what in (
            ("availability.groups", self.availability.groups, size, "clients"),
            ("server.start_with", server.start_with, size, "clients"),
            ("server.min_replies", server.min_replies, self.clients.cohort, "clients.per_round"),
            ("server.buffer", server.buffer, self.clients.cohort, "clients.per_round"),
            ("server.min_replies", server.min_replies, server.buffer or size, "of server.buffer"),
        ):
            if value and value > most:
                raise ValueError(f"{key} = {value} is above the {most} {what}; lower it")
        if server.buffer and (server.over_select or server.late_updates is False):
            key = "over_select" if server.over_select else "late_updates"
            raise ValueError(f"with server.buffer no update is thrown away; remove server.{key}")
        if not (self.rounds or self.start_from or self.describes):
            raise ValueError(
                "rounds = 0 trains nothing, so it needs a table task to describe, or start_from with a model "
                "to evaluate"
            )
        self.evaluation.every = self.evaluation.every or -(-self.rounds // 50) or 1
        if self.probes and self.probes.every is None:
            self.probes.every = -(-self.rounds // 10)
        return self

    @property
    def describes(self) -> bool:
        """Whether the sites of a table run send their statistics for description.json."""
        wanted = (self.task.model_extra or {}).get("describe")
        return plain_word(self.task.name) == "table" and (not self.rounds if wanted is None else bool(wanted))

    def option_folder(self, key: str) -> Path:
        return self._option_folders.get(key) or self._option_folders.get("", Path())

    @property
    def may_hold_secrets(self) -> bool:
        """Any text for the user's own code could be a password. Built-in code takes one only inside a URL."""
        for table in self.task, self.strategy:
            options = json.dumps(list((table.model_extra or {}).values()), default=str)
            has_text, is_own_code = '"' in options, ":" in table.name
            if "://" in options or (has_text and is_own_code):
                return True
        return False

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
