"""Whole runs of models whose state is more than their trainable parameters and buffers."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fedtide
from fedtide.runtime.initial_model import initial_model
from fedtide_client.model.inspection.finding import Finding
from fedtide_client.model.inspection.trial import Trial
from fedtide_proto.errors import InputError, MismatchError
from fedtide_proto.messages.training import LocalWork
from support import layers
from support.training import Net, mlp, points, start, task_of, trainer_of

EXPERIMENT = {
    "rounds": 4,
    "clients": {"count": 3},
    "local": {"steps": 3, "engine": "single"},
    "strategy": {"name": "fedavg"},
}
KINDS = [
    "teacher",
    "target network",
    "buffer that starts as None",
    "plain tensor",
    "extra state",
    "sparse buffer",
    "lazy",
    "built on first use",
    *layers.LAYERS.keys() & {"scripted counter"},
    "logging",
]


def simulate(task, out, resume=False, **overrides):
    return fedtide.simulate(EXPERIMENT, overrides=overrides, task=task, out=out, resume=resume)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.metrics == second.metrics


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_such_state_has_the_same_bits_on_any_number_of_processes_and_after_a_resume(tmp_path):
    experiment = EXPERIMENT | {"task": {"name": f"{layers.__file__}:make_task", "kinds": KINDS}}
    simulated = fedtide.simulate(experiment, out=tmp_path / "simulated")
    fedtide.simulate(experiment, overrides={"rounds": 2}, out=tmp_path / "networked")
    assert_same(fedtide.run(experiment, out=tmp_path / "networked", resume=True, processes=2), simulated)
    assert simulated.model()[4].state["calls"] == 12


def teacher():
    return task_of(lambda: nn.Sequential(layers.Teacher(), nn.Linear(6, 3)), test_data=lambda: points("test"))


def test_a_stored_run_that_took_a_changing_parameter_for_frozen_resumes_and_carries_it(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(Trial, "finding", lambda trial: Finding(trial._layout))
        earlier.setattr("fedtide_client.model.local_model.checksums", lambda tensors: [[]] * len(tensors))
        stored = simulate(teacher(), tmp_path / "run", rounds=2).state_dict()
    simulate(teacher(), tmp_path / "run", resume=True, rounds=3)
    resumed = simulate(teacher(), tmp_path / "run", resume=True).state_dict()
    # Six steps of each client move the teacher by 1 - 0.9⁶ of its way to a student that moves little.
    way = stored["0.inner.weight"] - stored["0.teacher.weight"]
    moved = resumed["0.teacher.weight"] - stored["0.teacher.weight"]
    assert (moved * way).sum() / way.square().sum() == pytest.approx(1 - 0.9**6, abs=0.25)


def test_a_lazy_model_resumes_on_a_server_that_has_no_data():
    task = task_of(lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3)))
    layout, tried, _ = initial_model(task, 0, None, clients=["a"])
    again, shaped, _ = initial_model(task, 0, None, stored=layout.describe())
    assert again == layout
    assert all(map(torch.equal, shaped, tried))


def test_start_from_takes_frozen_tensors_that_its_file_lacks_from_the_model(tmp_path):
    task = task_of(lambda: nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 3)))
    head = {"1.weight": torch.ones(3, 6), "1.bias": torch.ones(3)}
    save_file(head, tmp_path / "head.safetensors")
    _, state, frozen = initial_model(task, 0, str(tmp_path / "head.safetensors"))
    assert state.parameters.tolist() == [1] * 21
    torch.testing.assert_close(frozen, initial_model(task, 0, None)[2], rtol=0, atol=0)
    save_file({"1.bias": torch.ones(3)}, tmp_path / "part.safetensors")
    with pytest.raises(InputError, match=r"1\.weight .* is missing"):
        initial_model(task, 0, str(tmp_path / "part.safetensors"))


def test_activations_that_a_model_keeps_for_a_log_never_travel():
    task = task_of(lambda: nn.Sequential(layers.Logging(), nn.Linear(6, 3)))
    assert initial_model(task, 0, None, clients=["a"])[0].deferred == []


def test_a_loss_that_keeps_statistics_has_them_carried():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, output, target):
            self.scale = self.scale / 2
            return self.scale * nn.functional.cross_entropy(output, target)

    task = task_of(loss=Scaled())
    trainer, state = trainer_of(task), start(task, ["a"])
    assert [u.float_buffers.item() for u in trainer.train(state, LocalWork(1, 3, 4, 0.1), ["a", "b"])] == [
        1 / 8
    ] * 2


class Renaming(nn.Linear):
    stage = "new"

    def get_extra_state(self):
        return {"stage": self.stage}

    def set_extra_state(self, state):
        self.stage = state["stage"]

    def forward(self, x):
        self.stage = "used"
        return super().forward(x)


class Growing(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("memory", torch.zeros(0, 6))

    def forward(self, x):
        self.memory = torch.cat([self.memory, x])
        return super().forward(x - self.memory.mean(0))


def with_a_schedule():
    def forward(net, x):
        net.schedule.steps += 1
        return net.body(x / net.schedule.steps)

    return Net(forward, schedule=SimpleNamespace(steps=0), body=mlp())


def remembering():
    return Net(lambda net, x: net.seen.append(0) or net.body(x * len(net.seen)), seen=[], body=mlp())


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (remembering, "seen"),
        (with_a_schedule, "schedule"),
        (lambda: Renaming(6, 3), "_extra_state.stage"),
        (lambda: Growing(6, 3), "memory"),
    ],
)
def test_state_that_matters_and_cannot_be_averaged_is_refused_before_round_1(model, name, tmp_path):
    with pytest.raises(InputError, match=f"forward changes '{name}'"):
        simulate(task_of(model), tmp_path)
    assert not (tmp_path / "rounds.jsonl").exists()


def unfreezing(when):
    def forward(net, x):
        net.steps += 1
        if when(net, x):
            net.first.requires_grad_(True)
        return net.body(net.first(x))

    return task_of(lambda: Net(forward, steps=0, first=nn.Linear(6, 6).requires_grad_(False), body=mlp()))


def test_a_model_that_unfreezes_a_layer_is_refused_before_round_1(tmp_path):
    with pytest.raises(InputError, match=r"unfreezes 'first\.bias'"):
        simulate(unfreezing(lambda net, _: net.steps == 50), tmp_path)
    assert not (tmp_path / "rounds.jsonl").exists()


def test_a_layer_that_is_unfrozen_after_the_trial_is_named():
    task = unfreezing(lambda _, x: len(x) == 5)
    trainer, state = trainer_of(task), start(task, ["a"])
    [failure], [update] = (trainer.train(state, LocalWork(1, 2, size, 0.1), ["a"]) for size in (5, 4))
    assert "unfreezes 'first.bias'" in str(failure)
    assert update.norm > 0


def test_an_exported_model_is_refused_before_round_1(tmp_path):
    task = task_of(lambda: torch.export.export(mlp(), (torch.zeros(32, 6),)).module())
    with pytest.raises(InputError, match=r"comes from torch\.export"):
        simulate(task, tmp_path)


def test_a_buffer_that_holds_nan_by_design_is_not_divergence(tmp_path):
    def model():
        net = Net(lambda net, x: net.body(x) + net.offsets.nan_to_num(), body=mlp())
        net.register_buffer("offsets", torch.tensor([torch.nan, 1, 2]))
        return net

    result = simulate(task_of(model), tmp_path, **{"strategy.name": "auto"})
    assert result.verdict == "complete"
    expected = torch.tensor([torch.nan, 1, 2])
    torch.testing.assert_close(result.state_dict(averaged=True)["offsets"], expected, equal_nan=True)


def test_a_client_that_sees_more_change_than_the_server_did_does_not_join():
    layout = initial_model(replace(teacher(), test_data=None), 0, None)[0]
    with pytest.raises(MismatchError, match=r"changes '0\.teacher\.weight' in forward"):
        trainer_of(teacher(), layout=layout).examples("a")


def test_a_frozen_parameter_that_changes_after_the_trial_is_named_and_reaches_no_other_client():
    def forward(net, x):
        net.scale.data += len(x) == 5
        return net.body(x * net.scale)

    task = task_of(lambda: Net(forward, scale=nn.Parameter(torch.ones(()), False), body=mlp()))
    trainer, work = trainer_of(task), LocalWork(1, 1, 4, 0.1)
    before, [failure], after = (
        trainer.train(start(task), w, ["a"]) for w in (work, replace(work, batch_size=5), work)
    )
    assert "changed the frozen scale" in str(failure)
    assert before[0].loss == after[0].loss


def test_a_model_that_takes_one_size_of_batch_is_tried_at_that_size(tmp_path):
    task = task_of(lambda: nn.Sequential(nn.Unflatten(0, (1, 32)), nn.Flatten(0, 1), nn.LazyLinear(3)))
    assert simulate(task, tmp_path).state_dict()["2.weight"].shape == (3, 6)


def test_scaffold_divides_by_the_steps_that_each_client_took(tmp_path):
    """Clients with 1 and 8 steps an epoch still end at the mean of their optima."""

    def data(client):
        return [(torch.ones(1), torch.full((1,), 10.0 * int(client)))] * (2 + 14 * int(client))

    task = task_of(lambda: nn.Linear(1, 1, bias=False), loss=nn.functional.mse_loss, client_data=data)
    experiment = {"rounds": 150, "clients": {"count": 2}, "local": {"epochs": 1, "batch_size": 2, "lr": 0.02}}
    result = fedtide.simulate(experiment, overrides={"strategy.name": "scaffold"}, task=task, out=tmp_path)
    assert result.state_dict()["weight"].item() == pytest.approx(5, abs=0.01)
    assert json.loads((tmp_path / "rounds.jsonl").read_text().splitlines()[0])["steps"] == 5
