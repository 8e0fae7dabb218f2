"""Handwritten digits, written as any Flower app is."""
