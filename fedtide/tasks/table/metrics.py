"""The task's own metrics. Each is one number for a whole set of rows, so no row's score leaves a site."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from fedtide.tasks.table.records import Agreement
from fedtide_proto.score_counts import exact_auc


def task_metrics(agreement: Agreement, pooled: bool) -> dict[str, Callable[[Tensor, Tensor], float]]:
    """`pooled` says that one process evaluates all the rows. A mean of the sites' AUCs gets another name."""
    if scale := agreement.target_scale:
        return {"mae": partial(_error, scale.deviation, 1), "mse": partial(_error, scale.deviation, 2)}
    return {"auc" if pooled else "site_auc": _auc} if len(agreement.classes) == 2 else {}


def _error(deviation: float, power: int, output: Tensor, target: Tensor) -> float:
    """In the target's own units, while the model works in standard deviations."""
    return float((output - target).abs().pow(power).mean()) * deviation**power


def _auc(output: Tensor, target: Tensor) -> float:
    return exact_auc((output[:, 1] - output[:, 0]).double().numpy(force=True), target.cpu().numpy() == 1)
