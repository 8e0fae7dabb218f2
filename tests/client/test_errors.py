"""A trial may find that the task's code rejects its input. That is no pass, and nothing else is hidden."""

import errno

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedtide_client.errors import Attempt
from fedtide_client.model.inspection import memory, whole_set
from fedtide_client.model.inspection.finding import warn_once
from fedtide_client.training.fast.stacked import StackedEngine
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support.losses import ranking
from support.training import Net, distance, evaluator_of, mlp, points, start, task_of, train, trainer_of

WORK = LocalWork(1, 1, 4, 0.1)
NO_MEMORY = "DefaultCPUAllocator: can't allocate memory"


class OwnError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "caught", "caught_when_reading"),
    [
        (ValueError("one class"), True, True),
        (OwnError(), True, True),
        (Exception(), True, True),
        (
            RuntimeError("In TorchScript:\n    torch.backends.cudnn.enabled\nRuntimeError: bad shape"),
            True,
            True,
        ),
        (FileNotFoundError("a.png"), False, True),
        (NameError("typo"), False, True),
        (RuntimeError(NO_MEMORY), False, False),
        (RuntimeError("CUDA error: device-side assert triggered"), False, False),
        (OSError(errno.EIO, "Input/output error"), False, False),
        (MemoryError(), False, False),
        (SystemExit(), False, False),
    ],
)
def test_only_what_the_input_can_explain_is_caught(error, caught, caught_when_reading):
    def is_caught(**options):
        try:
            with Attempt(**options) as attempt:
                raise error
        except type(error):
            return False
        return attempt.error is error

    assert (is_caught(), is_caught(any_error=True)) == (caught, caught_when_reading)


def test_a_program_can_try_again_while_it_handles_a_lack_of_memory():
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        assert train(task_of(lambda: mlp(nn.PReLU())), WORK)[0] == "single"


def raising(error, when=lambda *_: True, otherwise=None):
    def function(*arguments):
        if when(*arguments):
            raise error
        return otherwise(*arguments)

    return function


def failing_on_few(error):
    return task_of(lambda: Net(raising(error, lambda _, x: len(x) != 5, lambda n, x: n.body(x)), body=mlp()))


def test_a_lack_of_memory_in_the_models_trial_passes_through():
    with pytest.raises(RuntimeError, match="allocate memory"):
        trainer_of(failing_on_few(RuntimeError(NO_MEMORY))).examples("a")


def test_a_model_that_cannot_be_tried_trains_with_a_warning(caplog):
    warn_once.cache_clear()
    assert train(failing_on_few(ValueError("only five")), LocalWork(1, 1, 5, 0.1))[1][0].norm > 0
    assert "could not be tried on client_data('a') (ValueError: only five)" in caplog.text


def test_a_lack_of_memory_in_a_fast_engine_is_reported_and_not_retried(monkeypatch):
    monkeypatch.setattr(StackedEngine, "train", raising(torch.OutOfMemoryError()))
    results = trainer_of(task_of(), together=True).train(start(task_of()), WORK, ["a", "b"])
    assert list(map(type, results)) == [torch.OutOfMemoryError] * 2


def evaluate(**fields):
    task = task_of(**{"test_data": lambda: points("test", count=600)} | fields)
    return evaluator_of(task).evaluate(start(task)).metrics


def test_a_lack_of_memory_in_a_metric_passes_through():
    metric = raising(MemoryError(), lambda _, target: len(target) > 256, F.cross_entropy)
    with pytest.raises(MemoryError):
        evaluate(metrics={"large": metric})


def test_a_metric_that_always_raises_is_not_taken_for_a_mean_of_nan(monkeypatch):
    monkeypatch.setattr(whole_set, "SMALL_BYTES", 0)
    monkeypatch.setattr(memory, "MOST_BYTES", 1000)
    with pytest.raises(KeyError, match="typo"):
        evaluate(metrics={"broken": raising(KeyError("typo"))})


def test_a_metric_that_rejects_the_made_up_rows_is_reported_with_a_warning(caplog):
    warn_once.cache_clear()
    metric = raising(ValueError(), lambda _, target: len(target) != 9, lambda *_: 0.5)
    assert evaluate(test_data=lambda: [(torch.ones(6), 0)] * 9, metrics={"picky": metric})["picky"] == 0.5
    assert "'picky' rejects the made-up rows" in caplog.text


def test_a_full_batch_stays_whole_if_its_gradient_cannot_be_checked():
    """With outputs so faint, the loss's value looks like a mean. It rejects a part of the sample."""

    def faint():
        return Net(lambda net, x: net.body(x) * 1e-7, body=nn.Linear(6, 3, bias=False))

    def step(loss):
        task = task_of(faint, loss=loss, client_data=lambda client: points(client, count=513))
        return train(task, LocalWork(1, 1, "full", 0.1), ["a"])[1][0].delta

    picky = raising(InputError(), lambda output, _: output.requires_grad and len(output) < 128, ranking)
    assert distance(step(picky), step(ranking)) < 1e-6
