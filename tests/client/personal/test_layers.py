import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedtide
from fedtide_client.handlers.app import Handlers, client_app
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_proto.messages.training import to_tensor
from support.differing_sites import OFFSETS, SLOPE, line_rows, lines, lines_experiment, simulate, tables
from support.scripted import ScriptedRun

SHIFTS = {
    "availability.kind": "cycle",
    "availability.groups": 2,
    "availability.rounds_online": 4,
    "rounds": 80,
}
WIDE = {"privacy.epsilon": 1e6, "privacy.delta": 1e-5, "privacy.clip": 20.0}


def own_loop(model, data, context):
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), context.lr), data.tensors
    for _ in range(context.steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


def offsets(result):
    return [result.model(client=client).offset.item() for client in OFFSETS]


def delivered(site):
    """By client, where the four share one folder."""
    [study] = (site / "studies").iterdir()
    others = {path.parent.name[0]: load_file(path) for path in study.glob("delivered/*/model.safetensors")}
    return {(study / "client").read_text(): load_file(study / "model.safetensors")} | dict(
        sorted(others.items())
    )


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({}, {}),
        ({"local.engine": "single", "server.compression": True}, {}),
        ({}, {"train": own_loop}),
        (SHIFTS, {}),
        ({"strategy.name": "scaffold"}, {}),
        ({"strategy.attackers": 1}, {}),
        ({"availability.seconds": [1, 1, 2, 3], "server.buffer": 2, "rounds": 100}, {}),
        ({"privacy.secure_aggregation": True}, {}),
        ({**WIDE, "privacy.unit": "client", "privacy.epsilon": 1e12}, {}),
        ({**WIDE, "privacy.unit": "example", "rounds": 15, "local.lr": 0.15}, {}),
    ],
    ids=[
        "auto",
        "single",
        "own loop",
        "shifts",
        "scaffold",
        "attackers",
        "late",
        "secure",
        "client",
        "example",
    ],
)
def test_each_site_finds_its_own_offset_and_all_find_the_slope(tmp_path, keys, changes):
    result = simulate(tmp_path, lines(**changes), lines_experiment(**keys))
    assert offsets(result) == pytest.approx(list(OFFSETS.values()), abs=0.1)
    assert result.state_dict()["body.weight"][0].tolist() == pytest.approx(SLOPE.tolist(), abs=0.1)
    assert result.state_dict()["offset"] == 0


def test_a_client_that_never_trained_has_the_initial_values(tmp_path, caplog):
    result = simulate(tmp_path, lines(), lines_experiment(rounds=2, **{"availability.join": {"d": 9}}))
    assert [offset == 0 for offset in offsets(result)] == [False, False, False, True]
    assert "Client d has not trained" in caplog.text


def test_dp_sgd_clips_the_personal_gradient_together_with_the_shared_one(tmp_path):
    keys = {**WIDE, "privacy.unit": "example", "privacy.clip": 0.01, "local.batch_size": "full", "rounds": 1}
    result = simulate(tmp_path, lines(), lines_experiment(**keys))
    assert 0 < max(map(abs, offsets(result))) < 4 * 0.05 * 0.01


def test_a_run_with_dp_sgd_does_not_go_on_from_layers_that_were_trained_without_noise(tmp_path):
    simulate(tmp_path / "open", lines(), lines_experiment())
    keys = {"start_from": str(tmp_path / "open"), "rounds": 1, "local.lr": 1e-6}
    assert offsets(simulate(tmp_path / "on", lines(), lines_experiment(**keys)))[0] == pytest.approx(
        -3, abs=0.1
    )
    private = simulate(
        tmp_path / "private", lines(), lines_experiment(**keys, **WIDE, **{"privacy.unit": "example"})
    )
    assert offsets(private)[0] == pytest.approx(0, abs=0.01)


def test_a_resumed_simulation_and_one_on_workers_have_the_same_bits(tmp_path):
    keys = lines_experiment(**SHIFTS | {"rounds": 12})
    whole = simulate(tmp_path / "whole", lines(), keys)
    simulate(tmp_path / "parts", lines(), keys | {"rounds": 6})
    shutil.rmtree(tmp_path / "parts/personal")  # As after a crash, which leaves only the checkpoint.
    resumed = simulate(tmp_path / "parts", lines(), keys, resume=True)
    for other in resumed, simulate(tmp_path / "workers", lines(), keys, workers=2):
        assert offsets(other) == offsets(whole)
        assert torch.equal(other.state_dict()["body.weight"], whole.state_dict()["body.weight"])


def test_personal_statistics_stay_at_a_site_even_under_client_level_privacy(tmp_path):
    task = lines(model=lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)))
    keys = {
        **WIDE,
        "privacy.unit": "client",
        "local.personal": ["0"],
        "rounds": 15,
        "local.batch_size": "full",
    }
    result = simulate(tmp_path / "kept", task, lines_experiment(**keys))
    for client in "ad":
        expected = line_rows(client).tensors[0].mean(0)
        torch.testing.assert_close(result.model(client=client)[0].running_mean, expected, atol=0.01, rtol=0)
    with pytest.raises(fedtide.InputError, match=r"0\.running_mean"):
        simulate(tmp_path / "sent", task, lines_experiment(**keys | {"local.personal": ["0.weight"]}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"local.personal": ["head.*"]}, r"'head\.\*' matches no tensor.*body\.weight, offset"),
        ({"local.personal": ["*"]}, "no parameter to share"),
        ({"probes.every": 2}, "Remove .probes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(fedtide.InputError, match=message):
        simulate(tmp_path, lines(), lines_experiment(**keys))


def scripted(folder, start="new", **keys):
    return ScriptedRun(tables(lines_experiment(**keys)), folder / "run", start=start, task=lines())


def restart(run, folder):
    policy = SitePolicy(folder=SiteFolder(folder))
    run.grid.disconnect(*OFFSETS)
    run.grid.app = client_app(Handlers(lines(), {}, "cpu", policy))
    run.grid.connect(*OFFSETS)


def test_real_sites_keep_their_layers_over_restarts_and_reach_the_simulations_bits(tmp_path):
    keys = {"strategy.name": "fedavg", "rounds": 10}
    run = scripted(tmp_path, **keys | {"rounds": 5})
    run.run()
    scripted(tmp_path, "resume", **keys).run()
    expected = simulate(tmp_path / "simulated", lines(), lines_experiment(**keys))
    shutil.rmtree(tmp_path / "studies" / run.prepared.study.hash)
    assert [model["offset"].item() for model in delivered(tmp_path).values()] == offsets(expected)


def test_a_site_that_lost_its_folder_says_so_and_catches_up(tmp_path, caplog):
    run = scripted(tmp_path)
    run.grid.at(15.5, lambda: restart(run, tmp_path / "new"))
    assert run.run().verdict == "complete"
    said = [
        r.getMessage()
        for r in caplog.records
        if r.levelno == logging.WARNING and "initial values" in r.getMessage()
    ]
    assert len(said) == 4
    assert delivered(tmp_path / "new")["d"]["offset"] == pytest.approx(5, abs=0.1)


def test_a_new_run_of_the_same_study_starts_afresh(tmp_path):
    scripted(tmp_path, rounds=2).run()
    first = delivered(tmp_path)["a"]["offset"]
    shutil.rmtree(tmp_path / "run")
    scripted(tmp_path, rounds=2).run()
    assert delivered(tmp_path)["a"]["offset"] == first


def test_the_server_receives_the_shared_tensors_alone(tmp_path):
    run, received = scripted(tmp_path, rounds=3), []
    run.grid.tamper = lambda id, request, reply: received.append(reply) or reply
    result = run.run()
    arrays = [
        (n, a) for reply in received for r in reply.content.array_records.values() for n, a in r.items()
    ]
    assert [(name, len(to_tensor(array))) for name, array in arrays] == [("parameters", 2)] * 12
    with pytest.raises(fedtide.InputError, match="stays at that site"):
        result.model(client="a")


def test_a_site_refuses_a_server_that_asks_for_what_its_own_file_keeps(tmp_path, caplog):
    run = scripted(tmp_path, **{"local.personal": [], "clients.names": ["a"]})
    run.grid.app = client_app(Handlers(lines(), {}, "cpu", SitePolicy(personal=["offset"])))
    run.grid.at(5, lambda: run.grid.interrupt(TimeoutError()))
    with pytest.raises(TimeoutError):
        run.run()
    assert "keeps offset to itself" in caplog.text
