"""Opens what a task returns as data, and reads batches from it."""
