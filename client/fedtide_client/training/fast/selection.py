"""Chooses a client's engine from the model, the loss and the signature of that client's batches."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch.utils.data import DataLoader

from fedtide_client.data.batches import BatchSampler
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.fast.accelerated import accelerated_engine
from fedtide_client.training.fast.stacked import StackedEngine
from fedtide_client.training.fast.tracer import Signature, signature_of
from fedtide_client.training.reference import REFERENCE, Engine
from fedtide_proto.messages.training import LocalWork

log = logging.getLogger(__name__)


class EngineSelector:
    """Traces the model once for each signature. Clients with equal signatures share an engine."""

    def __init__(self, model: LocalModel, *, stack: bool) -> None:
        self._model, self._stack = model, stack
        self._engine_for = cache(self._build_engine)
        self._unstacked = accelerated_engine(model)

    def choose(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        """Choose as if all the client's examples had the shape of its first one."""
        if work.precision != "float32":
            return REFERENCE
        if work.batch_size == "full" or work.accumulate > 1 or isinstance(sampler.examples.data, DataLoader):
            return self._unstacked
        sampler = replace(sampler, round=0)
        with Attempt(any_error=True) as reading:  # If the data is at fault, the reference loop reports it.
            parts = signature_of(*self._model.to_device(sampler.read(np.zeros(2, np.int64), "form")))
        if reading.error:
            log.debug("Client %r is not stacked: %r", sampler.client, reading.error)
            return self._unstacked
        return self._engine_for(tuple((torch.Size([work.batch_size, *s[1:]]), dtype) for s, dtype in parts))

    def _build_engine(self, signature: Signature) -> Engine:
        with Attempt() as tracing:  # It also fails on a version of torch that lacks a private attribute.
            engine = StackedEngine(self._model, signature, stack=self._stack)
        if tracing.error:
            log.debug("This model is not stacked, as it cannot be traced: %r", tracing.error)
            return self._unstacked
        return engine if engine.block_size else self._unstacked
