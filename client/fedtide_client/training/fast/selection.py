"""Chooses a client's engine from the model, the loss and the signature of that client's batches."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from fedtide_client.data.batches import BatchSampler
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.fast.replayed import ReplayedEngine
from fedtide_client.training.fast.stacked import StackedEngine, find_mlp_layers, max_block_size
from fedtide_client.training.fast.tracer import RecordedCalls, Signature, signature_of, trace_model
from fedtide_client.training.reference import REFERENCE, Engine
from fedtide_proto.messages.training import LocalWork

log = logging.getLogger(__name__)


class EngineSelector:
    """Traces the model once for each signature. Clients with equal signatures share an engine."""

    def __init__(self, model: LocalModel, *, stack: bool) -> None:
        self._model, self._stack = model, stack
        self._engine_for, self._trace_for = cache(self._build_engine), cache(self._trace)

    def choose(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        """Choose as if all the client's examples had the shape of its first one."""
        if work.precision != "float32":
            return REFERENCE
        sampler = replace(sampler, round=0)
        with Attempt(any_error=True) as reading:  # If the data is at fault, the reference loop reports it.
            parts = signature_of(*self._model.to_device(sampler.read(np.zeros(2, np.int64), "form")))
            sizes = sorted(sampler.batch_sizes(work))
        if reading.error:
            log.debug("The reference loop trains client %r: %r", sampler.client, reading.error)
            return REFERENCE
        signatures = (tuple((torch.Size([n, *shape[1:]]), dtype) for shape, dtype in parts) for n in sizes)
        return self._engine_for(*signatures, stackable=sampler.draws_rows(work))

    def _trace(self, signature: Signature) -> RecordedCalls:
        return trace_model(self._model, self._model.objective, signature, training=True)

    def _build_engine(self, *signatures: Signature, stackable: bool) -> Engine:
        model, on_cpu = self._model, self._model.device.type == "cpu"
        with Attempt() as tracing:  # It also fails on a version of torch that lacks a private attribute.
            traces = list(map(self._trace_for, signatures))
            block_size = max_block_size(model, traces[0]) if stackable else 0
        if tracing.error:
            log.debug("The reference loop trains this model, which cannot be traced: %r", tracing.error)
            return REFERENCE
        if block_size > 1:
            # The hand-written gradient raises on ignored labels. CUDA cannot recover from that.
            layers = find_mlp_layers(traces[0], len(model.parameters)) if on_cpu else None
            # An MLP is faster even in a stack of one, whose bits cannot depend on any other client.
            if self._stack or layers:
                return StackedEngine(traces[0], layers, block_size if self._stack else 1)
        return ReplayedEngine(traces) if on_cpu else REFERENCE
