"""The task's own metrics. Each is one number for a whole set of rows, so no row's score leaves a site."""

import math
from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedtide.tasks.table.records import Agreement
from fedtide_proto.score_counts import exact_auc


def task_metrics(
    agreement: Agreement, pooled: bool, least: int = 1
) -> dict[str, Callable[[Tensor, Tensor], float]]:
    """`pooled` says that one process evaluates all the rows. A mean of the sites' AUCs gets another name.

    A site has no AUC if a class has under `least` rows.
    """
    if scale := agreement.target_scale:
        return {"mae": partial(_error, scale.deviation, 1), "mse": partial(_error, scale.deviation, 2)}
    return (
        {"auc" if pooled else "site_auc": partial(_auc, least=1 if pooled else least)}
        if len(agreement.classes) == 2
        else {}
    )


def _error(deviation: float, power: int, output: Tensor, target: Tensor) -> float:
    """In the target's own units, while the model works in standard deviations."""
    return float((output - target).abs().pow(power).mean()) * deviation**power


def _auc(output: Tensor, target: Tensor, least: int = 1) -> float:
    if target.bincount(minlength=2).min() < least:
        return math.nan
    return exact_auc((output[:, 1] - output[:, 0]).double().numpy(force=True), target.cpu().numpy() == 1)
