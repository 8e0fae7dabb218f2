"""Starts and runs an experiment: simulated, as a server, or as a client."""
