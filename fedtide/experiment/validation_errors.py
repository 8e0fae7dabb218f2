"""Pydantic's findings as sentences that name the key, the cause and the remedy."""

from collections import defaultdict
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedtide_proto.errors import suggestion

_MOST = 5


def explain(error: ValidationError, model: type[BaseModel] | None = None, key: str = "") -> str:
    """`model` is what was validated; or else one value was, and `key` is its name."""
    by_key: dict[str, list[ErrorDetails]] = defaultdict(list)
    known = list(keys_of(model)) if model else []
    # A misspelt key also shows up as a missing one, which is no help.
    found = [detail for detail in error.errors() if detail["type"] == "extra_forbidden"] or error.errors()
    for detail in found:
        by_key[key or _key(detail, known)].append(detail)
    return "\n".join(_sentence(name, details, known) for name, details in list(by_key.items())[:_MOST])


def keys_of(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += keys_of(kind, f"{prefix}{name}.")
    return keys


def _key(detail: ErrorDetails, known: list[str]) -> str:
    """The location without the union members and list positions that pydantic adds to it."""
    parts = [str(part) for part in detail["loc"]]
    while detail["type"] != "extra_forbidden" and parts and ".".join(parts) not in known:
        parts.pop()
    return ".".join(parts)


def _sentence(key: str, details: list[ErrorDetails], known: list[str]) -> str:
    match details[0]["type"]:
        case "extra_forbidden":
            return f"Unknown key {key!r}. {_nearest(key, known)}"
        case "missing":
            return f"{key} is missing. Add it."
        case "sequence_str":
            return f"{key} must be a list, as in [{details[0]['input']!r:.80}]."
        case "model_type":
            return f"{key} must be a table: put its keys under [{key}]."
        case "value_error":
            return f"{f'In {key}: ' if key else ''}{details[0]['msg'].removeprefix('Value error, ')}."
    # For a union, prefer the errors of members whose type matched, as those are about the value.
    specific = [detail for detail in details if not detail["type"].endswith("_type")] or details
    value = specific[0]["input"]
    expected = [
        detail["msg"].removeprefix("Input should be ") for detail in specific if detail["input"] == value
    ]
    choices = " or ".join(dict.fromkeys(expected or [specific[0]["msg"]]))
    return f"{key} has {value!r:.80}, but should be {choices}."


def _nearest(key: str, known: list[str]) -> str:
    table, _, name = key.rpartition(".")
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == table]
    elsewhere = [other for other in known if other.rpartition(".")[2] == name]
    if elsewhere and f"{name}s" not in siblings:
        return f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    return suggestion(name, siblings)
