"""The parts that a recipe is made of."""
