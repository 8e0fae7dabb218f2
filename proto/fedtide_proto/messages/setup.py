"""The messages by which a client joins a run."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from flwr.app import ConfigRecord, RecordDict

from fedtide_proto.errors import MalformedError

SURVEY = "query.survey"
SETUP = "query.setup"

BAD_INPUT = 100
"""An error code beyond Flower's own: the client cannot use its data or settings."""
ADVISORY = "?"
"""Starts the key of a shared setting in which a site may differ on purpose."""


@dataclass(frozen=True)
class Setup:
    """What a client needs once, before it can train."""

    run: str
    """Differs with each start of a server, so that a client knows when to build its model anew."""
    seed: int
    threads: int
    engine: Literal["auto", "single"]
    shared: dict[str, Any]
    """The settings that decide a client's data, which its own experiment file must agree on."""
    layout: list[str]
    agreement: dict[str, Any] | None
    batch_size: int = 32
    """Of training. A client tries its model and sizes its evaluation batches by it."""
    evaluation_batch_size: int | None = None


def write_json(value: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"json": ConfigRecord({"text": json.dumps(value)})})


def read_json(content: RecordDict) -> dict[str, Any]:
    try:
        return dict(json.loads(str(content["json"]["text"])))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise MalformedError("the message holds no JSON object") from error
