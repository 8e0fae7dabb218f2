"""Federated learning on Flower that trains the right model when clients come and go."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedtide.api import run as run
    from fedtide.api import simulate as simulate
    from fedtide.comparison import compare as compare
    from fedtide.runtime.result import Result as Result
    from fedtide.runtime.result import load as load
    from fedtide.tasks.table import predict as predict
    from fedtide_client.task import SurveyedTask as SurveyedTask
    from fedtide_client.task import Task as Task
    from fedtide_proto.errors import DivergenceError as DivergenceError
    from fedtide_proto.errors import FedtideError as FedtideError
    from fedtide_proto.errors import InputError as InputError
    from fedtide_strategies.recipes import Recipe as Recipe
    from fedtide_strategies.round import Round as Round
    from fedtide_strategies.round import Stage as Stage
    from fedtide_strategies.stages.aggregation import Aggregation as Aggregation
    from fedtide_strategies.stages.selection import Selection as Selection
    from fedtide_strategies.stages.server_optimizer import ServerOptimizer as ServerOptimizer
    from fedtide_strategies.stages.weighting import Weighting as Weighting

# Imported on first use, so that `fedtide --help` does not wait for torch.
_HOMES = {
    "fedtide.api": ("run", "simulate"),
    "fedtide.comparison": ("compare",),
    "fedtide.runtime.result": ("Result", "load"),
    "fedtide.tasks.table": ("predict",),
    "fedtide_client.task": ("SurveyedTask", "Task"),
    "fedtide_proto.errors": ("DivergenceError", "FedtideError", "InputError"),
    "fedtide_strategies.round": ("Round", "Stage"),
    "fedtide_strategies.recipes": ("Recipe",),
    "fedtide_strategies.stages.aggregation": ("Aggregation",),
    "fedtide_strategies.stages.selection": ("Selection",),
    "fedtide_strategies.stages.server_optimizer": ("ServerOptimizer",),
    "fedtide_strategies.stages.weighting": ("Weighting",),
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    if name in ("flower", "report", "stages", "trace"):
        return import_module(f"fedtide.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'fedtide' has no attribute {name!r}")
