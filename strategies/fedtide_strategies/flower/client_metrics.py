"""Evaluation on the clients' own held-out data."""

import math
from collections.abc import Mapping

from flwr.app import RecordDict

from fedtide_proto.messages.training import EXAMPLES
from fedtide_strategies.round import Floats

MOST_FIGURES = 200


def read_figures(reply: RecordDict) -> dict[str, float]:
    """A client's finite figures by name. Empty if it had nothing to evaluate on, or its loss is NaN."""
    numbers = {
        name: float(value)
        for record in reply.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
    if not numbers.pop(EXAMPLES, 0) > 0 or len(numbers) > MOST_FIGURES or math.isnan(numbers.get("loss", 0)):
        return {}
    return {name: value for name, value in numbers.items() if math.isfinite(value)}


def weighted_means(figures: Mapping[int, Mapping[str, float]], target: Floats) -> dict[str, float]:
    """Each figure's mean under the target, over the clients that gave it, and their share of it."""
    means = {}
    for name in dict.fromkeys(name for own in figures.values() for name in own):
        givers = [client for client, own in figures.items() if name in own]
        if share := target[givers].sum():
            means[name] = float(target[givers] @ [figures[client][name] for client in givers] / share)
    return means | {"coverage": min(1.0, float(target[list(figures)].sum()))}
