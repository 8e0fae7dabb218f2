"""The built-in stages and the types behind them, for recipes of one's own. docs/strategies.md lists them."""

__all__ = [
    *(
        "Need",
        "Phase",
        "Plan",
        "Step",
        "Balanced",
        "Uniform",
        "InverseProbability",
        "Mean",
        "MeanGap",
        "Share",
    ),
    *("Target", "LastUpdates", "WeightedSum", "ControlVariates", "Proximal", "HeldWindow", "Window"),
]
