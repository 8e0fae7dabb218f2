"""What observes a live run: Prometheus, TensorBoard and the status file."""
