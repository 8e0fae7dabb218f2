"""Backpropagation written out for a stack of plain multilayer classifiers, at half autograd's cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fedtide_client.training.fast import operations
from fedtide_client.training.fast.tracer import Call, Recording, Value
from fedtide_client.training.optimizer import Product

# Each activation in place, and its slope as a function of its result.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "relu": (torch.relu_, torch.sign),
    "tanh": (torch.tanh_, lambda y: 1 - y * y),
    "sigmoid": (torch.sigmoid_, lambda y: y * (1 - y)),
}


class _Layer(NamedTuple):
    weight: int
    bias: int
    activation: str | None = None


@dataclass(frozen=True)
class Perceptron:
    """Linear layers with activations between them, then the mean cross-entropy."""

    layers: tuple[_Layer, ...]

    @classmethod
    def of(cls, recording: Recording, parameters: int) -> Self | None:
        """The perceptron that the recording is, if it is one that uses each parameter once."""
        *calls, loss = recording.calls
        flowing, targets = Value(recording.first - 2), Value(recording.first - 1)
        shape, layers = recording.form[0][0], list[_Layer]()
        rows = shape[0]
        for number, call in enumerate(calls, recording.first):
            subject, *rest = call.args
            if subject != flowing:
                return None
            if call.name == "linear" and len(shape) == 2 and list(map(type, rest)) == [Value, Value]:
                layers.append(_Layer(rest[0].number, rest[1].number))
            elif call.name in _ACTIVATIONS and layers and not layers[-1].activation:
                layers[-1] = layers[-1]._replace(activation=call.name)
            elif call.name not in operations.RESHAPES:
                return None
            flowing, shape = Value(number), call.shape
            if len(shape) < 2 or shape[0] != rows:
                return None
        used = sorted(number for layer in layers for number in (layer.weight, layer.bias))
        labelled = len(shape) == 2 and recording.form[1] == ((rows,), torch.int64)
        if used == list(range(parameters)) and labelled and loss.args == (flowing, targets) and _plain(loss):
            return cls(tuple(layers))
        return None

    def differentiate(self, values: Sequence[Tensor]) -> tuple[Tensor, list[Tensor | Product]]:
        """Each client's loss and gradients, from the stacked parameters, buffers, inputs and targets."""
        *tensors, inputs, targets = values
        # An example is a column, which suits the products best: (clients, features, examples).
        flows = [inputs.flatten(2).mT]
        for weight, bias, activation in self.layers:
            flows.append(torch.baddbmm(tensors[bias].unsqueeze(2), tensors[weight], flows[-1]))
            if activation:
                _ACTIVATIONS[activation][0](flows[-1])
        logarithms, labels = flows[-1].log_softmax(1), targets.unsqueeze(1)
        chosen = logarithms.gather(1, labels)
        slope = logarithms.exp_().scatter_(1, labels, chosen.expm1()).div_(targets.shape[1])

        gradients: dict[int, Tensor | Product] = {}
        for weight, bias, activation in reversed(self.layers):
            result = flows.pop()
            if activation:
                slope *= _ACTIVATIONS[activation][1](result)
            gradients[weight], gradients[bias] = Product(slope, flows[-1].mT), slope.sum(2)
            if len(flows) > 1:
                slope = tensors[weight].mT.bmm(slope)
        return chosen.mean((1, 2)).neg_(), [gradients[number] for number in range(len(gradients))]


def _plain(loss: Call) -> bool:
    return (
        loss.name == "cross_entropy"
        and operations.unweighted_mean(loss.kwargs)
        and not loss.kwargs["label_smoothing"]
        and loss.kwargs["ignore_index"] < 0  # A negative label then fails, and the model's own code runs.
    )
