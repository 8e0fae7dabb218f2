"""Recognises a plain MLP classifier in a trace, and computes its gradients for a stack of clients by hand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedtide_client.training.fast import operations
from fedtide_client.training.fast.tracer import Call, RecordedCalls, Value
from fedtide_client.training.optimizer import FactoredGradient

# Each activation in place, and its derivative as a function of its result.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "relu": (torch.relu_, torch.sign),
    "tanh": (torch.tanh_, lambda y: 1 - y * y),
    "sigmoid": (torch.sigmoid_, lambda y: y * (1 - y)),
}


class Layer(NamedTuple):
    """A linear layer of an MLP. The weight and the bias are positions among the parameters."""

    weight: int
    bias: int
    activation: str | None = None


def is_mean_cross_entropy(call: Call) -> bool:
    unweighted = all(call.kwargs.get(key) is None for key in ("weight", "size_average", "reduce"))
    return call.name == "cross_entropy" and unweighted and call.kwargs["reduction"] == "mean"


def find_mlp_layers(trace: RecordedCalls, parameter_count: int) -> list[Layer] | None:
    """Return the layers if the trace is an MLP with a plain cross-entropy that uses each parameter once."""
    *calls, loss = trace.calls
    hidden, targets = Value(trace.first_result - 2), Value(trace.first_result - 1)
    shape, layers = trace.signature[0][0], list[Layer]()
    rows = shape[0]
    for number, call in enumerate(calls, trace.first_result):
        first, *rest = call.args
        if first != hidden:
            return None
        if call.name == "linear" and len(shape) == 2 and list(map(type, rest)) == [Value, Value]:
            layers.append(Layer(rest[0].number, rest[1].number))
        elif call.name in _ACTIVATIONS and layers and not layers[-1].activation:
            layers[-1] = layers[-1]._replace(activation=call.name)
        elif call.name not in operations.RESHAPES:
            return None
        hidden, shape = Value(number), call.shape
        if len(shape) < 2 or shape[0] != rows:
            return None
    # With a negative `ignore_index`, an ignored label raises in `mlp_gradients` and is not miscounted.
    if not is_mean_cross_entropy(loss) or loss.kwargs["label_smoothing"] or loss.kwargs["ignore_index"] >= 0:
        return None
    used = sorted(number for layer in layers for number in (layer.weight, layer.bias))
    class_labels = len(shape) == 2 and trace.signature[1] == ((rows,), torch.int64)
    is_mlp = used == list(range(parameter_count)) and class_labels and loss.args == (hidden, targets)
    return layers if is_mlp else None


def mlp_gradients(
    layers: list[Layer], parameters: list[Tensor], inputs: Tensor, targets: Tensor, sizes: list[int] | None
) -> tuple[Tensor, list[Tensor | FactoredGradient]]:
    """Compute each client's loss and gradients by backpropagation. Beyond its `sizes`, a batch is padding."""
    # An example is a column, which suits the products best: (clients, features, examples).
    outputs = [inputs.flatten(2).mT]
    for weight, bias, activation in layers:
        outputs.append(torch.baddbmm(parameters[bias].unsqueeze(2), parameters[weight], outputs[-1]))
        if activation:
            _ACTIVATIONS[activation][0](outputs[-1])
    width = targets.shape[1]
    log_probabilities, labels = outputs[-1].log_softmax(1), targets.unsqueeze(1)
    log_likelihoods = log_probabilities.gather(1, labels)
    error = log_probabilities.exp_().scatter_(1, labels, log_likelihoods.expm1()).div_(width)
    if sizes:
        rows = np.array(sizes)[:, None, None]
        counted = torch.from_numpy((np.arange(width) < rows) * width / rows).to(error.dtype)
        error, log_likelihoods = error.mul_(counted), log_likelihoods.mul_(counted)

    gradients: dict[int, Tensor | FactoredGradient] = {}
    for weight, bias, activation in reversed(layers):
        output = outputs.pop()
        if activation:
            error *= _ACTIVATIONS[activation][1](output)
        gradients[weight], gradients[bias] = FactoredGradient(error, outputs[-1].mT), error.sum(2)
        if len(outputs) > 1:
            error = parameters[weight].mT.bmm(error)
    return log_likelihoods.mean((1, 2)).neg_(), [gradients[number] for number in range(len(gradients))]
