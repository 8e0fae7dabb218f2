"""Builds a task's model, and moves the server's state into it and out of it."""
