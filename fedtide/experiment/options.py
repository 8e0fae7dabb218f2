"""Checks the keys of [task] and [strategy] against the signature of the function that takes them."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from fedtide.experiment import code
from fedtide.experiment.paths import located
from fedtide.experiment.schema import DEFAULT_STRATEGY, FROM_PYTHON, StrategySection
from fedtide.experiment.section import plain_word
from fedtide.experiment.validation_errors import explain
from fedtide_proto.errors import InputError, suggestion
from fedtide_strategies.recipes import RECIPES

_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)


def find_recipe(name: str, folder: Path | None = None) -> Callable[..., object]:
    """The function that makes a built-in recipe, or a user's. A file is relative to `folder`."""
    if name not in RECIPES and ":" not in name:
        raise InputError(
            f'Unknown strategy {name!r}. {suggestion(name, RECIPES)} For your own, write "method.py:name".'
        )
    return RECIPES.get(name) or code.find(name, "strategy.name", folder)


def strategy_keys(name: str, folder: Path | None = None) -> set[str]:
    """The keys that carry over when a file's strategy is replaced by this one."""
    own = {} if name == FROM_PYTHON else named_parameters(find_recipe(name, folder))
    # The default chooses for itself, so a selection or period that was meant for another method is dropped.
    return {"name", "screen", *own} if name == DEFAULT_STRATEGY else {*StrategySection.model_fields, *own}


def named_parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)}


def bind(
    function: Callable[..., object],
    given: Mapping[str, Any],
    table: str,
    owner: str,
    *,
    supplied: tuple[str, ...] = (),
    also_known: tuple[str, ...] = (),
    folder_of: Callable[[str], Path] = lambda key: Path(),
) -> dict[str, Any]:
    """The given options, checked by annotation, and the defaults of the rest. The caller adds `supplied`."""
    parameters = {name: p for name, p in named_parameters(function).items() if name not in supplied}
    takes_any = any(p.kind == p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
    for key in given:
        if key in supplied or not (key in parameters or takes_any):
            known = [*parameters, *also_known]
            raise InputError(f"Unknown key '{table}.{key}' for {owner}. {suggestion(key, known or ['name'])}")
    try:
        hints = get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # Annotations that exist only for a type checker.
        hints = {}
    options = {key: located(key, value, folder_of(key)) for key, value in given.items()}
    for name, parameter in parameters.items():
        if name not in given and parameter.default is parameter.empty:
            raise InputError(f"{table}.{name} is missing, and {owner} needs it. Add it under [{table}].")
        # A default that has been through a file is the default still, though a tuple has become a list.
        if name in given and repr(given[name]) != repr(as_written(parameter.default)):
            value = _checked(given[name], hints.get(name, Any), f"{table}.{name}")
        else:
            value = parameter.default
        options[name] = located(name, value, folder_of(name))
    return options


def as_written(value: object) -> Any:
    """A value as an experiment file holds it, or None if it cannot: a function, say."""
    try:
        plain = to_jsonable_python(value)
    except PydanticSerializationError:
        return None
    return None if _holds_none(plain) else plain


def _holds_none(value: object) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_holds_none, inner))


def _checked(value: Any, annotation: Any, key: str) -> Any:
    # A list around it, because a config may not be given for a model or a dataclass itself.
    adapter = TypeAdapter(list[annotation], config=_CONFIG)
    try:
        checked = adapter.validate_python([value])[0]
    except ValidationError as error:
        if plain_word(value) != value and any(detail["type"] == "literal_error" for detail in error.errors()):
            return _checked(plain_word(value), annotation, key)
        raise InputError(explain(error, key=key)) from None
    if isinstance(value, bool) and not isinstance(checked, bool):
        raise InputError(f"{key} has {str(value).lower()}, but should be a number.")
    return checked
