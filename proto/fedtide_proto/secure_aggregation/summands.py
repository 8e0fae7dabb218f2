"""What a client adds to a secure sum: from an update, back to an update, and as Flower records."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from numpy.typing import NDArray

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages.training import Update
from fedtide_proto.model_layout import ModelState

Values = NDArray[np.floating]

RECORDS = "summand-arrays", "summand-metrics"
_EPOCH_STEPS, _SQUARED_STEPS = "epoch steps", "squared steps"


class Summand(NamedTuple):
    """One client's values, or the weighted mean of several clients'."""

    delta: Values = np.zeros(0)
    """The change of the parameters."""
    buffers: Values = np.zeros(0)
    metrics: Mapping[str, float] = {}


def summand_of(update: Update, sent: ModelState, *, own_loop: bool = False) -> Summand:
    """Buffers go as their change, so that constants stay exact.

    A buffer may hold an infinity by design. For each that did, a flag says whether it still does. The steps
    of an `own_loop` may differ between clients, which their squares show.
    """
    base, own = sent.float_buffers.double(), update.float_buffers.double()
    infinite = ~base.isfinite()
    change = torch.where(own == base, 0, own - base.nan_to_num(0, 0, 0))
    buffers = torch.cat([change, (own == base)[infinite], (update.int_buffers - sent.int_buffers).double()])
    metrics = {**update.metrics, "loss": update.loss, "steps": update.steps}
    metrics |= {_EPOCH_STEPS: update.epoch_steps} | ({_SQUARED_STEPS: update.steps**2} if own_loop else {})
    return Summand(update.delta.numpy(), buffers.numpy(), metrics)


def count_buffers(sent: ModelState) -> int:
    return len(sent.float_buffers) + int((~sent.float_buffers.isfinite()).sum()) + len(sent.int_buffers)


def update_of(mean: Summand, sent: ModelState) -> Update:
    """The inverse of `summand_of`, with the delta in float64."""
    base, metrics = sent.float_buffers.double(), dict(mean.metrics)
    infinite = ~base.isfinite()
    change, flags, counts = torch.from_numpy(mean.buffers).split(
        [len(base), int(infinite.sum()), len(sent.int_buffers)]
    )
    floats = base.nan_to_num(0, 0, 0) + change
    floats[infinite] = torch.where(flags > 0, base[infinite], floats[infinite])
    loss, steps = metrics.pop("loss", 0.0), metrics.pop("steps", 0)
    spread = math.sqrt(max(0.0, metrics.pop(_SQUARED_STEPS, 0) - steps**2)) / (steps or 1)
    integers = sent.int_buffers + counts.round().long()
    report = loss, round(steps), metrics, round(metrics.pop(_EPOCH_STEPS, 0)), spread
    return Update(torch.from_numpy(mean.delta), floats, integers, 1, *report)


def write_summand(summand: Summand) -> RecordDict:
    arrays = ArrayRecord({"delta": Array(summand.delta), "buffers": Array(summand.buffers)})
    metrics = MetricRecord({name: float(value) for name, value in summand.metrics.items()})
    return RecordDict(dict(zip(RECORDS, (arrays, metrics), strict=True)))


def is_summand(content: RecordDict) -> bool:
    return RECORDS[0] in content


def read_summand(content: RecordDict) -> Summand:
    try:
        arrays, metrics = content.array_records[RECORDS[0]], content.metric_records[RECORDS[1]]
        vectors = arrays["delta"].numpy(), arrays["buffers"].numpy()
    except Exception as error:  # NumPy parses a header as Python, which can fail in many ways.
        raise MalformedError("the reply holds nothing that could be added up") from error
    return Summand(*vectors, {name: value for name, value in metrics.items() if isinstance(value, float)})
