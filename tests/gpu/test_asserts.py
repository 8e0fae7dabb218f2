"""A device-side assert ends all work on a GPU. No trial may cause one, and a real one names its client."""

import subprocess

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedtide_proto.errors import InputError
from support import free_address, gpu
from support.gpu import COMMAND, ENVIRONMENT, on_a_spare_gpu, relabelled, simulate, simulate_with_a_bad_label
from support.training import Net, points, task_of

PRIVATE = {"privacy": {"unit": "example", "epsilon": 4, "delta": 1e-5, "clip": 0.5}}
FROM_1 = {
    "client_data": relabelled(lambda labels, _: labels + 1),
    "loss": lambda output, target: F.cross_entropy(output, target - 1),
}


class Shares(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.sum(1, keepdim=True)).tanh().squeeze(1) / 4 + 0.5


def without_a_loss_that_fits(model, data, context):
    inputs, labels = (tensor.to(context.device) for tensor in data.tensors)
    F.cross_entropy(model(inputs), labels - 1).backward()
    torch.optim.SGD(model.parameters(), context.lr).step()


def of_pairs(output, places):
    return F.cross_entropy(output @ output.T, places)


@pytest.mark.parametrize(
    ("fields", "overrides"),
    [
        (FROM_1, {}),
        (FROM_1, PRIVATE),
        (
            {
                "model": lambda: Shares(6, 1),
                "loss": nn.BCELoss(),
                "client_data": relabelled(lambda y, _: y / 2),
            },
            {},
        ),
        (
            {
                "model": lambda: Net(lambda net, x: net.table(x - 1), table=nn.Embedding(3, 3)),
                "client_data": lambda client: [(y + 1, y) for _, y in points(client)],
            },
            {},
        ),
        ({"client_data": FROM_1["client_data"], "train": without_a_loss_that_fits}, {}),
        (
            {
                "test_data": lambda: relabelled(lambda labels, _: labels.clamp(min=1))("test"),
                "metrics": {"hits": lambda output, target: F.one_hot(target - 1, 2).float().mean()},
            },
            {},
        ),
        (
            {
                "loss": of_pairs,
                "collate": lambda rows: (torch.stack([x for x, _ in rows]), torch.arange(len(rows))),
                "client_data": lambda client: list(points(client, count=300)),
            },
            {"local.batch_size": "full", "clients.count": 1},
        ),
    ],
    ids=[
        "labels from 1",
        "under DP-SGD",
        "0/0 into BCE",
        "tokens from 1",
        "own loop",
        "metric",
        "full batch",
    ],
)
def test_made_up_values_that_the_task_cannot_take_raise_no_assert(fields, overrides):
    assert simulate(task_of(**fields), overrides).verdict == "complete"


@pytest.mark.parametrize(
    ("bad", "overrides", "message"),
    [
        ("client_data", {}, r"^Training client 1 left the GPU unusable.*out of bounds"),
        ("client_data", {"local.engine": "single"}, "^Training client 1 left"),
        ("client_data", PRIVATE, "client 1 left"),
        ("client_test_data", {}, "^Evaluating client 1 left"),
    ],
)
def test_the_api_raises_and_names_the_client(bad, overrides, message):
    with pytest.raises(InputError, match=message):
        on_a_spare_gpu(simulate_with_a_bad_label, bad, overrides)


def test_a_client_process_exits_and_names_the_client(tmp_path):
    (tmp_path / "task.py").write_text("from support.gpu import make_task")
    (tmp_path / "experiment.toml").write_text(
        'rounds = 9\nclients.count = 3\ntask.name = "task.py:make_task"'
    )
    address = free_address()
    server = [*COMMAND, "server", "experiment.toml", "--listen", address, "--device", "cpu"]
    client = [*COMMAND, "client", "experiment.toml", "--server", address, "--id", "0,1,2"]
    with subprocess.Popen(server, cwd=tmp_path, env=ENVIRONMENT, stderr=subprocess.DEVNULL) as serving:
        try:
            done = subprocess.run(
                client, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=200
            )
        finally:
            serving.kill()
    assert done.returncode == 2, done.stderr
    assert f"on {gpu.GPU}" in done.stderr
    assert "Training client 1 left the GPU unusable" in done.stderr
    assert "client 2" not in done.stderr.lower()
