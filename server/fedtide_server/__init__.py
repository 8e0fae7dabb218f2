"""The round loop, its jobs and exchanges, the transports, the run directory and the metrics."""
