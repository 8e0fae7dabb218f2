"""Each loss and metric is that of the whole set, however it is split and in whatever order."""

import math
import re

import pytest
import torch
import torchmetrics
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from fedtide_client.model.built import build_model
from fedtide_client.model.inspection import memory, whole_set
from fedtide_client.model.inspection.layout import layout_of
from fedtide_client.model.inspection.memory import Allocations
from fedtide_proto.errors import InputError
from support.losses import LOSSES
from support.training import Net, evaluator_of, mlp, points, start, task_of


def by_label(count=700):
    inputs, labels = points("test", count=count).tensors
    return TensorDataset(inputs[labels.argsort()], labels.sort().values)


def evaluate(task, **options):
    return evaluator_of(task, **options).evaluate(start(task)).metrics


def in_one_batch(task):
    inputs, targets = task.collate(task.test_data()) if task.collate else task.test_data().tensors
    with torch.no_grad():
        return build_model(task, 0).eval()(inputs), targets


def pairwise_auc(output, target):
    return (output[target == 1, 1][:, None] > output[target != 1, 1]).float().mean()


def f1_by_hand(output, target):
    predicted, true = output[:, 1] > output[:, 0], target == 1
    return 2 * (predicted & true).sum() / (predicted.sum() + true.sum())


FORMULAS = {
    "f1": f1_by_hand,
    "perplexity": lambda output, target: F.cross_entropy(output, target, ignore_index=0).exp(),
    "hits": lambda output, target: (output.argmax(1) == target).sum().item() / len(target),
}
RANKS = {
    "auc": pairwise_auc,
    "sklearn auc": lambda output, target: roc_auc_score(target == 1, output[:, 1]),
    "macro f1": lambda output, target: f1_score(target, output.argmax(1), average="macro"),
}


@pytest.fixture(params=["small outputs", "large outputs"])
def any_size(request, monkeypatch):
    if request.param == "large outputs":
        monkeypatch.setattr(whole_set, "SMALL_BYTES", 0)


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(whole_set, "SMALL_BYTES", 0)
    monkeypatch.setattr(memory, "MOST_BYTES", 1000)


@pytest.mark.filterwarnings("ignore:Only one class")
@pytest.mark.parametrize("batch_size", [None, 7])
@pytest.mark.parametrize("loss", LOSSES)
def test_losses_and_metrics_are_those_of_one_batch(loss, batch_size, any_size):
    metrics = FORMULAS | RANKS if loss == "cross-entropy" else {}
    task = task_of(loss=LOSSES[loss], test_data=by_label, metrics=metrics)
    whole = in_one_batch(task)
    expected = {name: float(function(*whole)) for name, function in {**metrics, "loss": task.loss}.items()}
    found = evaluate(task, batch_size=batch_size)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("loss", ["class weights", "ignored label", "masked by hand", "sum"])
def test_formulas_of_sums_and_means_need_no_room_for_the_outputs(loss, no_room):
    task = task_of(loss=LOSSES[loss], test_data=by_label, metrics=FORMULAS)
    whole, found = in_one_batch(task), evaluate(task)
    for name, function in {**FORMULAS, "loss": task.loss}.items():
        assert found[name] == pytest.approx(float(function(*whole)), rel=1e-5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metrics": {"auc": pairwise_auc}}, "metric 'auc' .* torchmetrics"),
        ({"loss": LOSSES["survival"]}, "loss"),
    ],
)
def test_what_needs_all_outputs_and_has_no_room_is_refused_by_name(fields, message, no_room):
    with pytest.raises(InputError, match=f"The task's {message}"):
        evaluate(task_of(test_data=by_label, **fields))


def test_a_metric_over_too_many_pairs_is_refused_before_it_is_computed():
    task = task_of(test_data=lambda: by_label(200_000), metrics={"auc": pairwise_auc})
    with pytest.raises(InputError, match=r"'auc'.*200,000 examples"):
        evaluate(task)


def test_torchmetrics_objects_accumulate_over_the_set_and_start_anew_each_time(any_size):
    counts = torchmetrics.MetricCollection(
        {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
    )
    task = task_of(
        test_data=by_label, metrics={"auc": torchmetrics.AUROC("multiclass", num_classes=3), "all": counts}
    )
    evaluator, state = evaluator_of(task), start(task)
    evaluator.evaluate(state._replace(parameters=-state.parameters))
    found, (output, target) = evaluator.evaluate(state).metrics, in_one_batch(task)
    assert found["auc"] == pytest.approx(
        roc_auc_score(target, output.softmax(1), multi_class="ovr"), abs=1e-5
    )
    assert found["all_f1"] == pytest.approx(RANKS["macro f1"](output, target), abs=1e-6)


@pytest.mark.parametrize("padding", [-100, 0])
def test_batches_that_are_padded_to_different_lengths_join(padding, any_size):
    def collate(examples):
        inputs, targets = zip(*examples, strict=True)
        return pad_sequence(inputs, batch_first=True), pad_sequence(targets, True, padding)

    def macro_f1(output, target):
        return RANKS["macro f1"](output[target != padding], target[target != padding])

    task = task_of(
        loss=lambda output, target: F.cross_entropy(output.mT, target, ignore_index=padding),
        collate=collate,
        test_data=lambda: [points(str(n), count=1 + n // 9).tensors for n in range(90)],
        metrics={"f1": macro_f1},
    )
    whole, found = in_one_batch(task), evaluate(task, batch_size=16)
    assert (found["loss"], found["f1"]) == pytest.approx((task.loss(*whole).item(), macro_f1(*whole)))


@pytest.mark.parametrize("loss", ["class weights", "masked by hand", "survival"])
def test_the_loss_that_a_model_returns_is_that_of_the_whole_set(loss):
    class Model(nn.Linear):
        def forward(self, x, labels):
            return {"loss": LOSSES[loss](super().forward(x), labels), "logits": super().forward(x)}

    metrics = {
        "auc": lambda output, target: pairwise_auc(output["logits"], target),
        "twice": lambda o, _: 2 * o["loss"],
    }
    task = task_of(lambda: Model(6, 3), loss=None, test_data=by_label, metrics=metrics)
    inputs, targets = by_label().tensors
    with torch.no_grad():
        output = build_model(task, 0)(inputs, targets)
    expected = {"loss": output["loss"].item()} | {
        name: m(output, targets).item() for name, m in metrics.items()
    }
    found = evaluate(task)
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_targets_that_are_places_in_the_batch_are_not_joined():
    task = task_of(
        loss=lambda output, places: F.cross_entropy(output @ output.T, places),
        collate=lambda rows: (torch.stack([x for x, _ in rows]), torch.arange(len(rows))),
        test_data=lambda: list(by_label(512)),
    )
    assert evaluate(task)["loss"] == pytest.approx(task.loss(*in_one_batch(task)).item())


def test_a_metric_that_is_undefined_on_the_whole_set_is_named(caplog):
    task = task_of(test_data=by_label, metrics={"recall": lambda output, target: output[target == 7].mean()})
    assert math.isnan(evaluate(task)["recall"])
    assert re.search(r"'recall' is nan on test_data\(\)", caplog.text)


def test_test_data_with_no_label_is_refused_and_not_taken_for_divergence():
    unlabelled = TensorDataset(torch.ones(300, 6), torch.full((300,), -100))
    with pytest.raises(InputError, match=r"No example of test_data\(\) has a label"):
        evaluate(task_of(test_data=lambda: unlabelled))


def test_a_diverged_model_has_a_nan_loss_and_is_not_refused(no_room):
    task = task_of(loss=LOSSES["masked by hand"], test_data=by_label)
    state = start(task)
    result = evaluator_of(task).evaluate(state._replace(parameters=state.parameters * math.nan))
    assert math.isnan(result.metrics["loss"])


def test_a_large_vocabulary_is_evaluated_in_batches_no_larger_than_those_of_training():
    tokens = torch.randint(9, (40, 16), generator=torch.Generator().manual_seed(0))
    task = task_of(
        lambda: nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 50_257)),
        loss=lambda output, target: F.cross_entropy(output.flatten(0, 1), target.flatten(), ignore_index=0),
        test_data=lambda: TensorDataset(tokens, tokens),
    )
    evaluator, state = evaluator_of(task, training_batch_size=4), start(task)
    with Allocations() as made:
        found = evaluator.evaluate(state).metrics
    assert max(made.sizes) == 4 * 16 * 50_257 * 4
    assert found["loss"] == pytest.approx(task.loss(*in_one_batch(task)).item(), rel=1e-5)


def test_the_experiments_batch_size_is_the_most_that_the_model_sees():
    sizes = []
    task = task_of(
        lambda: Net(lambda net, x: sizes.append(len(x)) or net.body(x), body=mlp()), test_data=by_label
    )
    layout = layout_of(build_model(task, 0))
    evaluate(task, batch_size=3, layout=layout)
    assert max(sizes) == 3
