"""Spooled replies, rounds applied in place, the memory estimate and frozen bases, on small models."""

import json
import sys

import psutil
import pytest
import torch
from torch import nn

import fedtide
from fedtide.runtime import memory_estimate, start
from fedtide_server.loop import InterruptedRunError
from fedtide_server.transport import spool
from support.methods import METHODS
from support.processes import ledger
from support.scripted import ScriptedRun
from support.training import points, task_of


def make_task(base: int = 0, width: int = 2000):
    """A frozen layer that `base` draws, then a trained one."""

    def model():
        with torch.random.fork_rng():
            torch.manual_seed(base)
            frozen = nn.Linear(6, width).requires_grad_(False)
        return nn.Sequential(frozen, nn.AdaptiveAvgPool1d(8), nn.Linear(8, 3))

    return task_of(model, client_test_data=points)


def experiment(rounds=3, task=(), **tables):
    clients = {"count": 3, "own_options": ["base"]}
    return {
        "rounds": rounds,
        "task": {"name": f"{__file__}:make_task", **dict(task)},
        "clients": clients,
        **tables,
    }


def same(first, second):
    return all(
        torch.equal(tensor, second.state_dict(a)[name])
        for a in (False, True)
        for name, tensor in first.state_dict(a).items()
    )


@pytest.mark.parametrize("name", METHODS)
def test_rounds_applied_in_place_give_the_same_bits(tmp_path, monkeypatch, name):
    tables = {
        "strategy": METHODS[name],
        "availability": {"kind": "bernoulli", "probability": 0.4},
        "local": {"steps": 1},
    }
    copied = fedtide.simulate(experiment(30, {"width": 8}, **tables), out=tmp_path / "copied")
    monkeypatch.setattr(start, "LARGE_PARAMETERS", 0)
    assert same(copied, fedtide.simulate(experiment(30, {"width": 8}, **tables), out=tmp_path / "in place"))


def test_a_round_applied_in_place_is_saved_whole_when_its_evaluation_is_interrupted(tmp_path, monkeypatch):
    monkeypatch.setattr(start, "LARGE_PARAMETERS", 0)
    run = ScriptedRun(experiment(30), tmp_path / "run")
    run.grid.seconds = lambda id, request: 1 if request.metadata.group_id else 0
    run.grid.at(49.5, lambda: run.grid.interrupt(InterruptedRunError(15)))
    with pytest.raises(InterruptedRunError):
        run.run()
    assert len(run.ledger) == 25
    resumed = ScriptedRun(experiment(30), run.out, start="resume").run()
    assert same(resumed, ScriptedRun(experiment(30), tmp_path / "whole").run())


@pytest.mark.parametrize("compression", [False, True])
def test_replies_that_wait_on_disk_give_the_same_bits(tmp_path, monkeypatch, compression):
    overrides, written = {"rounds": 4, "server.compression": compression}, []
    held = fedtide.run("demo", overrides=overrides, out=tmp_path / "held", processes=1)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    monkeypatch.setattr(spool, "SMALLEST_BYTES", 0)
    write = spool.FilePart.write
    monkeypatch.setattr(spool.FilePart, "write", lambda *arguments: written.append(write(*arguments)))
    assert same(held, fedtide.run("demo", overrides=overrides, out=tmp_path / "spooled", processes=1))
    assert len(written) >= 16


def test_a_run_that_cannot_fit_is_refused_with_its_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_estimate, "_memory_limit", lambda: 0.45e9)
    task = task_of(lambda: nn.Linear(6, 2_000_000))
    with pytest.raises(fedtide.InputError, match=r"needs 1\.0 GB .* before .* 10 copies of the 56 MB"):
        fedtide.simulate({"rounds": 1, "clients": {"count": 1}}, task=task, out=tmp_path)
    monkeypatch.setattr(memory_estimate, "_memory_limit", lambda: 1.2e9)
    experiment = {"rounds": 1, "clients": {"count": 2}, "strategy": {"name": "fedadam"}}
    with pytest.raises(
        fedtide.InputError, match=r"about 1\.4 GB .* 6 for the strategy .* 2 for the simulated"
    ):
        fedtide.simulate(experiment, task=task, out=tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces this limit.")
def test_a_limit_on_addresses_leaves_only_what_is_not_reserved_yet(monkeypatch):
    own = psutil.Process().memory_info()
    limits = {psutil.RLIMIT_AS: own.vms + 10**8, psutil.RLIMIT_DATA: psutil.RLIM_INFINITY}
    monkeypatch.setattr(psutil.Process, "rlimit", lambda _, kind: (limits[kind], limits[kind]))
    assert memory_estimate._memory_limit() == pytest.approx(own.rss + 10**8, rel=0.02)


@pytest.mark.parametrize(("clients_base", "sendings"), [(0, 0), (1, 1)])
def test_a_frozen_base_travels_only_to_a_process_that_lacks_it_and_only_once(
    tmp_path, clients_base, sendings
):
    run, carried = ScriptedRun(experiment(6), tmp_path / "run"), set()
    run.grid.app = ScriptedRun(experiment(task={"base": clients_base}), tmp_path / "unused").grid.app
    run.grid.tamper = lambda id, request, reply: (
        carried.update([run.grid.now] * ("frozen" in request.content)) or reply
    )
    run.grid.at(2, lambda: (run.grid.disconnect("1"), run.grid.connect("1")))
    result = run.run()
    assert len(carried) == sendings
    assert result.metrics["loss"] == pytest.approx(
        fedtide.simulate(experiment(6), out=tmp_path / "own").metrics["loss"], rel=0.05
    )


def test_without_save_frozen_the_base_is_never_written_and_everything_still_opens(tmp_path, fedtide):
    from fedtide import simulate

    whole = simulate(experiment(4), out=tmp_path / "whole")
    simulate(experiment(2, save_frozen=False), out=tmp_path / "run")
    light = simulate(tmp_path / "run", overrides={"rounds": 4}, resume=True)
    assert max(path.stat().st_size for path in light.directory.rglob("*.safetensors")) < 2000 * 6 * 4
    assert list(light.state_dict()) == ["2.bias", "2.weight"]
    torch.testing.assert_close(light.model(averaged=True).state_dict(), whole.state_dict(averaged=True))
    evaluated = json.loads(fedtide("evaluate", "run", "--json").succeeds())
    assert evaluated | {"coverage": 1} == pytest.approx(ledger(light.directory)[-1]["metrics"])
    further = simulate(
        experiment(1, start_from=str(light.directory), local={"lr": 1e-9}), out=tmp_path / "further"
    )
    assert further.metrics["loss"] == pytest.approx(light.metrics["loss"])


def test_another_base_is_refused_for_a_file_that_was_saved_without_its_own(tmp_path):
    def simulate(base, **options):
        tables = {"rounds": 1, "clients": {"count": 1}, "save_frozen": False} | options.pop("tables", {})
        return fedtide.simulate(tables, task=make_task(base), **options)

    simulate(0, out=tmp_path / "run")
    with pytest.raises(fedtide.InputError, match="Restore the pretrained weights"):
        simulate(1, out=tmp_path / "run", resume=True)
    with pytest.raises(fedtide.InputError, match="same pretrained weights"):
        simulate(1, out=tmp_path / "next", tables={"start_from": str(tmp_path / "run")})
