"""What a probe asks of a client, and what it answers.

Gradients travel as count sketches (Charikar, Chen and Farach-Colton, 2002), which keep inner products
without bias and to about 2%, so a reply is small whatever the model.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from torch import Tensor

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import LocalWork
from fedtide_proto.randomness import generator

PROBE = "query.probe"

SKETCH = 4093
"""A prime, so that the rows of a weight matrix do not fold onto each other."""
FEWEST_EXAMPLES = 4
"""A client sends nothing that was computed from fewer examples."""
_LARGEST = 1e40
"""Fourth powers of a reply's numbers must stay finite."""


@dataclass(frozen=True)
class Request:
    seed: int
    """The same for every client of one probe, so that their sketches can be compared."""
    examples: int
    seconds: float
    """After this long the client gives up, so that its next turn of training is not held up."""


class Sketches(NamedTuple):
    gradient: Tensor
    local: Tensor
    """The mean direction of a turn of local steps, −Δ / (γ I)."""
    still: Tensor
    """The same turn's direction had the model not moved."""


class ProbeMetrics(NamedTuple):
    loss: float
    variance: float
    """Of one sample's gradient."""
    gradient_noise: float
    """The expected squared error of `Sketches.gradient`."""
    smoothness: float
    evaluations: float
    """How many examples' gradients the client computed."""


class Reading(NamedTuple):
    sketches: Sketches
    metrics: ProbeMetrics


class Sketcher:
    """Random signs, then a fold to `SKETCH` numbers. A shorter vector keeps its inner products exactly."""

    def __init__(self, seed: int, size: int) -> None:
        self._signs = torch.from_numpy(2 * generator(seed, "signs").integers(2, size=size, dtype=np.int8) - 1)

    def __call__(self, vector: Tensor) -> Tensor:
        width = min(SKETCH, len(vector))
        padded = torch.nn.functional.pad(vector * self._signs, (0, -len(vector) % width))
        return padded.view(-1, width).sum(0, dtype=torch.float64)


def write_request(model: ArrayRecord, work: LocalWork, request: Request) -> RecordDict:
    probe = ConfigRecord(dict(vars(request)))
    return RecordDict({"arrays": model, "config": training.write_work(work), "probe": probe})


def read_request(content: RecordDict) -> Request:
    fields: dict[str, Any] = dict(content["probe"])
    return Request(**fields)


def write_reading(reading: Reading) -> RecordDict:
    metrics = MetricRecord({name: float(value) for name, value in reading.metrics._asdict().items()})
    return RecordDict({"sketches": training.write_tensors(reading.sketches._asdict()), "metrics": metrics})


def read_reading(content: RecordDict, parameters: int) -> Reading:
    try:
        sketches = Sketches(**training.read_tensors(content, "sketches"))
        numbers: dict[str, Any] = dict(content["metrics"])
        metrics = ProbeMetrics(**numbers)
    except (KeyError, TypeError) as error:
        raise MalformedError("the reply is not a probe's reading") from error
    shape = (min(SKETCH, parameters),)
    if not all(s.dtype == torch.float64 and s.shape == shape and s.abs().max() < _LARGEST for s in sketches):
        raise MalformedError("a sketch has the wrong shape or is not finite")
    if not all(isinstance(f, float) and abs(f) < _LARGEST for f in metrics) or min(metrics[1:]) < 0:
        raise MalformedError("a metric is negative or not finite")
    return Reading(sketches, metrics)
