"""Local training: from the server's model and a client's data to that client's update."""

from fedtide_client.training.model import build_model
from fedtide_client.training.trainer import Trainer

__all__ = ["Trainer", "build_model"]
