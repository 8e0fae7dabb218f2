from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, random_split

from fedtide_client.model.built import build_model
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support.training import CLIENTS, Net, bits, evaluator_of, mlp, points, start, task_of, train, trainer_of


def evaluate(task, client=None):
    return evaluator_of(task).evaluate(start(task), client)


def cnn(*extra):
    features = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout()
    return nn.Sequential(*features, *extra, nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (lambda: mlp(nn.BatchNorm1d(8), nn.Dropout()), (6,)),
        (cnn, (1, 6, 6)),
        (lambda: cnn(nn.PReLU()), (1, 6, 6)),
    ],
    ids=["mlp", "cnn", "cnn with PReLU"],
)
def test_metrics_equal_those_of_one_large_batch_in_eval_mode(model, shape):
    data = points("test", shape, count=601)
    task = task_of(model, test_data=lambda: data, metrics={"first": lambda output, _: output[:, 0].mean()})
    inputs, targets = data.tensors
    with torch.no_grad():
        output = build_model(task, 0).eval()(inputs)
    expected = {
        "loss": F.cross_entropy(output, targets).item(),
        "accuracy": (output.argmax(1) == targets).sum().item() / 601,
        "first": output[:, 0].mean().item(),
    }
    assert evaluate(task) == (pytest.approx(expected, rel=1e-5), 601)


SCORES = torch.tensor([[2.0, 0.0], [0.0, 2.0], [0.3, 0.0], [-1.0, 0.0]])
LABELS = torch.tensor([0, 1, 0, 0])  # The first three scores are right.


@pytest.mark.parametrize(
    ("loss", "inputs", "targets", "accuracy"),
    [
        (nn.CrossEntropyLoss(), SCORES, LABELS, 0.75),
        (lambda y, t: -y.log_softmax(1).gather(1, t[:, None]).mean(), SCORES, LABELS, 0.75),
        (F.cross_entropy, SCORES, F.one_hot(LABELS).float(), 0.75),
        (nn.CrossEntropyLoss(ignore_index=1), SCORES, LABELS, 2 / 3),
        (
            lambda y, t: F.cross_entropy(y.view(-1, 2), t.view(-1)),
            SCORES.view(2, 2, 2),
            LABELS.view(2, 2),
            0.75,
        ),
        (nn.BCEWithLogitsLoss(), SCORES[:, :1], torch.tensor([[1.0], [0.0], [1.0], [1.0]]), 0.75),
        (lambda y, t: F.binary_cross_entropy(y[:, 0].sigmoid(), 1.0 - t), SCORES, LABELS, 0.75),
        (F.binary_cross_entropy_with_logits, SCORES, F.one_hot(LABELS).float(), None),
        (F.mse_loss, SCORES, SCORES, None),
        (lambda y, t: F.mse_loss(y[:, 0], t.float()), SCORES[:, :1], LABELS, None),
        (lambda y, t: F.gaussian_nll_loss(y[:, 0], t, y[:, 1].exp()), SCORES, LABELS, None),
    ],
)
def test_accuracy_is_reported_for_classifiers_only(loss, inputs, targets, accuracy):
    task = task_of(
        lambda: Net(lambda net, x: x * net.scale, scale=nn.Parameter(torch.ones(()))),
        loss=loss,
        test_data=lambda: TensorDataset(inputs, targets),
    )
    assert evaluate(task).metrics.get("accuracy") == accuracy


def test_the_tasks_own_accuracy_wins():
    task = task_of(test_data=lambda: points("test"), metrics={"accuracy": lambda *_: 0.125})
    assert evaluate(task).metrics["accuracy"] == 0.125


def test_held_out_data_is_loaded_once_and_complements_a_random_training_split():
    parts = []

    def part(client, which):
        parts.append(random_split(points(client), [15, 5])[which])
        return parts[-1]

    task = task_of(
        client_data=lambda client: part(client, 0), client_test_data=lambda client: part(client, 1)
    )
    trainer_of(task).examples("a")
    evaluator = evaluator_of(task)
    assert [evaluator.evaluate(start(task_of()), "a").examples for _ in range(2)] == [5, 5]
    assert sorted(row for subset in parts for row in subset.indices) == list(range(20))


def test_evaluation_beside_training_disturbs_neither_ones_random_draws():
    task = task_of(
        lambda: Net(lambda net, x: net.body(x + torch.randn_like(x)), body=mlp()),
        test_data=lambda: points("test", count=3000),
    )
    work, state = LocalWork(1, 50, 4, 0.1), start(task)
    evaluator, trainer = evaluator_of(task), trainer_of(task)
    with ThreadPoolExecutor(1) as pool:
        evaluations = pool.map(evaluator.evaluate, [state] * 10)
        updates = trainer.train(state, work, CLIENTS)
    assert list(evaluations) == [evaluate(task)] * 10
    assert list(map(bits, updates)) == list(map(bits, train(task, work)[1]))


@pytest.mark.parametrize(
    ("fields", "client", "message"),
    [
        ({}, None, "no `test_data`"),
        ({"test_data": list}, "a", "no `client_test_data`"),
        ({"test_data": list}, None, r"test_data\(\) returned no examples"),
        (
            {"client_test_data": points, "metrics": {"raw": lambda y, _: y}},
            "a",
            "'raw' must return one number",
        ),
    ],
)
def test_a_task_that_cannot_be_evaluated_gets_a_message(fields, client, message):
    with pytest.raises(InputError, match=message):
        evaluate(task_of(**fields), client)
