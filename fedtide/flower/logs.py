"""Fedtide's log lines among Flower's, which `flwr run --stream` shows."""

import logging


def show_logs() -> None:
    """Send Fedtide's log to Flower's handlers, unless the program has set up logging itself."""
    log = logging.getLogger("fedtide")
    if not log.hasHandlers():
        log.handlers = list(logging.getLogger("flwr").handlers)
        log.setLevel(logging.INFO)
