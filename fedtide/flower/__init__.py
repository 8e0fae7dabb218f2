"""Fedtide with existing Flower fleets and apps. docs/how-to/flower.md shows the three ways."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedtide.flower.hosting import join as join
    from fedtide.flower.hosting import listen as listen
    from fedtide.flower.hosting import serve as serve
    from fedtide.flower.strategy import Strategy as Strategy
    from fedtide.flower.superlink import experiment_server as experiment_server
    from fedtide.flower.supernode import experiment_client as experiment_client

# A SuperNode starts a process for every message, so it should import only what it needs.
_MODULES = {
    "Strategy": "strategy",
    "experiment_client": "supernode",
    "experiment_server": "superlink",
    "join": "hosting",
    "listen": "hosting",
    "serve": "hosting",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
