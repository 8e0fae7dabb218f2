import pytest
import torch
from flwr.app import ConfigRecord, MetricRecord, RecordDict
from torch import nn

from fedtide.experiment.local_work import LocalSchedule
from fedtide_client.model.inspection.layout import layout_of
from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import LocalWork, NativeFormat, Update

FORMAT = NativeFormat(layout_of(nn.Linear(1, 1)))


def reply(**fields):
    return training.write_update(Update(torch.ones(2), torch.ones(0), torch.ones(0).long(), 5, 0.5, **fields))


def test_an_update_carries_its_steps_and_its_own_metrics():
    update = FORMAT.read_update(reply(steps=7, metrics={"kl": 0.25, "num-examples": 1.0}), None)
    assert (update.examples, update.steps, update.metrics) == (5, 7, {"kl": 0.25, "num-examples": 1.0})


@pytest.mark.parametrize(
    "records",
    [
        {"metrics": MetricRecord({"num-examples": 5, "loss": 0.5, "steps": -1})},
        {"metrics": MetricRecord({"num-examples": 5, "loss": 0.5, "steps": 1.5})},
        {"own-metrics": MetricRecord({"kl": [1.0]})},
        {"own-metrics": ConfigRecord({"kl": "low"})},
        {"own-metrics": MetricRecord({str(number): 1.0 for number in range(201)})},
    ],
)
def test_invalid_steps_or_metrics_are_malformed(records):
    with pytest.raises(MalformedError):
        FORMAT.read_update(RecordDict({**reply(), **records}), None)


def test_local_work_travels_whole():
    work = LocalWork(3, 0, 8, 0.1, optimizer="adamw", epochs=2, accumulate=4, precision="bfloat16")
    assert training.read_work(RecordDict({"config": training.write_work(work)})) == work


def step_sizes(rounds, warmup=0, decay=1.0, **fields):
    work, first = LocalWork(0, 1, 1, 2.0), LocalWork(warmup, 1, 1, 9.0)
    schedule = LocalSchedule(work, first, decay, 1, rounds=rounds, **fields)
    return [schedule(round).lr for round in range(1, rounds + 1)]


def test_the_cosine_schedule_is_that_of_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    scheduler, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12), []
    for _ in range(12):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert step_sizes(12, shape="cosine") == pytest.approx(expected)


def test_the_step_size_rises_after_the_warmup_table_and_then_falls():
    assert step_sizes(7, warmup=1, shape="linear", lr_warmup=2) == [9, 1, 2, 2, 1.5, 1, 0.5]
    assert step_sizes(4, decay=0.5, lr_warmup=2) == [1, 2, 2, 1]
    assert step_sizes(2, shape="cosine", lr_warmup=4) == [0.5, 1]
