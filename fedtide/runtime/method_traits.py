"""What a method does with the weights in the ledger. `run.json` records it for `fedtide diagnose`."""

from typing import Any

from fedtide_strategies.recipes import Recipe
from fedtide_strategies.stages.auto import BOOST, LARGEST_FRESH_SHARE, LARGEST_STEP, NOT_DRAWN, StandIns
from fedtide_strategies.stages.control_variates import ControlVariates
from fedtide_strategies.stages.memory import LastUpdates
from fedtide_strategies.stages.remembered_buffers import RememberedBuffers
from fedtide_strategies.stages.server_optimizer import HeldWindow, Window


def method_traits(recipe: Recipe) -> dict[str, Any]:
    """The keys are the fields of `Traits` in fedtide/analysis/participation/effective_weights.py."""
    traits: dict[str, Any] = {}
    for stage in recipe.stages.values():
        match stage:
            case StandIns():
                settings = {
                    "few_clients": stage.few_clients,
                    "copies": stage.most,
                    "not_drawn": NOT_DRAWN,
                    "largest_step": LARGEST_STEP,
                    "boost": BOOST,
                    "largest_fresh_share": LARGEST_FRESH_SHARE,
                }
                traits |= {"memory": 1.0, "stand_ins": settings}
            case LastUpdates():
                traits |= {"memory": stage.beta}
            case ControlVariates():
                traits |= {"memory": 1.0, "variates": True, "per_window": stage.per_window}
            case RememberedBuffers():
                traits |= {"remembers_buffers": True}
            case Window():
                traits |= {"amplification": stage.amplification, "holds": isinstance(stage, HeldWindow)}
    return traits
