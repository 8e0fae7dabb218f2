"""Probe rounds, which measure the constants of the convergence bounds."""
