"""The model, whose size and regularisation follow from the number of training rows."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtide.tasks.table.options import Options
from fedtide.tasks.table.records import Agreement, Regularisation

Output = Tensor | tuple[Tensor, Tensor]
"""The predictions, and in training mode also the penalty on the weights."""

_ROWS_PER_UNIT = 8
_NO_DECAY = Regularisation(linear_gain=1, hidden_gain=1, linear_decay=0, hidden_decay=0)


def choose_size(options: Options, rows: int, features: int) -> int:
    """The width of the hidden layer, or 0 where there are too few rows to learn more than a linear model."""
    if options.model == "linear" or rows < max(50, 2 * features):
        return 0
    return min(options.hidden, rows // _ROWS_PER_UNIT)


def choose_regularisation(
    strength: float, rows: int, features: int, classes: int, input_gain: float
) -> Regularisation:
    """`classes` is 0 for regression. benchmarks/tables.py measures the result."""
    if classes:
        # Cross-entropy has little curvature, and less with more classes. Larger outputs act as a larger
        # learning rate, without which a linear model is far from its optimum after 600 steps.
        linear_gain, hidden_gain = math.sqrt(4 * min(classes, 8)), 2.0
        linear = linear_gain**2
        hidden = 2 * features if classes == 2 else features / math.sqrt(classes - 1)
    else:
        linear_gain = hidden_gain = 1.0
        linear, hidden = 2 * input_gain**2, 1.5 * features * input_gain
    # At strength 1, the linear penalty is that of scikit-learn's LogisticRegression() and Ridge().
    return Regularisation(
        linear_gain=linear_gain,
        hidden_gain=hidden_gain,
        linear_decay=min(1, strength * linear / rows),  # A larger decay could make SGD overshoot.
        hidden_decay=min(1, strength * hidden / rows),
    )


class RegularisedModel(nn.Module):
    """A linear model, plus a hidden layer that stays near zero unless the rows show a non-linear effect.

    Weight decay on both sides of a ReLU switches off each unit that lowers the loss by too little. With
    noise alone all units go to zero, which leaves logistic or ridge regression.
    """

    def __init__(
        self, inputs: int, hidden: int, outputs: int, settings: Regularisation, regression: bool
    ) -> None:
        super().__init__()
        self._settings = settings
        self.linear = nn.Linear(inputs, outputs)
        for parameter in self.linear.parameters():
            nn.init.zeros_(parameter)
        self.hidden = _mlp(inputs, hidden, outputs, regression, bias=False) if hidden else None
        self.site_intercept: nn.Parameter | None = None

    def forward(self, inputs: Tensor) -> Output:
        settings = self._settings
        outputs = functional.linear(inputs * settings.linear_gain, self.linear.weight, self.linear.bias)
        if self.hidden is not None:
            outputs = outputs + self.hidden(inputs) * settings.hidden_gain
        if self.site_intercept is not None:  # It is the weight of an input that is always 1.
            outputs = outputs + self.site_intercept * settings.linear_gain
        if not self.training:
            return outputs
        penalty = self.linear.weight.square().sum() * (settings.linear_decay / 2)
        if self.site_intercept is not None:
            penalty = penalty + self.site_intercept.square().sum() * (settings.linear_decay / 2)
        for parameter in () if self.hidden is None else self.hidden.parameters():
            penalty = penalty + parameter.square().sum() * (settings.hidden_decay / 2)
        return outputs, penalty


def network(agreement: Agreement) -> nn.Module:
    inputs, outputs = sum(feature.width for feature in agreement.features), len(agreement.classes) or 1
    hidden, regression = agreement.hidden if agreement.model == "mlp" else 0, not agreement.classes
    if agreement.regularisation or agreement.site_intercept:
        model = RegularisedModel(inputs, hidden, outputs, agreement.regularisation or _NO_DECAY, regression)
        model.site_intercept = nn.Parameter(torch.zeros(outputs)) if agreement.site_intercept else None
        return model
    return _mlp(inputs, hidden, outputs, regression) if hidden else nn.Sequential(nn.Linear(inputs, outputs))


def _mlp(inputs: int, hidden: int, outputs: int, regression: bool, bias: bool = True) -> nn.Sequential:
    first = nn.Linear(inputs, hidden)
    if regression:
        # Torch's default makes the hidden layer's output longer than a narrow input, which undoes the gain.
        for parameter in first.parameters():
            nn.init.normal_(parameter, std=hidden**-0.5)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(hidden, outputs, bias))


def loss(output: Output, target: Tensor) -> Tensor:
    """Squared error for a quantity, and cross-entropy for a class. Only training adds the penalty."""
    function = functional.mse_loss if target.is_floating_point() else functional.cross_entropy
    if isinstance(output, Tensor):
        return function(output, target)
    predictions, penalty = output
    return function(predictions, target) + penalty
