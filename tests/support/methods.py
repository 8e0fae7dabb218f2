"""Every strategy with the keys that it requires."""

from fedtide_strategies.recipes import RECIPES

_KEYS = {
    "amplified": {"amplification": 2.0},
    "amplified-scaffold": {"amplification": 1.5},
    "fedprox": {"mu": 0.5},
    "fedau": {"cutoff": 5},
    "fedstale": {"beta": 0.5},
    "trimmed-mean": {"attackers": 1},
    "krum": {"attackers": 0},
}
METHODS = {name: {"name": name, **_KEYS.get(name, {})} for name in RECIPES}
METHODS["auto with attackers"] = {"name": "auto", "attackers": 1}
ROBUST = "median", "trimmed-mean", "krum", "auto with attackers"
"""These do not settle at the target-weighted mean."""
