"""The round loop, the gRPC Grid, the run directory and the Prometheus metrics."""
