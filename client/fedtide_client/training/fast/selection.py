"""Chooses a client's engine from the model, the loss and the signature of that client's batches."""

import logging
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from fedtide_client.data.batches import BatchSampler
from fedtide_client.data.nested import tensors_in
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.fast.accelerated import accelerated_engine
from fedtide_client.training.fast.stacked import StackedEngine
from fedtide_client.training.fast.tracer import Signature, is_dense
from fedtide_client.training.reference import REFERENCE, Engine
from fedtide_proto.messages.training import LocalWork

log = logging.getLogger(__name__)


class EngineSelector:
    """Traces the model once for each signature. Clients with equal signatures share an engine."""

    def __init__(self, model: LocalModel, *, stack: bool) -> None:
        self._model, self._stack = model, stack
        self._stacked = cache(self._build_stacked)
        self._unstacked = cache(partial(accelerated_engine, model))

    def choose(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        """Choose as if all the client's examples had the shape of its first one."""
        if work.precision != "float32":
            return REFERENCE
        sampler = replace(sampler, round=0)
        with Attempt(any_error=True) as reading:  # If the data is at fault, the reference loop reports it.
            batch = self._model.to_device(sampler.read(np.zeros(2, np.int64), "form"))
        if reading.error:
            log.debug("The reference loop trains client %r: %r", sampler.client, reading.error)
            return REFERENCE
        rows = (
            min(sampler.examples.count, sampler.chunk_size) if work.batch_size == "full" else work.batch_size
        )
        stackable = work.batch_size != "full" and work.accumulate == 1 and all(map(is_dense, batch))
        if stackable and not isinstance(sampler.examples.data, DataLoader):
            signature = tuple((torch.Size([rows, *part.shape[1:]]), part.dtype) for part in batch)
            if engine := self._stacked(signature):
                return engine
        return self._unstacked(rows, max(map(_positions, tensors_in(batch[0])), default=1))

    def _build_stacked(self, signature: Signature) -> Engine | None:
        with Attempt() as tracing:  # It also fails on a version of torch that lacks a private attribute.
            engine = StackedEngine(self._model, signature, stack=self._stack)
        if tracing.error:
            log.debug("This model is not stacked, as it cannot be traced: %r", tracing.error)
        return None if tracing.error or not engine.block_size else engine


def _positions(inputs: Tensor) -> int:
    """The length of a batch of tokens, or of sequences of vectors."""
    return inputs.shape[1] if inputs.ndim == 2 + inputs.is_floating_point() else 1
