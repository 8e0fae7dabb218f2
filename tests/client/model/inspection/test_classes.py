"""Metrics at a site that lacks a class."""

import math

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics import classification as tm
from torchmetrics.functional.classification import binary_auroc

from fedtide import Task
from support.training import evaluator_of, start

pytestmark = pytest.mark.filterwarnings("ignore")


class Given(nn.Module):
    """Its scores are its inputs."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, scores):
        return self.scale * scores


def evaluate(scores, labels, metrics):
    def loss(output, target):
        if output.shape != target.shape:
            return F.cross_entropy(output, target)
        return F.binary_cross_entropy_with_logits(output, target.float())

    data = TensorDataset(scores, labels)
    task = Task(model=Given, loss=loss, client_data=lambda _: data, test_data=lambda: data, metrics=metrics)
    return evaluator_of(task, batch_size=3).evaluate(start(task)).metrics


def left_out(found):
    return {name for name, value in found.items() if math.isnan(value)}


def strict_auc(scores, labels):
    if len(labels.unique()) < 2:
        raise ValueError("Only one class is present.")
    return sk.roc_auc_score(labels, scores)


BINARY = {
    "auc": tm.BinaryAUROC(),
    "auc_function": binary_auroc,
    "auc_that_raises": strict_auc,
    "recall": tm.BinaryRecall(),
    "sklearn_recall": lambda scores, labels: sk.recall_score(labels, scores > 0),
    "f1": lambda scores, labels: sk.f1_score(labels, scores > 0),
    "average_precision": lambda scores, labels: sk.average_precision_score(labels, scores),
    "miss_rate": lambda scores, labels: ((scores <= 0) * labels).sum() / (labels.sum() + 1e-8),
    "specificity": tm.BinarySpecificity(),
    "hits": tm.BinaryAccuracy(),
    "prevalence": lambda scores, labels: labels.float().mean(),
    "misses": lambda scores, labels: ((scores <= 0) * labels).sum(),
    "brier": lambda scores, labels: (scores.sigmoid() - labels).square().mean(),
}
AUCS = {"auc", "auc_function", "auc_that_raises"}
SCORES = torch.tensor([-3.0, -2, -1, -1, -2, -3, 2, 3])


@pytest.mark.parametrize("shape", [(8,), (8, 1)])
@pytest.mark.parametrize(
    ("label", "undefined"),
    [(0, {"recall", "sklearn_recall", "f1", "average_precision", "miss_rate"}), (1, {"specificity"})],
)
def test_only_the_metrics_that_need_the_lacking_class_are_left_out(shape, label, undefined):
    found = evaluate(SCORES.view(shape), torch.full(shape, label), BINARY)
    assert left_out(found) == AUCS | undefined
    assert (found["hits"], found["prevalence"], found["misses"]) == (
        0.25 if label else 0.75,
        label,
        6 * label,
    )


def test_a_true_zero_counts():
    found = evaluate(SCORES, (SCORES < 0).long(), BINARY)
    assert not left_out(found)
    assert (found["auc"], found["recall"], found["specificity"], found["f1"]) == (0, 0, 0, 0)


def test_of_many_classes_each_entry_is_judged_alone(caplog):
    def recalls(scores, labels):
        return dict(enumerate(sk.recall_score(labels, scores.argmax(1), labels=range(3), average=None)))

    labels = torch.tensor([0, 2] * 4)
    metrics = {"recall": recalls, "auc": tm.MulticlassAUROC(3), "f1": tm.MulticlassF1Score(3)}
    found = evaluate(5.0 * F.one_hot(labels, 3), labels, metrics)
    assert left_out(found) == {"recall_1", "auc"}
    assert found["recall_0"] == found["recall_2"] == found["f1"] == 1
    assert "'auc' needs a class that test_data() lacks" in caplog.text


@pytest.mark.parametrize("pixels", [(), (2, 2)], ids=["labels", "masks"])
def test_one_of_several_labels_without_a_positive_is_noticed(pixels):
    labels = torch.tensor([[1, 0], [0, 0]] * 4).view(8, 2, *[1] * len(pixels)).expand(8, 2, *pixels)
    found = evaluate(
        4.0 * labels - 2, labels, {"auc": tm.MultilabelAUROC(2), "hits": tm.MultilabelAccuracy(2)}
    )
    assert (left_out(found), found["hits"]) == ({"auc"}, 1)
