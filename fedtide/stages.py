"""The built-in stages and the types behind them, for one's own recipes. See docs/how-to/own-method.md."""

from fedtide_strategies.recipes import RECIPES
from fedtide_strategies.round import Attribution, Need, Phase, Plan, Step
from fedtide_strategies.stages.aggregation import WeightedSum
from fedtide_strategies.stages.control_variates import ControlVariates, Proximal
from fedtide_strategies.stages.memory import LastUpdates
from fedtide_strategies.stages.screening import Screening
from fedtide_strategies.stages.selection import Balanced, Uniform
from fedtide_strategies.stages.server_optimizer import Adam, HeldWindow, Momentum, Window, Yogi
from fedtide_strategies.stages.weighting import InverseProbability, Mean, MeanGap, Share, Target

__all__ = [
    "RECIPES",
    "Adam",
    "Attribution",
    "Balanced",
    "ControlVariates",
    "HeldWindow",
    "InverseProbability",
    "LastUpdates",
    "Mean",
    "MeanGap",
    "Momentum",
    "Need",
    "Phase",
    "Plan",
    "Proximal",
    "Screening",
    "Share",
    "Step",
    "Target",
    "Uniform",
    "WeightedSum",
    "Window",
    "Yogi",
]
