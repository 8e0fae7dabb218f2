"""Rows as tensors, and the model and Task that an agreement stands for."""

from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedtide.tables import name_key
from fedtide.tasks.table.columns import Reading, Rows, Table
from fedtide.tasks.table.schema import Agreement, Options
from fedtide.tasks.table.sites import Sites
from fedtide_client.task import Task
from fedtide_proto.errors import InputError, listing

MAX_DEVIATIONS = 10
"""Inputs are clipped here, so that one mistyped cell cannot throw training off."""


def build(agreement: Agreement, options: Options, sites: Sites) -> Task:
    if name_key(agreement.target) != name_key(options.target):
        raise InputError(
            f"This run predicts {agreement.target!r}, not {options.target!r}. Correct task.target."
        )

    def examples(table: Table, rows: Rows) -> TensorDataset:
        return TensorDataset(inputs(agreement, table, rows), _targets(agreement, table, rows))

    @cache
    def split(client: str) -> tuple[TensorDataset, TensorDataset]:
        table, training, held_out = sites.site(client)
        return examples(table, training), examples(table, held_out)

    def test_data(path: Path) -> TensorDataset:
        table, labelled = sites.read(path)
        if not labelled.any():
            raise InputError(f"{path}: no row has a value for {agreement.target!r} and a feature.")
        return examples(table, np.flatnonzero(labelled))

    scale = agreement.target_scale
    return Task(
        model=partial(network, agreement),
        loss=functional.mse_loss if scale else functional.cross_entropy,
        client_data=lambda client: split(client)[0],
        client_test_data=(lambda client: split(client)[1]) if options.holdout else None,
        test_data=partial(test_data, options.test_file) if options.test_file else None,
        metrics={name: partial(_error, scale.deviation, power) for name, power in [("mae", 1), ("mse", 2)]}
        if scale
        else {},
    )


def network(agreement: Agreement) -> nn.Sequential:
    width, outputs = sum(feature.width for feature in agreement.features), len(agreement.classes) or 1
    if agreement.model == "linear":
        return nn.Sequential(nn.Linear(width, outputs))
    first = nn.Linear(width, agreement.hidden)
    if agreement.target_scale:
        # Torch's default makes the hidden layer's output longer than a narrow input, which undoes the gain.
        for parameter in first.parameters():
            nn.init.normal_(parameter, std=agreement.hidden**-0.5)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(agreement.hidden, outputs))


def inputs(agreement: Agreement, table: Table, rows: Rows) -> Tensor:
    """A missing number becomes the mean. A missing, rare or new category is none of the known ones."""
    matrix = np.zeros((len(rows), sum(feature.width for feature in agreement.features)), np.float32)
    start = 0
    for feature in agreement.features:
        reading = table[feature.name]
        codes = reading.codes[rows]
        if feature.scale:
            _check_percent(reading, feature.name in agreement.percentages)
            values = (
                reading.quantities(feature.content)[codes] - feature.scale.mean
            ) / feature.scale.deviation
            missing = np.isnan(values)
            matrix[:, start] = np.where(missing, 0, values.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
        else:
            places, missing = reading.places(feature.categories)[codes], reading.missing[codes]
            known = np.flatnonzero(places >= 0)
            matrix[known, start + places[known]] = 1
            unknown = np.flatnonzero((places < 0) & ~missing)
            in_words = not any(character.isdigit() for character in "".join(feature.categories))
            if len(unknown) and in_words and reading.content == "numbers":
                raise reading.column.fault(
                    rows[unknown[0]],
                    f"is none of this run's categories ({listing(feature.categories)}). Write them as words.",
                )
        start += feature.width
        if feature.gaps:
            matrix[:, start - 1] = missing
    return torch.from_numpy(matrix).mul_(agreement.input_gain)


def _targets(agreement: Agreement, table: Table, rows: Rows) -> Tensor:
    reading = table[agreement.target]
    codes = reading.codes[rows]
    if scale := agreement.target_scale:
        _check_percent(reading, agreement.target in agreement.percentages)
        return torch.from_numpy((reading.numbers[codes] - scale.mean) / scale.deviation).float()[:, None]
    places = reading.places(agreement.classes)[codes]
    if (places < 0).any():
        raise reading.column.fault(
            rows[places.argmin()],
            f"is not among this run's labels ({listing(agreement.classes)}), which were fixed before "
            "round 1. Correct the cell, or start a new run with every label in task.classes.",
        )
    return torch.from_numpy(places)


def _check_percent(reading: Reading, expected: bool) -> None:
    if reading.percent not in (None, expected):
        reading.column.refuse(
            np.nan_to_num(reading.any_numbers) != 0,
            f"must be written {'with' if expected else 'without'} a % sign, as this run's sites write it.",
        )


def _error(deviation: float, power: int, output: Tensor, target: Tensor) -> float:
    """In the target's own units, while the model works in standard deviations."""
    return float((output - target).abs().pow(power).mean()) * deviation**power
