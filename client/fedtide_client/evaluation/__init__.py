"""Measures a model on test data or on a client's held-out data."""
