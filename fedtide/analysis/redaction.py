"""Hides passwords and local paths in reports, labels and messages, which users may share."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

HIDDEN = "(hidden)"

_SECRET_NUMBER = re.compile(r"pass(word|wd|code|phrase)|secret|(\b|_)(pin|pwd?|otp)(\b|_)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"pass|pw|secret|token|key|auth|cred|login|cookie|session|salt|sig(nature|\b)|dsn|conn|ur[il]",
    re.IGNORECASE,
)
_FILE = re.compile(r"(/[^/=@?;:]+)+")
_WORDS = re.compile(r"/?(\w{1,18}[./+-]{1,2}){0,20}\w{1,18}/?")
_OWN_KEYS = ("name", "selection", "weighting", "period", "screen")


def is_hidden(key: str, settings: Mapping[str, Any]) -> bool:
    """Whether a setting could be a secret: any URL, and any text that is an option of the user's own code."""
    value = settings.get(key)
    if not _is_own_option(key, settings):
        return any("://" in text for text in _texts(value))
    return bool(_SECRET_NUMBER.search(key)) or any(
        _SECRET_TEXT.search(key) or not _FILE.fullmatch(text) for text in _texts(value)
    )


def is_hidden_in_label(key: str, settings: Mapping[str, Any]) -> bool:
    """The same for a value of a grid. Short words such as "resnet-18" are there to name the runs."""
    named_secret = _SECRET_NUMBER.search(key) or _SECRET_TEXT.search(key)
    plain = all(_WORDS.fullmatch(text) or _FILE.fullmatch(text) for text in _texts(settings.get(key)))
    return is_hidden(key, settings) and bool(named_secret or not plain)


def without_secrets(text: str, settings: Mapping[str, Any]) -> str:
    """A message, without the settings that it may quote."""
    secrets = [own for key in settings if is_hidden_in_label(key, settings) for own in _texts(settings[key])]
    passwords = [found for secret in secrets for found in re.findall(r"://[^/:@]*:(.+)@", secret)]
    for secret in sorted(filter(None, secrets + passwords), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def shown(value: object) -> str:
    """A value that is not hidden, as text. A path is cut to its last part."""
    if isinstance(value, str):
        return Path(value).name if Path(value).is_absolute() else value
    if isinstance(value, list):
        return ", ".join(f"[{shown(item)}]" if isinstance(item, list) else shown(item) for item in value)
    if isinstance(value, dict):
        return ", ".join(f"{name}: {shown(item)}" for name, item in value.items())
    return "not set" if value is None else str(value).lower()


def _is_own_option(key: str, settings: Mapping[str, Any]) -> bool:
    table, _, name = key.partition(".")
    reserved = _OWN_KEYS if table == "strategy" else ("name",)
    return ":" in settings.get(f"{table}.name", "") and name not in reserved


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, list | tuple | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts(item)
