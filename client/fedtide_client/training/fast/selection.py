"""Chooses a client's engine from the model, the loss and the signature of that client's batches."""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from fedtide_client.training.batches import BatchSampler, chunks
from fedtide_client.training.fast.replayed import ReplayedEngine
from fedtide_client.training.fast.stacked import StackedEngine, find_mlp_layers, max_block_size
from fedtide_client.training.fast.tracer import Signature, signature_of, trace_model
from fedtide_client.training.model import LocalModel
from fedtide_client.training.reference import REFERENCE, Engine
from fedtide_proto.messages.training import LocalWork

log = logging.getLogger(__name__)


class EngineSelector:
    """Traces the model once for each signature. Clients with equal signatures share an engine."""

    def __init__(self, model: LocalModel, *, stack: bool) -> None:
        self._model, self._stack = model, stack
        self._engine_for = cache(self._build_engine)

    def choose(self, sampler: BatchSampler, work: LocalWork) -> Engine:
        """Choose as if all the client's examples had the shape of its first one."""
        try:
            sample = replace(sampler, round=0).read(np.zeros(2, np.int64), "form")
            parts = signature_of(*self._model.to_device(sample))
        except Exception:  # If the data is at fault, the reference loop reports it.
            log.debug("The reference loop trains client %r", sampler.client, exc_info=True)
            return REFERENCE
        if work.batch_size == "full":
            sizes = sorted({len(chunk) for chunk in chunks(np.arange(sampler.examples.count))})
        else:
            sizes = [work.batch_size]
        signatures = (tuple((torch.Size([n, *shape[1:]]), dtype) for shape, dtype in parts) for n in sizes)
        return self._engine_for(*signatures, full_batch=work.batch_size == "full")

    def _build_engine(self, *signatures: Signature, full_batch: bool) -> Engine:
        model, on_cpu = self._model, self._model.device.type == "cpu"
        try:
            traces = [trace_model(model, model.objective, each, training=True) for each in signatures]
            block_size = 0 if full_batch else max_block_size(model, traces[0])
        except Exception as reason:  # Also a version of torch that lacks a private attribute.
            log.debug("The reference loop trains this model, which cannot be traced: %r", reason)
            return REFERENCE
        if block_size > 1:
            # The hand-written gradient raises on ignored labels. CUDA cannot recover from that.
            layers = find_mlp_layers(traces[0], len(model.parameters)) if on_cpu else None
            # An MLP is faster even in a stack of one, whose bits cannot depend on any other client.
            if self._stack or layers:
                return StackedEngine(traces[0], layers, block_size if self._stack else 1)
        return ReplayedEngine(traces) if on_cpu else REFERENCE
