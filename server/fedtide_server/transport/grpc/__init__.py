"""Fedtide's own Grid, with one gRPC stream for each client process."""
