"""The messages by which a client joins a run."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flwr.app import ConfigRecord, RecordDict
from torch import Tensor

from fedtide_proto.errors import MalformedError, MismatchError
from fedtide_proto.messages.training import to_array

SURVEY = "query.survey"
SETUP = "query.setup"

CLIENT_ID = "client-id"
"""The key of `Context.node_config` that holds a node's roster id."""
BAD_INPUT = 100
"""An error code beyond Flower's own: the client cannot use its data or settings."""
OPTION = "option "
"""Starts the key of a shared setting that is an option of a user's task. Its value is JSON text, or None if a
site may have its own. It could be a password, so only a slow, salted hash of it travels."""
CODE = "code"
"""The shared setting that is a hash of the task's code, or None if a site may have its own."""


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
    compression: bool
    frozen: str
    """The `digest` of the frozen tensors. They are sent only to a client that answers that it needs them."""
    batch_size: int = 32
    """Of training. A client tries its model and sizes its evaluation batches by it."""
    evaluation_batch_size: int | None = None
    precision: str = "float32"
    """Of training, in which a client also evaluates."""
    privacy: dict[str, Any] = field(default_factory=dict)
    """The fields of `privacy.Terms`."""
    study: str = ""
    """The hash of the experiment and its code."""
    personal: list[str] = field(default_factory=list)
    """The key under which sites keep this run's personal layers, then those of the runs before it."""


def digest(frozen: Mapping[str, Tensor]) -> str:
    """A hash of the frozen tensors, or "" if there are none."""
    hash = hashlib.sha256()
    for name in sorted(frozen):
        array = to_array(frozen[name].contiguous())
        hash.update(f"{name} {array.dtype} {array.shape}".encode())
        hash.update(array.data)
    return hash.hexdigest() if frozen else ""


def seal(shared: Mapping[str, Any]) -> dict[str, Any]:
    """The server's shared settings as they travel."""
    salt = secrets.token_hex(16)
    return {"salt": salt} | {key: _sealed(key, value, salt) for key, value in shared.items()}


def check_shared(own: Mapping[str, Any], sealed: Mapping[str, Any]) -> None:
    """Refuse a client whose data would differ from what the server's experiment describes."""
    own_task = sealed.get(OPTION + "name", "") is None
    keys = own.keys() & sealed.keys() if own_task else own.keys() | sealed.keys()
    for key in sorted(keys - {"salt", CODE}):
        mine, theirs = own.get(key, ""), sealed.get(key, "")
        if not key.startswith(OPTION) and mine != theirs:
            raise MismatchError(
                f"Its experiment has {key} = {own.get(key)!r} and the server's has {sealed.get(key)!r}, "
                "so it would train on the wrong data. Give both the same file and the same --set."
            )
        if None not in (mine, theirs) and _sealed(key, mine, sealed["salt"]) != theirs:
            name = key.removeprefix(OPTION)
            raise MismatchError(
                f"Its task.{name} differs from the server's. Give both the same value. If sites differ in it "
                f'on purpose, add "{name}" to clients.own_options on the server.'
            )
    if sealed.get(CODE) not in (None, own.get(CODE)):
        raise MismatchError(
            "Its task's code differs from the server's. Give both the same files. If sites differ in it on "
            'purpose, add "code" to clients.own_options on the server.'
        )


def _sealed(key: str, value: Any, salt: str) -> Any:
    if value is None or not key.startswith(OPTION):
        return value
    return hashlib.scrypt(value.encode(), salt=(salt + key).encode(), n=2**13, r=8, p=1, dklen=16).hex()


def write_json(value: Mapping[str, Any]) -> RecordDict:
    return RecordDict({"json": ConfigRecord({"text": json.dumps(value)})})


def read_json(content: RecordDict) -> dict[str, Any]:
    try:
        return dict(json.loads(str(content["json"]["text"])))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise MalformedError("the message holds no JSON object") from error
