import pytest
import torch
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F

import fedtide
from support.training import points, task_of


def needing_autocast():
    return nn.Sequential(nn.Linear(6, 8).bfloat16().requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))


def auc(output, target):
    return roc_auc_score(target == 1, output[:, 1])  # NumPy has no bfloat16.


@pytest.mark.parametrize("field", ["test_data", "client_test_data"])
def test_the_model_is_evaluated_in_the_precision_of_training_and_its_metrics_in_float32(field, tmp_path):
    data, metrics = (
        points("test", count=700),
        {"auc": auc, "f1": torchmetrics.F1Score("multiclass", num_classes=3)},
    )
    task = task_of(needing_autocast, metrics=metrics, **{field: lambda *_: data})
    experiment = {"rounds": 1, "clients": {"count": 1}, "local": {"precision": "bfloat16"}}
    result, (inputs, targets) = (
        fedtide.simulate(experiment, task=task, out=tmp_path, device="cpu"),
        data.tensors,
    )
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        output = result.model()(inputs).float()
    expected = {"loss": F.cross_entropy(output, targets).item(), "auc": auc(output, targets)}
    expected["f1"] = (output.argmax(1) == targets).double().mean().item()
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
