"""What a private run releases, and that no crash, resume or change of the roster lets it overspend."""

import itertools
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from torch import nn
from typer.testing import CliRunner

import fedtide
from fedtide.cli import app
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.runtime.run import Runner
from fedtide_proto.errors import InputError
from fedtide_server.loop import InterruptedRunError
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.storage import atomic
from fedtide_server.storage.run_directory import RunDirectory
from fedtide_strategies.privacy.stages import NoisyMean
from support import bowls
from support.private import CLIENT, EXAMPLE, SECURE, experiment, metadata
from support.processes import ledger
from support.scripted import ScriptedRun

NOISELESS = CLIENT | {"epsilon": 1e15}


class Crash(BaseException):
    """Nothing catches it, so the run leaves what a killed process would."""


def linear_task(scale=1.0, examples=lambda client: 8, **fields):
    def data(client):
        random = torch.Generator().manual_seed(int(client))
        return [(scale * torch.randn(3, generator=random), n % 2) for n in range(examples(client))]

    return fedtide.Task(
        model=lambda: nn.Linear(3, 2),
        loss=nn.CrossEntropyLoss(),
        client_data=data,
        client_test_data=data,
        **fields,
    )


@pytest.mark.parametrize("extra", [{}, {"server": {"compression": True}}, {"privacy": SECURE}])
def test_under_client_privacy_only_the_noisy_model_and_timing_depend_on_the_data(extra, tmp_path):
    def train(model, data, context):
        with torch.no_grad():
            model.weight += data[0][0]
        return {"loss": float(len(data)), "secret": float(data[0][0][0]), "steps": len(data)}

    tasks = (
        linear_task(train=train),
        linear_task(1e4, lambda client: 3 + int(client), train=train),
        linear_task(float("nan"), train=train),
    )
    tables = experiment(CLIENT | extra.get("privacy", {}), 8, per_round=4, server=extra.get("server", {}))
    released = []
    for number, task in enumerate(tasks):
        run, seen = tmp_path / str(number), []
        result = fedtide.simulate(
            tables, task=task, out=run, on_round=lambda line, seen=seen: seen.append(dict(line))
        )
        assert seen == ledger(run)
        lines = [
            {k: v for k, v in line.items() if k not in ("time", "seconds", "update_norm")} for line in seen
        ]
        released.append((lines, metadata(run), result.metrics, result.worst, result.left_out))
    assert released[0] == released[1] == released[2]


@pytest.mark.parametrize(
    ("privacy", "kept"),
    [
        ({}, {"norms", "losses", "train_loss", "examples", "metrics", "worst"}),
        (CLIENT, set()),
        (CLIENT | {"disclose": ["evaluations", "counts"]}, {"examples", "metrics", "worst"}),
        (EXAMPLE, {"norms"}),
        (SECURE, {"train_loss", "metrics"}),
        (EXAMPLE | SECURE, set()),
    ],
)
def test_the_ledger_holds_only_what_each_mode_covers_or_discloses(privacy, kept, tmp_path):
    fedtide.simulate(experiment(privacy, 4, 1), task=linear_task(), out=tmp_path)
    [line] = ledger(tmp_path)
    assert line.keys() & {"norms", "losses", "train_loss", "examples", "metrics", "worst"} == kept


@pytest.mark.parametrize("privacy", [CLIENT, EXAMPLE, CLIENT | SECURE])
def test_under_epochs_neither_the_wire_nor_the_ledger_nor_the_verdict_shows_a_clients_steps(
    privacy, tmp_path
):
    def released(name, examples):
        tables, told = experiment(privacy, 3, 2), []
        tables["local"] = {"epochs": 1, "batch_size": 4}
        scripted = ScriptedRun(tables, tmp_path / name / "run", task=linear_task(examples=examples))

        def record(id, request, reply):
            told.append((dict(request.content.get("config", {})), dict(reply.content.get("metrics", {}))))
            return reply

        scripted.grid.tamper = record
        left_out = scripted.run().left_out
        noisy = "update_norm", "norms", "epsilon"
        return told, left_out, [{k: v for k, v in line.items() if k not in noisy} for line in scripted.ledger]

    assert released("equal", lambda client: 8) == released("unequal", lambda client: 4 + 8 * int(client))


def test_the_same_seed_gives_other_noise(tmp_path):
    for name, privacy in itertools.product("ab", (CLIENT, EXAMPLE)):
        fedtide.simulate(experiment(privacy, 3, 1), out=tmp_path / name / privacy["unit"])
    for unit in "client", "example":
        assert bowls.point(tmp_path / "a" / unit) != bowls.point(tmp_path / "b" / unit)


@pytest.mark.parametrize("secure", [{}, SECURE], ids=["plain", "secure"])
def test_a_run_adds_as_much_noise_as_its_plan_says(secure, tmp_path):
    """Every update is 0, so the model is the sum of the noise."""
    task = fedtide.Task(
        model=lambda: bowls.Point([0.0] * 20_000),
        client_data=lambda client: [(torch.zeros(1), 0)],
        loss=lambda x, target: 0 * x.sum(),
    )
    tables = experiment(
        CLIENT | secure, 12, 9, per_round=3, strategy={"name": "fedavg"}, availability={"lost": 0.2}
    )
    result = fedtide.simulate(tables, task=task, out=tmp_path)
    plan = result.privacy["plan"]
    pairs = list(zip(plan["decays"], plan["scales"], strict=True))
    column = [1.0] + [sum(scale * decay**t for decay, scale in pairs) for t in range(8)]
    matrix = np.array([[column[i - j] if i >= j else 0 for j in range(9)] for i in range(9)])
    deviation = np.linalg.norm(matrix[:, [0, 3, 6]].sum(1)) / 1.666031
    expected = deviation * np.linalg.norm(np.linalg.inv(matrix).sum(0)) * CLIENT["clip"] / 3
    assert result.state_dict()["x"].std() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("clients", "added"),
    [({"target": [9, 1, 1, 1]}, ""), ({"target": "examples"}, ""), ({}, "4-19"), ({"per_round": 2}, "4-7")],
    ids=["listed", "examples", "grown", "grown-cohort"],
)
def test_the_noise_that_the_log_announces_is_what_the_model_gets(clients, added, tmp_path, caplog):
    task = fedtide.Task(
        model=lambda: bowls.Point([0.0] * 20_000),
        client_data=lambda client: [(torch.zeros(1), 0)] * (20 if client == "0" else 1),
        loss=lambda x, target: 0 * x.sum(),
    )
    privacy = CLIENT | {"rounds": 12, "disclose": ["counts"]}
    tables = experiment(privacy, 4, 3, clients=clients, strategy={"name": "fedavg"})
    with caplog.at_level("INFO", "fedtide"):
        result = fedtide.simulate(tables, task=task, out=tmp_path)
        if added:
            CliRunner().invoke(app, ["roster", "add", str(tmp_path), "--id", added])
            result = fedtide.simulate(tables | {"rounds": 9}, task=task, out=tmp_path, resume=True)
    announced = re.findall(r"It adds about (\S+) to each", caplog.text)
    assert len(announced) == 1 + bool(added)
    assert result.state_dict()["x"].std() == pytest.approx(float(announced[-1]), rel=0.06)
    assert "for each client, apart from the disclosed counts" in caplog.text


def test_after_the_roster_grows_the_step_is_still_the_mean_update(tmp_path):
    privacy = NOISELESS | {"clip": 9, "rounds": 2}
    tables = bowls.experiment([[4.0]] * 2 + [[7.0]] * 4, 1, privacy=privacy, local={"steps": 1, "lr": 1.0})
    tables["clients"]["count"] = 2
    fedtide.simulate(tables, out=tmp_path)
    CliRunner().invoke(app, ["roster", "add", str(tmp_path), "--id", "2-5"])
    fedtide.simulate(tables | {"rounds": 2}, out=tmp_path, resume=True)
    assert bowls.point(tmp_path) == pytest.approx([6])


@pytest.mark.parametrize("scale", [0.01, 3])
def test_without_a_clip_the_run_finds_one_with_or_without_secure_sums_or_a_resume(scale, tmp_path):
    centres = [[scale * n] for n in (8, 9, 10, 11, 12)]
    privacy = {key: value for key, value in NOISELESS.items() if key != "clip"} | {"rounds": 30}

    def tables(rounds, **more):
        return bowls.experiment(centres, rounds, privacy=privacy | more, local={"lr": 0.2})

    fedtide.simulate(tables(7), out=tmp_path / "plain")
    fedtide.simulate(tables(30), out=tmp_path / "plain", resume=True)
    fedtide.simulate(tables(30, **SECURE), out=tmp_path / "simulated")
    ScriptedRun(tables(30, **SECURE), tmp_path / "masked").run()
    steps = [
        [line["update_norm"] for line in ledger(tmp_path / out)[:12]]
        for out in ("plain", "simulated", "masked")
    ]
    assert steps[1:] == [pytest.approx(steps[0], rel=1e-3)] * 2
    assert bowls.point(tmp_path / "plain") == pytest.approx([10 * scale], rel=0.01)


def test_a_compressed_update_is_clipped_after_it_is_decoded(tmp_path):
    """Rounding lengthens an update by about 2%."""
    tables = experiment(NOISELESS, 1, 1, 4000, strategy={"name": "fedavg"}, server={"compression": True})
    assert fedtide.simulate(tables, out=tmp_path).state_dict()["x"].norm() == pytest.approx(0.5, rel=1e-5)


def test_epsilon_is_in_the_ledger_run_json_the_log_and_prometheus_as_it_grows(tmp_path, caplog):
    metrics, stored = Metrics(), []
    runner = Runner(
        Prepared.of(load_experiment(experiment(CLIENT | {"rounds": 12}, per_round=2))),
        RunDirectory(tmp_path, "new"),
        metrics=metrics,
        observers=[lambda line: stored.append(metadata(tmp_path)["privacy"]["epsilon"])],
    )
    with caplog.at_level("INFO", "fedtide"):
        result = runner.simulate()
    assert stored == sorted(stored) == [line["epsilon"] for line in ledger(tmp_path)]
    assert 0 < stored[0] < stored[-1] == result.privacy["epsilon"] < 8
    assert f"fedtide_privacy_epsilon {stored[-1]}" in generate_latest(metrics.registry).decode()
    assert f"ε = {stored[0]} of 8 spent" in caplog.text


def test_a_run_can_be_extended_only_as_far_as_its_plan(tmp_path):
    fedtide.simulate(experiment(CLIENT | {"rounds": 8}, rounds=4, per_round=2), out=tmp_path)
    plan = metadata(tmp_path)["privacy"]["plan"]
    for overrides, message in (
        ({"rounds": 9}, "spread over 8 rounds"),
        ({"rounds": 9, "privacy.rounds": 9}, "privacy.rounds was 8"),
        ({"privacy.epsilon": 9}, "privacy.epsilon was 8"),
    ):
        with pytest.raises(InputError, match=message):
            fedtide.simulate(tmp_path, overrides=overrides, resume=True)
    with pytest.raises(InputError, match=r"privacy\.clip was"):
        fedtide.simulate(experiment(None, per_round=2), out=tmp_path, resume=True)
    result = fedtide.simulate(tmp_path, overrides={"rounds": 8, "clients.per_round": 6}, resume=True)
    assert (result.privacy["epsilon"], result.privacy["plan"]) == (8, plan)


def test_an_older_checkpoint_is_neither_kept_nor_resumed(tmp_path):
    run, tables = tmp_path / "run", experiment(CLIENT | {"rounds": 6}, rounds=2)
    fedtide.simulate(tables, out=run)
    shutil.copy(run / "checkpoint/latest.safetensors", tmp_path / "old")
    fedtide.simulate(tables | {"rounds": 3}, out=run, resume=True)
    assert not (run / "checkpoint/previous.safetensors").exists()
    assert (run / "checkpoint/latest.safetensors").stat().st_mode & 0o077 == 0
    shutil.copy(tmp_path / "old", run / "checkpoint/latest.safetensors")
    with pytest.raises(InputError, match="older than the ledger"):
        fedtide.simulate(tables | {"rounds": 6}, out=run, resume=True)


def test_a_crash_at_any_write_never_has_a_released_round_computed_again(tmp_path, monkeypatch):
    """A round counts as released once a file, an observer or a client could have seen it."""
    tables = experiment(
        CLIENT | {"disclose": ["evaluations"]}, 3, 3, evaluation={"every": 1, "keep_best": "averaged_loss"}
    )
    sync, apply = atomic.sync, NoisyMean.apply
    for crash_at in itertools.count():
        run, released, syncs = tmp_path / str(crash_at), {0}, itertools.count()

        def crashing(path, syncs=syncs, crash_at=crash_at):
            if next(syncs) == crash_at:
                raise Crash
            sync(path)

        def computing(self, state, step, released=released):
            assert step.round.number > max(released)
            return apply(self, state, step)

        def start(run=run, released=released):
            scripted = ScriptedRun(tables, run, start="either", task=linear_task())

            def seen(id, request, reply):
                kind, round = request.metadata.message_type, int(request.metadata.group_id or 0)
                released.add(round - (kind == "train"))
                return reply

            scripted.grid.tamper = seen
            return scripted.run()

        monkeypatch.setattr(atomic, "sync", crashing)
        monkeypatch.setattr(NoisyMean, "apply", computing)
        try:
            start()
            break
        except Crash:
            released.update(line["round"] for line in ledger(run))
        if ledger(run):
            assert metadata(run)["privacy"]["epsilon"] >= ledger(run)[-1]["epsilon"]
        assert start().privacy["epsilon"] == 8
        assert [line["round"] for line in ledger(run)] == [1, 2, 3]
    assert crash_at > 30


def test_a_stop_while_clients_evaluate_keeps_the_round_that_they_were_sent(tmp_path):
    tables = experiment(CLIENT | {"disclose": ["evaluations"]}, 3, 4, evaluation={"every": 2})
    scripted = ScriptedRun(tables, tmp_path, task=linear_task())
    scripted.grid.seconds = lambda id, request: float(request.metadata.message_type in ("train", "evaluate"))
    scripted.grid.at(2.5, lambda: scripted.grid.interrupt(InterruptedRunError(2)))
    with pytest.raises(InterruptedRunError):
        scripted.run()
    with RunDirectory(tmp_path, "resume") as directory:
        assert directory.checkpoint().snapshot.state.round == len(ledger(tmp_path)) == 2


AVAILABILITY = st.one_of(
    st.builds(dict, kind=st.just("bernoulli"), probability=st.floats(0.3, 1), lost=st.floats(0, 0.5)),
    st.builds(dict, kind=st.just("cycle"), groups=st.integers(1, 3), rounds_online=st.integers(1, 5)),
)
LEG = st.tuples(
    st.integers(1, 6),
    st.integers(1, 6),
    AVAILABILITY,
    st.lists(st.tuples(st.sampled_from(["add", "remove"]), st.integers(2, 7)), max_size=3),
)


@settings(max_examples=15)
@given(
    st.integers(1, 4),
    st.integers(1, 5),
    st.sampled_from(["auto", "fedavg"]),
    st.lists(LEG, min_size=2, max_size=4),
)
def test_no_client_goes_beyond_its_turns_through_absences_losses_and_restarts(turns, separation, name, legs):
    privacy = CLIENT | {"turns": turns, "separation": separation}
    with tempfile.TemporaryDirectory() as folder:
        run, seen = Path(folder), []
        for number, (length, per_round, availability, changes) in enumerate(legs):
            last = len(seen) + length

            def crash(line, last=last):
                seen.append(dict(line))
                if len(seen) == last:
                    raise Crash

            tables = experiment(
                privacy, 6, 30, per_round=per_round, availability=availability, strategy={"name": name}
            )
            with pytest.raises(Crash):
                fedtide.simulate(tables, task=linear_task(), out=run, resume=number > 0, on_round=crash)
            for verb, id in changes:
                CliRunner().invoke(app, ["roster", verb, folder, "--id", str(id)])
    rounds = {json.dumps([line["round"], line["weights"], line["update_norm"]]) for line in seen}
    assert len(rounds) == seen[-1]["round"]
    for id in map(str, range(8)):
        taken = sorted({line["round"] for line in seen if id in line["weights"]})
        assert len(taken) <= turns
        assert all(np.diff(taken) >= separation)


def test_on_shifts_the_default_ends_at_the_optimum_across_a_resume_where_fedavg_swings(tmp_path):
    shifts = {"kind": "cycle", "groups": 2, "rounds_online": 4}
    privacy = NOISELESS | {"clip": 10, "rounds": 120, "turns": 120, "separation": 1}
    tables = bowls.experiment(
        [[0.0], [10.0]], 120, availability=shifts, privacy=privacy, clients={"per_round": 1}
    )
    fedtide.simulate(tables, out=tmp_path / "fedavg")
    fedtide.simulate(tables | {"strategy": {}, "rounds": 115}, out=tmp_path / "auto")
    fedtide.simulate(tmp_path / "auto", overrides={"rounds": 120}, resume=True)
    assert bowls.point(tmp_path / "auto") == pytest.approx([5], abs=0.1)
    assert bowls.point(tmp_path / "fedavg")[0] > 5.9
