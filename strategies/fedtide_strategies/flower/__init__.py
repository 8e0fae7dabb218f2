"""Recipes as a Flower Strategy."""
