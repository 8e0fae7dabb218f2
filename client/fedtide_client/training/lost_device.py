"""Names the client whose training has left a GPU unusable."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

from fedtide_client.errors import Attempt, DeviceError, is_lost
from fedtide_client.model.local_model import LocalModel, ModelConfig
from fedtide_client.seeding import CPU
from fedtide_client.training.reference import REFERENCE, Assignment
from fedtide_proto.errors import listing
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.model_layout import ModelState


def raise_if_lost(
    error: Exception, config: ModelConfig, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
) -> None:
    """`error` came from training these clients together. Every later client would fail as they did."""
    if not is_lost(config.chosen_device, error):
        return
    names = [client.sampler.client for client in clients]
    # Only small models are stacked, so the CPU soon shows whose fault it was.
    if len(clients) > 1 and (fault := _fault_on_the_cpu(config, state, work, clients)):
        names, error = [fault[0]], fault[1]
    raise DeviceError.during(f"Training client {listing(names)}", error) from error


def _fault_on_the_cpu(
    config: ModelConfig, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
) -> tuple[str, Exception] | None:
    config = copy(config)
    config.chosen_device = CPU
    with suppress(RuntimeError):  # The task's code or its data may be on the lost device.
        model = LocalModel(config, clients[0].sampler.examples)
        for client in clients:
            with Attempt(any_error=True) as training:
                REFERENCE.train(model, state, work, [client])
            if training.error:
                return client.sampler.client, training.error
    return None
