"""Rows as tensors, and the model and Task that an agreement stands for."""

from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fedtide.tables.column import Column, Content, Floats, Rows
from fedtide.tables.table import Table
from fedtide.tables.times import DAY
from fedtide.tables.words import name_key
from fedtide.tasks.table.holdout import group_hashes, hashed_columns
from fedtide.tasks.table.metrics import task_metrics
from fedtide.tasks.table.model import loss, network
from fedtide.tasks.table.options import Options
from fedtide.tasks.table.outliers import check_rows
from fedtide.tasks.table.records import Agreement
from fedtide.tasks.table.sites import SiteFiles
from fedtide_client.task import Task
from fedtide_proto.errors import InputError, MismatchError, listing

MAX_DEVIATIONS = 10
"""Inputs are clipped here, so that one mistyped cell cannot make training diverge."""


def build(agreement: Agreement, options: Options, files: SiteFiles) -> Task:
    if name_key(agreement.target) != name_key(options.target):
        raise InputError(
            f"This run predicts {agreement.target!r}, not {options.target!r}. Correct task.target."
        )

    if agreement.group_column and not options.group_column:
        raise InputError(
            f"This run holds out whole groups. Set task.group_column = {agreement.group_column!r}."
        )

    def examples(table: Table, rows: Rows) -> TensorDataset:
        data = TensorDataset(inputs(agreement, table, rows), _targets(agreement, table, rows))
        if (group := options.group_column) and name_key(group) in table.keys:
            vars(data)["groups"] = group_hashes(table[group])[rows]  # Intervals and folds keep them whole.
        return data

    own_tests = agreement.own_tests or (agreement.own_tests is False and options.test_file is not None)
    summarised = set() if agreement.inherited else set(agreement.sites)

    @cache
    def split(client: str) -> tuple[TensorDataset, TensorDataset]:
        table, training, held_out, _ = files.rows_of(client, agreement.split)
        _check_features(agreement, options, table)
        if client not in summarised:
            check_rows(options, agreement, table, training)
        if client in agreement.unseen and files.enough(table, rows := np.union1d(training, held_out)):
            held_out = rows
        return examples(table, training), examples(table, held_out)

    @cache
    def test_data(client: str | None) -> TensorDataset:
        table, rows = files.test_rows(client)
        check_rows(options, agreement, table, rows)
        return examples(table, rows)

    def client_data(client: str) -> TensorDataset:
        if own_tests:  # A faulty file is reported when the site joins, not after the first rounds.
            test_data(client)
        return split(client)[0]

    def held_out(client: str) -> TensorDataset:
        return test_data(client) if own_tests else split(client)[1]

    pooled = options.test_file is not None and not own_tests
    return Task(
        model=partial(network, agreement),
        loss=loss,
        client_data=client_data,
        client_test_data=held_out if options.holdout_share or own_tests or agreement.unseen else None,
        test_data=partial(test_data, None) if pooled else None,
        metrics=task_metrics(agreement, pooled, options.min_rows if options.describe else 1),
        personal=["site_intercept"] if agreement.site_intercept else [],
        min_rows=options.min_rows,
    )


def _check_features(agreement: Agreement, options: Options, table: Table) -> None:
    """Refuse a column that the site's own options keep out. The strict split must also see every feature."""
    allowed = {*(options.named("features") or table.keys)} - options.not_features
    if agreement.split == "strict hash":
        allowed &= hashed_columns(options, table)
    for name in (feature.name for feature in agreement.features):
        if name_key(name) in table.keys and name_key(name) not in allowed:
            raise MismatchError(
                f"This run learns from the column {name!r}, which this site's [task] leaves out. List it in "
                "task.features and not in task.ignore, or start a run without it."
            )


def inputs(agreement: Agreement, table: Table, rows: Rows) -> Tensor:
    """A missing number becomes the mean. A missing, rare or new category is none of the known ones."""
    matrix = np.zeros((len(rows), sum(feature.width for feature in agreement.features)), np.float32)
    start = 0
    for feature in agreement.features:
        column = table[feature.name]
        if feature.scale:
            _check_percent(column, feature.name in agreement.percentages)
            values = feature_values(column, feature.content, rows)
            values = (values - feature.scale.mean) / feature.scale.deviation
            missing = np.isnan(values)
            matrix[:, start] = np.where(missing, 0, values.clip(-MAX_DEVIATIONS, MAX_DEVIATIONS))
        else:
            indices, missing = column.indices(feature.categories)[rows], column.missing[rows]
            known = np.flatnonzero(indices >= 0)
            matrix[known, start + indices[known]] = 1
            unknown = np.flatnonzero((indices < 0) & ~missing)
            in_words = not any(character.isdigit() for character in "".join(feature.categories))
            if len(unknown) and in_words and column.content == "numbers":
                raise column.error(
                    rows[unknown[0]],
                    f"is none of this run's categories ({listing(feature.categories)}). Write them as words.",
                )
        start += feature.width
        if feature.gaps:
            matrix[:, start - 1] = missing
    return torch.from_numpy(matrix).mul_(agreement.input_gain)


def feature_values(column: Column, content: Content, rows: Rows) -> Floats:
    """The rows' numbers, or their dates as days since 1970."""
    return column.timestamps[rows] / DAY if content == "dates" else column.quantities[rows]


def _targets(agreement: Agreement, table: Table, rows: Rows) -> Tensor:
    column = table[agreement.target]
    if scale := agreement.target_scale:
        _check_percent(column, agreement.target in agreement.percentages)
        return torch.from_numpy((column.quantities[rows] - scale.mean) / scale.deviation).float()[:, None]
    indices = column.indices(agreement.classes)[rows]
    if (indices < 0).any():
        raise column.error(
            rows[indices.argmin()],
            f"is not among this run's labels ({listing(agreement.classes)}), which were fixed before "
            "round 1. Correct the cell, or start a new run with every label in task.classes.",
        )
    return torch.from_numpy(indices)


def _check_percent(column: Column, expected: bool) -> None:
    if column.percent not in (None, expected):
        column.refuse(
            np.nan_to_num(column.numbers) != 0,
            f"must be written {'with' if expected else 'without'} a % sign, as this run's sites write it.",
        )
