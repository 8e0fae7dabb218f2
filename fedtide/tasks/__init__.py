"""The tasks that come with Fedtide."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, get_type_hints

_Options = TypeVar("_Options")
_Task = TypeVar("_Task")


def with_keys_of(options: type[_Options]) -> Callable[[Callable[[_Options], _Task]], Callable[..., _Task]]:
    """Make a function of one dataclass take its fields, which an experiment sees as the keys of [task]."""

    def decorate(make: Callable[[_Options], _Task]) -> Callable[..., _Task]:
        @wraps(options, assigned=[], updated=[])
        def make_task(**given: Any) -> _Task:
            return make(options(**given))

        make_task.__annotations__ = get_type_hints(options, include_extras=True)
        return make_task

    return decorate
