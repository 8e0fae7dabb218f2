"""Replays a trace for one client, with faster equivalents of its calls and no global random state."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fedtide_client.errors import Attempt
from fedtide_client.model.built import Watching
from fedtide_client.model.local_model import LocalModel
from fedtide_client.training.fast import operations
from fedtide_client.training.fast.tracer import (
    Call,
    RecordedCalls,
    Signature,
    Value,
    signature_of,
    trace_model,
)
from fedtide_client.training.reference import Assignment, Engine, train_client
from fedtide_proto.messages.training import LocalWork, Update
from fedtide_proto.model_layout import ModelState


class ReplayedEngine(Engine):
    """Runs the reference loop with a replay in place of `forward`, so that threads can train at once."""

    name = "replayed"

    def __init__(self, traces: Sequence[RecordedCalls]) -> None:
        self._traces = {trace.signature: _pool_before_relu(trace) for trace in traces}

    def train(
        self, model: LocalModel, state: ModelState, work: LocalWork, clients: Sequence[Assignment]
    ) -> list[Update]:
        [client] = clients
        generator = torch.Generator().manual_seed(client.sampler.seed_for("training"))

        def objective(inputs: Tensor, targets: Tensor, watcher: Watching) -> Tensor:
            trace = self._traces[signature_of(inputs, targets)]
            with watcher or nullcontext():
                return _replay(trace, [*model.tensors, inputs, targets], generator)

        return [train_client(model, objective, state, work, client, may_write=False)]


class ReplayedForward:
    """Replays `forward` in eval mode. From the first batch that cannot be traced, it calls `forward`."""

    def __init__(self, model: LocalModel) -> None:
        self._model, self._traceable = model, True
        self._traces: dict[Signature, RecordedCalls] = {}

    def __call__(self, inputs: Any, targets: Any, state: ModelState) -> Any:
        """`state` is what the model holds. Tracing overwrites it, so it is loaded again afterwards."""
        model = self._model
        if self._traceable:
            with Attempt() as tracing:
                if (signature := signature_of(inputs)) not in self._traces:
                    trace = trace_model(model, model.forward, signature, training=False)
                    self._traces[signature] = _pool_before_relu(trace)
                    model.load(state, training=False)
            if tracing.error:
                self._traceable = False
                model.load(state, training=False)
        if not self._traceable:
            return model.forward(inputs, targets)
        generator = torch.Generator().manual_seed(torch.initial_seed())
        return _replay(self._traces[signature], [*model.tensors, inputs], generator)


def _replay(trace: RecordedCalls, values: list[Tensor], generator: torch.Generator) -> Tensor:
    for call in trace.calls:
        args, kwargs = call.bind(values)
        if call.name in operations.RESHAPES:
            result = args[0].reshape(call.shape)  # Unlike `view`, this takes any memory format.
        elif call.name in operations.DROPOUTS:
            result = args[0] * operations.dropout_mask(call.name, args[0], kwargs, generator)
        elif call.name == "conv2d" and len(call.shape) == 4:
            # Pooling is several times faster on a result that is channels-last.
            images = [tensor.to(memory_format=torch.channels_last) for tensor in args[:2]]
            result = call.function(*images, *args[2:], **kwargs)
        else:
            result = call.function(*args, **kwargs)
        values.append(result)
    return values[-1]


def _pool_before_relu(trace: RecordedCalls) -> RecordedCalls:
    """Swap each ReLU with a max-pool after it. The two commute, and the ReLU then has less to do."""
    calls = list(trace.calls)
    uses = Counter(value for call in calls for value in call.inputs())
    for index in range(len(calls) - 1):
        relu, pool, between = calls[index], calls[index + 1], Value(trace.first_result + index)
        if (relu.name, pool.name, uses[between]) == ("relu", "max_pool2d", 1) and pool.args[0] == between:
            calls[index] = pool._replace(args=(relu.args[0], *pool.args[1:]))
            calls[index + 1] = Call("relu", torch.relu, (between,), {}, pool.shape)
    return trace._replace(calls=tuple(calls))
