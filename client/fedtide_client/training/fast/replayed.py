"""Runs a recording for one client, with faster equivalents of its calls and no global random state."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from fedtide_client.training.fast import operations
from fedtide_client.training.fast.tracer import Form, Recording, Value, form_of
from fedtide_client.training.model import LocalModel


class Replay:
    """Stands in for the recorded function. It touches only its own replica, so several may run at once."""

    def __init__(self, replica: LocalModel, recordings: Mapping[Form, Recording], seed: int) -> None:
        self._tensors, self._recordings = replica.tensors, recordings
        self._draws = torch.Generator().manual_seed(seed)

    def __call__(self, *batch: Tensor) -> Tensor:
        values = [*self._tensors, *batch]
        for call in self._recordings[form_of(*batch)].calls:
            args, kwargs = call.bind(values)
            if call.name in operations.RESHAPES:
                result = args[0].reshape(call.shape)  # Unlike `view`, this takes any memory format.
            elif call.name in operations.DROPOUTS:
                result = args[0] * operations.dropout_mask(call.name, args[0], kwargs, self._draws)
            elif call.name == "conv2d" and len(call.shape) == 4:
                # Pooling is several times faster on a result that is channels-last.
                images = [tensor.to(memory_format=torch.channels_last) for tensor in args[:2]]
                result = call.function(*images, *args[2:], **kwargs)
            else:
                result = call.function(*args, **kwargs)
            values.append(result)
        return values[-1]


def pool_first(recording: Recording) -> Recording:
    """Swap each ReLU with a max-pool after it. The two commute, and the ReLU then has less to do."""
    calls = list(recording.calls)
    uses = Counter(value for call in calls for value in call.reads())
    for place in range(len(calls) - 1):
        relu, pool, between = calls[place], calls[place + 1], Value(recording.first + place)
        if (
            (relu.name, pool.name) == ("relu", "max_pool2d")
            and pool.args[0] == between
            and uses[between] == 1
        ):
            calls[place] = pool._replace(args=(relu.args[0], *pool.args[1:]))
            calls[place + 1] = relu._replace(
                function=torch.relu, args=(between,), kwargs={}, shape=pool.shape
            )
    return recording._replace(calls=tuple(calls))
