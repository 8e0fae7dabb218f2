"""Whole simulated runs, through the Python API."""

import errno
import logging
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import fedtide
from fedtide_server.storage import checkpoint
from support import bowls
from support.processes import ledger

CENTRES = [[0.0], [1.0], [2.0], [9.0]]


@pytest.fixture
def simulate(tmp_path):
    def simulate(rounds=10, out="run", resume=False, overrides=None, **tables):
        experiment = bowls.experiment(CENTRES, rounds, **tables)
        return fedtide.simulate(experiment, out=tmp_path / out, resume=resume, overrides=overrides)

    return simulate


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_run_directory_repeats_the_run(simulate, tmp_path):
    result = simulate(task={"noise": 1.0}, evaluation={"every": 4})
    assert list(result.history["round"]) == [4, 8, 10]
    assert result.history.iloc[-1]["averaged_loss"] == result.metrics["averaged_loss"]
    again = fedtide.simulate(result.directory, out=tmp_path / "again")
    assert again.state_dict()["x"].dtype == torch.float64
    assert again.state_dict()["x"] == result.state_dict()["x"]


@pytest.mark.parametrize(("target", "optimum"), [("uniform", 3), ("examples", 6), ([1, 0, 3, 0], 1.5)])
def test_the_target_decides_the_optimum(simulate, target, optimum):
    result = simulate(60, task={"sizes": [1, 2, 2, 8]}, clients={"target": target}, local={"lr": 0.3})
    assert result.state_dict()["x"].item() == pytest.approx(optimum)


def test_a_round_with_nobody_online_counts(simulate):
    availability = {"join": {"0-3": 3}, "leave": {"3": 5}}
    lines = ledger(simulate(5, availability=availability).directory)
    assert [len(line["asked"]) for line in lines] == [0, 0, 4, 4, 3]
    assert (lines[2]["online"], lines[4]["offline"]) == (["0", "1", "2", "3"], ["3"])


def test_a_finished_run_is_extended_as_if_it_had_never_stopped(simulate):
    tables = {"task": {"noise": 1.0}, "strategy": {"name": "amplified", "amplification": 2, "period": 4}}
    simulate(6, **tables)
    extended, whole = simulate(13, resume=True, **tables), simulate(13, "whole", **tables)
    assert extended.metrics == whole.metrics
    assert [line["round"] for line in ledger(extended.directory)] == list(range(1, 14))


def test_refusals_change_nothing_in_the_directory(simulate):
    directory = simulate().directory
    before = files(directory)
    with pytest.raises(fedtide.InputError, match="already holds a run"):
        simulate()
    with pytest.raises(fedtide.InputError, match=r"local\.steps was 2 and is now 3"):
        simulate(20, resume=True, local={"steps": 3})
    with pytest.raises(fedtide.InputError, match="has done 10 rounds"):
        simulate(5, resume=True)
    assert files(directory) == before


def test_a_resume_may_change_the_period_only_with_the_cohort_or_the_schedule(simulate):
    def amplified(period):
        return {"name": "amplified", "amplification": 2, "period": period}

    simulate(4, strategy=amplified(2))
    with pytest.raises(fedtide.InputError, match=r"strategy\.period was 2 and is now 4"):
        simulate(8, resume=True, strategy=amplified(4), local={"lr": 0.01})
    result = simulate(8, resume=True, strategy=amplified(4), clients={"per_round": 1})
    assert ledger(result.directory)[4]["changes"]["settings"]["strategy.period"] == [2, 4]


def test_a_users_own_files_are_not_overwritten(simulate, tmp_path):
    (tmp_path / "experiment.toml").write_text("mine")
    with pytest.raises(fedtide.InputError, match="would overwrite"):
        simulate(out=".")
    assert (tmp_path / "experiment.toml").read_text() == "mine"


@pytest.mark.parametrize("damage", ["truncated", "header", "data"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_serves(simulate, damage):
    latest = simulate(server={"checkpoint_every": 4}).directory / "checkpoint/latest.safetensors"
    data = latest.read_bytes()
    flipped = data[:-1] + bytes([data[-1] ^ 1])
    latest.write_bytes(
        {"truncated": data[:-5], "header": data.replace(b"0.05", b"0.06"), "data": flipped}[damage]
    )
    with pytest.raises(fedtide.InputError, match=r"latest\.safetensors is damaged.*previous\.safetensors"):
        simulate(12, resume=True)
    latest.unlink()
    assert simulate(12, resume=True).metrics == simulate(12, "whole").metrics


def test_a_full_disk_leaves_the_last_checkpoint_whole(simulate, monkeypatch):
    def overflow(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    directory = simulate().directory
    before = files(directory / "checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save_file", overflow)
        with pytest.raises(fedtide.FedtideError, match=r"No space left.*--resume"):
            simulate(15, resume=True)
    assert files(directory / "checkpoint") == before
    assert simulate(15, resume=True).metrics == simulate(15, "whole").metrics


def test_a_run_can_start_from_anothers_model(simulate):
    first = simulate(3)
    second = simulate(4, "second", start_from=str(first.directory))
    assert second.state_dict()["x"] == simulate(7, "whole").state_dict()["x"]
    with pytest.raises(fedtide.InputError, match="is missing"):
        fedtide.simulate(
            "demo", overrides={"start_from": first.directory}, out=first.directory.parent / "demo"
        )


def test_inverse_probabilities_stay_right_under_over_selection_and_a_minimum(simulate):
    lines = ledger(
        simulate(
            1500,
            clients={"per_round": 2},
            availability={"kind": "bernoulli", "probability": [0.9, 0.9, 0.5, 0.3]},
            strategy={"name": "horvitz-thompson"},
            server={"over_select": 1, "min_replies": 2},
        ).directory
    )
    assert {len(line["weights"]) for line in lines} == {0, 2}
    assert {reason for line in lines for reason in line["missed"].values()} == {"surplus", "too-few"}
    assert {line["probabilities"] for line in lines} == {"estimated"}
    realised = [np.mean([line["weights"].get(id, 0) for line in lines]) for id in "0123"]
    assert realised == pytest.approx([0.25] * 4, rel=0.15)


def test_updates_over_the_norm_bound_are_rejected(simulate):
    [line] = ledger(simulate(1, server={"max_update_norm": 0.5}).directory)
    assert line["missed"] == {"3": "too-large"}


def test_a_run_in_which_every_client_fails_stops_and_can_be_resumed(simulate, tmp_path):
    failures = [tmp_path / f"fail-{client}" for client in range(4)]
    for failure in failures:
        failure.touch()
    with pytest.raises(fedtide.FedtideError, match="all rejected"):
        simulate(task={"switches": str(tmp_path)})
    for failure in failures:
        failure.unlink()
    assert simulate(resume=True, task={"switches": str(tmp_path)}).metrics == simulate(out="whole").metrics


def test_memory_past_the_budget_is_refused_or_bounded(simulate, caplog):
    tight = {"memory_budget_gb": 1e-9}
    with pytest.raises(fedtide.InputError, match="memory_budget_gb"):
        simulate(strategy={"name": "mifa"}, server=tight)
    with caplog.at_level(logging.WARNING, "fedtide"):
        result = simulate(80, strategy={"name": "auto"}, server=tight)
    assert "it will keep 12 copies of the model" in caplog.text
    assert result.state_dict()["x"].item() == pytest.approx(3, rel=0.01)


def test_auto_does_not_look_at_the_declared_schedule(simulate, tmp_path):
    (tmp_path / "trace.csv").write_text("time,0,1,2,3\n0,1,1,0,0\n3,0,0,1,1\n")
    declared = {"kind": "cycle", "groups": 2, "rounds_online": 3}
    traced = {"kind": "trace", "file": str(tmp_path / "trace.csv"), "round_seconds": 1}
    first, second = (simulate(50, a["kind"], availability=a, strategy={}) for a in (declared, traced))
    assert first.metrics == second.metrics


class Awkward(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.norm, self.drop, self.scale = nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Parameter(torch.tensor(1.0))
        self.register_buffer("allowed", torch.tensor([True, True, True, False]))
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))
        self.to(dtype)

    def forward(self, x):
        hidden = self.drop(self.norm(self.first(self.frozen(x.to(self.scale.dtype)))))
        return self.second(hidden * self.allowed) * self.scale + self.mask


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_awkward_models_come_through_amplification_and_a_resume_whole(tmp_path, dtype):
    def data(client):
        # The tiny variance would go negative if it were amplified.
        return TensorDataset(0.01 * torch.randn(3, 4), torch.arange(3))

    task = fedtide.Task(
        model=lambda: Awkward(dtype), loss=cross_entropy, client_data=data, test_data=lambda: data("")
    )
    experiment = {
        "clients": {"count": 4, "per_round": 2},
        "local": {"steps": 3, "batch_size": 8, "lr": 0.001},
        "strategy": {"name": "amplified", "amplification": 10},
    }
    early = fedtide.simulate(experiment | {"rounds": 3}, task=task, out=tmp_path / "run").state_dict()
    result = fedtide.simulate(experiment | {"rounds": 6}, task=task, out=tmp_path / "run", resume=True)
    whole = fedtide.simulate(experiment | {"rounds": 6}, task=task, out=tmp_path / "whole")
    assert result.metrics == whole.metrics
    fresh = Awkward(dtype).state_dict()
    for saved in result.state_dict(), result.state_dict(averaged=True):
        assert {k: (v.dtype, v.shape) for k, v in saved.items()} == {
            k: (v.dtype, v.shape) for k, v in fresh.items()
        }
        assert (saved["norm.running_var"] > 0).all()
        assert saved["norm.num_batches_tracked"] == 6 * 3
        assert torch.equal(saved["first.weight"], saved["second.weight"])
        assert not torch.equal(saved["first.weight"], early["first.weight"])
        assert all(torch.equal(saved[name], early[name]) for name in ("frozen.weight", "allowed", "mask"))


def test_a_loss_that_blows_up_without_overflowing_is_divergence(simulate):
    with pytest.raises(fedtide.DivergenceError, match="evaluation loss"):
        simulate(20, local={"lr": 2.5})


def test_divergence_under_privacy_names_the_noise(simulate):
    privacy = {"unit": "client", "epsilon": 1, "delta": 1e-5, "clip": 1e9}
    with pytest.raises(
        fedtide.DivergenceError, match=r"privacy noise, which grows with privacy\.clip = 1e\+09"
    ):
        simulate(5, privacy=privacy)


def test_evaluation_on_clients_gives_the_weighted_mean_the_worst_and_its_coverage(tmp_path):
    whole = bowls.make_task(CENTRES)
    task = fedtide.Task(
        model=whole.model,
        loss=whole.loss,
        client_data=whole.client_data,
        client_test_data=lambda client: [] if client == "0" else whole.client_data(client),
    )
    experiment = {"rounds": 2, "clients": {"count": 4, "target": [4, 3, 2, 1]}}
    result = fedtide.simulate(experiment, task=task, out=tmp_path)
    x = result.state_dict()["x"].item()
    losses = [(x - centre) ** 2 / 2 for [centre] in CENTRES[1:]]
    assert result.metrics["loss"] == pytest.approx(np.average(losses, weights=[3, 2, 1]))
    assert result.metrics["coverage"] == pytest.approx(0.6)
    assert next(iter(result.worst)) == "3"


def test_divergence_shows_without_test_data_and_a_sound_model_is_kept(tmp_path):
    task = replace(bowls.make_task([[2.0], [4.0]]), test_data=None)
    experiment = {"rounds": 30, "clients": {"count": 2}, "local": {"lr": 3, "steps": 1}}
    with pytest.raises(fedtide.DivergenceError, match="training loss"):
        fedtide.simulate(experiment, task=task, out=tmp_path)
    assert bowls.point(tmp_path) == [0.0]


def test_data_that_will_not_load_stops_a_simulation(tmp_path):
    task = replace(bowls.make_task([[2.0]]), test_data=None)
    with pytest.raises(IndexError):
        fedtide.simulate({"rounds": 3, "clients": {"count": 2}}, task=task, out=tmp_path)


def test_a_runs_own_file_does_not_pass_its_defaults_to_another_strategy(simulate, tmp_path):
    overrides = {"strategy.name": "cycle-scheduled", "clients.per_round": 1}
    result = fedtide.simulate(simulate().directory, overrides=overrides, out=tmp_path / "other")
    strategy = tomllib.loads((result.directory / "experiment.toml").read_text())["strategy"]
    assert (strategy["selection"], strategy["period"]) == ("balanced", 4)
