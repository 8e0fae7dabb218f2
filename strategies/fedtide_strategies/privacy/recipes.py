"""What `auto` is under client-level privacy."""

from fedtide_strategies.recipes import Recipe
from fedtide_strategies.stages.selection import Balanced


def private_auto() -> Recipe:
    return Recipe(selection=Balanced(), period="auto", uses_schedule=False)
