"""The task's own metrics. Each is one number for a whole set of rows, so no row's score leaves a site."""

import math
from collections.abc import Callable
from functools import partial

import pandas as pd
from torch import Tensor

from fedtide.tasks.table.records import Agreement


def task_metrics(agreement: Agreement, pooled: bool) -> dict[str, Callable[[Tensor, Tensor], float]]:
    """`pooled` says that one process evaluates all the rows. A mean of the sites' AUCs gets another name."""
    if scale := agreement.target_scale:
        return {"mae": partial(_error, scale.deviation, 1), "mse": partial(_error, scale.deviation, 2)}
    return {"auc" if pooled else "site_auc": _auc} if len(agreement.classes) == 2 else {}


def _error(deviation: float, power: int, output: Tensor, target: Tensor) -> float:
    """In the target's own units, while the model works in standard deviations."""
    return float((output - target).abs().pow(power).mean()) * deviation**power


def _auc(output: Tensor, target: Tensor) -> float:
    """The area under the ROC curve, by the Mann-Whitney statistic. NaN if the rows have only one class."""
    ranks = pd.Series((output[:, 1] - output[:, 0]).tolist()).rank().to_numpy()
    positive = ranks[target.cpu().numpy() == 1]
    pairs = len(positive) * (len(ranks) - len(positive))
    return float(positive.sum() - len(positive) * (len(positive) + 1) / 2) / pairs if pairs else math.nan
