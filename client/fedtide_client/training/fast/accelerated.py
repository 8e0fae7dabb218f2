"""Trains and evaluates any model of some size through its own `forward`, with faster kernels."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fedtide_client.errors import Attempt
from fedtide_client.model.built import Watching
from fedtide_client.model.local_model import LocalModel
from fedtide_client.seeding import seeded
from fedtide_client.training.fast.kernels import Kernels
from fedtide_client.training.fast.products import fast_products, gains_from_products
from fedtide_client.training.reference import REFERENCE, Assignment, Engine, train_client
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState


class AcceleratedEngine(Engine):
    name = "accelerated"

    def __init__(self, *, convolutions: bool, products: bool) -> None:
        self._convolutions, self._products = convolutions, products

    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        [client] = clients

        def objective(inputs: Any, targets: Any, watcher: Watching) -> Tensor:
            with Kernels() if self._convolutions else nullcontext():
                return model.objective(inputs, targets, watcher)

        with seeded(client.sampler.seed_for("training"), model.device), fast_products(self._products):
            return [train_client(model, objective, state, work, client, may_write=True)]


def accelerated_engine(model: LocalModel, rows: int, positions: int) -> Engine:
    """It is the reference loop if the model would gain nothing."""
    if _is_compiled(model):
        return REFERENCE
    convolutions, products = gains_from_kernels(model), gains_from_products(model, rows, positions)
    return (
        AcceleratedEngine(convolutions=convolutions, products=products)
        if convolutions or products
        else REFERENCE
    )


def gains_from_kernels(model: LocalModel) -> bool:
    plain = model.device.type == "cpu" and model.input_dtype == torch.float32
    return plain and model.is_convolutional and not _is_compiled(model)


def _is_compiled(model: LocalModel) -> bool:
    parts = model.module.modules()
    return any(getattr(part, "_compiled_call_impl", None) or hasattr(part, "_orig_mod") for part in parts)


def accelerated_forward(model: LocalModel, inputs: Any, targets: Any) -> Any:
    """For evaluation. It calls `forward` as it is on a batch for which the kernels fail."""
    with Attempt(), Kernels():
        return model.forward(inputs, targets)
    return model.forward(inputs, targets)
