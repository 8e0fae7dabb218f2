"""Puts a site's personal tensors into the model before it is used, and takes them out of the update."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from flwr.app import RecordDict
from torch import Tensor

from fedtide_client.model.built import build_model
from fedtide_client.model.module_state import read_tensors
from fedtide_client.task import Task
from fedtide_client.training.trainer import Trainer
from fedtide_proto.errors import MismatchError, listing
from fedtide_proto.messages import training
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import Layout, ModelState

PERSONAL = "personal"
"""The record that holds them, in requests and replies that are inside a site."""

Tensors = Mapping[str, Tensor]


def check_kept(layout: Layout, patterns: Sequence[str]) -> None:
    """Refuse a server that asks for a tensor which the site's own experiment keeps."""
    if wanted := {*layout.keeping(patterns).personal} - {*layout.personal}:
        raise MismatchError(
            f"It keeps {listing(sorted(spec.names[0] for spec in wanted))} to itself, and the server asks "
            "for that. Give both the same local.personal."
        )


def initial_values(layout: Layout, frozen: Tensors, task: Task, seed: int) -> dict[str, Tensor]:
    """The server's `frozen` tensors are empty if they are those that the task builds."""
    source = frozen or (read_tensors(build_model(task, seed)) if layout.personal else {})
    return {spec.names[0]: source[spec.names[0]].to("cpu", copy=True) for spec in layout.personal}


class PersonalLayers:
    """The trainer sees the whole layout, so every engine and DP-SGD treat these tensors like the others."""

    def __init__(self, layout: Layout, initial: Tensors) -> None:
        self._layout, self.initial = layout, initial

    def whole(self, shared: ModelState, request: RecordDict) -> ModelState:
        """The model of the site whose request this is."""
        return self._layout.join(shared, self._in(request))

    def train(
        self,
        trainer: Trainer,
        sent: ModelState,
        work: LocalWork,
        clients: Sequence[str],
        requests: Sequence[RecordDict],
    ) -> list[tuple[Update | Exception, Tensors]]:
        """Each client's update of the shared tensors, and the personal ones that it now has."""
        shifts = [training.read_tensors(own, "shift")["shift"] for own in requests if "shift" in own]
        if not self.initial:
            return [(result, {}) for result in trainer.train(sent, work, clients, shifts or None)]
        zeros = {name: torch.zeros_like(tensor) for name, tensor in self.initial.items()}
        results: list[tuple[Update | Exception, Tensors]] = []
        for place, (client, request) in enumerate(zip(clients, requests, strict=True)):
            state = self.whole(sent, request)
            shift = shifts and [self._layout.join(sent._replace(parameters=shifts[place]), zeros).parameters]
            [result] = trainer.train(state, work, [client], shift or None)
            results.append((result, {}) if isinstance(result, Exception) else self._split(result, state))
        return results

    def _split(self, update: Update, before: ModelState) -> tuple[Update, Tensors]:
        layout, buffers = self._layout, (update.float_buffers, update.int_buffers)
        (delta, floats, integers), _ = layout.split(ModelState(update.delta, *buffers))
        _, personal = layout.split(ModelState(before.parameters + update.delta, *buffers))
        # The server can reject an update that diverged, but nobody could repair what the site keeps.
        kept = personal if update.delta.isfinite().all() and not _has_new_nan(buffers[0], before) else {}
        return replace(update, delta=delta, float_buffers=floats, int_buffers=integers), {
            name: tensor.clone() for name, tensor in kept.items()
        }

    def _in(self, request: RecordDict) -> Tensors:
        """What came from an earlier run may not fit this one."""
        kept = training.read_tensors(request, PERSONAL) if PERSONAL in request else {}
        return {
            name: kept[name] if name in kept and kept[name].shape == first.shape else first
            for name, first in self.initial.items()
        }


def _has_new_nan(buffers: Tensor, before: ModelState) -> bool:
    return bool((~buffers.isfinite() & before.float_buffers.isfinite()).any())
