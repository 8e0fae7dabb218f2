"""Finds out by experiment what a user's model, loss or metric does."""
