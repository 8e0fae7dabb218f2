import itertools
import json

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from torch import nn
from torch.utils.data import TensorDataset

from fedtide import InputError, Task, simulate
from fedtide.analysis.diagnosis.probes import explain_probes
from fedtide.experiment.loading import load_experiment
from fedtide.runtime.simulation import FIRST_NODE, SimulatedBackend
from fedtide_client.handlers.runtime import QUERIES, ClientRuntime
from fedtide_proto.messages import training
from support import bowls
from support.processes import ledger

CORNERS = [[1.0, 1.0], [1.0, 1.0], [-1.0, -1.0], [-1.0, -1.0]]


def probes_of(run):
    return [record["probe"] for record in ledger(run) if "probe" in record]


def probed(out, centres, **tables):
    rarely = {"probes": {"every": 1000, "examples": 64}, "evaluation": {"every": 1000}}
    simulate(bowls.experiment(centres, **rarely | tables), out=out)
    return probes_of(out)


def findings(out, centres, **tables):
    return explain_probes(probed(out, centres, **tables), load_experiment(out))


def quadratics(curvatures, points, dtype):
    """Client n's loss is the mean over its points z of Σ curvature (x − z)² / 2, from x = 0."""
    points = torch.tensor(points, dtype=dtype)
    data = [
        TensorDataset(z[:, :1], torch.stack([z, z.new_tensor(a).expand_as(z)], 1))
        for a, z in zip(curvatures, points, strict=True)
    ]
    return Task(
        model=lambda: bowls.Point([0.0] * points.shape[2]).to(dtype),
        loss=lambda x, target: (target[:, 1] * (x - target[:, 0]) ** 2).sum(1).mean() / 2,
        client_data=lambda client: data[int(client)],
    )


@pytest.mark.parametrize(
    ("size", "rows", "dtype"), [(10, 40, torch.float64), (40, 1000, torch.float32), (9000, 20, torch.float32)]
)
def test_known_constants_are_recovered_within_a_tenth(tmp_path, size, rows, dtype):
    random = np.random.default_rng(0)
    curvatures = random.uniform(0.5, 2, (8, size))
    curvatures[3, 1] = 5
    points = random.normal(size=(8, 1, size)) + 3 * random.normal(size=(8, rows, size))
    experiment = {"rounds": 1, "clients": {"count": 8}, "local": {"batch_size": 4}, "probes": {}}
    simulate(experiment, task=quadratics(curvatures, points, dtype), out=tmp_path)
    [probe] = probes_of(tmp_path)
    assert probe["sigma_squared"] == pytest.approx((curvatures**2 * points.var(1)).sum(1).mean(), rel=0.1)
    assert probe["zeta_squared"] == pytest.approx((curvatures * points.mean(1)).var(0).sum(), rel=0.1)
    assert probe["smoothness"] == pytest.approx(5, rel=0.1)


def test_identical_noisy_clients_have_no_heterogeneity(tmp_path):
    points = np.repeat(np.random.default_rng(0).normal(size=(1, 2000, 50)), 20, 0)
    experiment = {"rounds": 1, "clients": {"count": 20}, "probes": {"examples": 8}}
    simulate(experiment, task=quadratics(np.ones((20, 50)), points, torch.float32), out=tmp_path)
    [probe] = probes_of(tmp_path)
    # Left in, the noise of a client's 16 examples would show as ζ² = σ² / 16.
    assert probe["sigma_squared"] == pytest.approx(50, rel=0.1)
    assert abs(probe["zeta_squared"]) < 50 / 16 / 5


def test_the_participation_error_is_that_of_the_weights_given(tmp_path):
    cycle = {"kind": "cycle", "groups": 2, "rounds_online": 2}
    probe = probed(tmp_path, CORNERS, rounds=8, availability=cycle, probes={"every": 8})[-1]
    # One group's gradients are (1, 1) from the mean, and a whole cycle weighs both groups alike.
    assert {period: value for period, (value, _) in probe["delta_squared"].items()} == pytest.approx(
        {"1": 2, "2": 2, "4": 0, "8": 0}, abs=1e-9
    )
    assert probe["answered"] == 4


CASES = {
    "sampling": {"rounds": 128, "clients": {"per_round": 1}, "task": {"noise": 0.1}},
    "noise": {"rounds": 16, "task": {"noise": 3.0}, "local": {"batch_size": 1}},
    "drift": {
        "rounds": 4,
        "task": {"noise": 0.1, "curvatures": [1.0, 1.0, 4.0, 4.0]},
        "local": {"steps": 20},
    },
    "participation": {
        "rounds": 64,
        "clients": {"per_round": 1},
        "task": {"noise": 0.1},
        "availability": {"kind": "cycle", "groups": 2, "rounds_online": 32},
    },
}


@pytest.mark.parametrize("cause", CASES)
def test_each_cause_dominates_where_it_is_made_to(tmp_path, cause):
    found = findings(tmp_path, CORNERS, **CASES[cause])
    assert found.dominant == cause
    assert found.terms[cause] > 2 * (sum(found.terms.values()) - found.terms[cause])
    assert found.lines()[0].startswith(f"{cause.capitalize()} dominates")
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["dominant"] == cause


@pytest.mark.parametrize("target", ["uniform", [0.4, 0.1, 0.4, 0.1]])
def test_nothing_is_sampled_when_all_who_are_online_are_asked(tmp_path, target):
    cycle = {"kind": "cycle", "groups": 2, "rounds_online": 1}
    tables = {"clients": {"per_round": 2, "target": target}, "task": {"noise": 0.1}, "local": {"lr": 0.5}}
    found = findings(tmp_path, CORNERS, rounds=8, availability=cycle, **tables)
    assert (found.dominant, found.terms["sampling"]) == ("participation", 0)


def test_sampling_and_noise_are_the_terms_of_the_bound(tmp_path):
    found = findings(
        tmp_path, CORNERS, rounds=128, clients={"per_round": 2}, task={"noise": 1.0}, local={"lr": 0.5}
    )
    # L = 1, γ = 0.5, I = 2, χ = 1/3, ζ² = 2, b = 4, m = 2.
    assert found.terms["sampling"] == pytest.approx(0.5 * 2 / 3 * 2, rel=0.2)
    assert found.terms["noise"] == pytest.approx(0.5 * found.sigma_squared / 8, rel=1e-3)


@pytest.mark.parametrize("strategy", [{"name": "amplified", "amplification": 10.0}, {"name": "wait-for-all"}])
def test_a_window_that_spans_the_cycle_leaves_no_participation_error(tmp_path, strategy):
    tables = {"availability": {"kind": "cycle", "groups": 2, "rounds_online": 3}, "local": {"lr": 0.01}}
    found = findings(tmp_path, CORNERS, rounds=20, strategy=strategy, task={"noise": 0.1}, **tables)
    assert found.dominant == "noise"
    assert found.terms["participation"] + found.terms["sampling"] < 1e-12


def test_what_a_strategy_corrects_is_not_named_as_the_cause(tmp_path):
    found = findings(tmp_path, CORNERS, strategy={"name": "fedvarp"}, **CASES["participation"])
    assert found.terms["participation"] > found.terms[found.dominant]
    assert "before correction" in "\n".join(found.lines())


def noisy_network():
    def rows(client):
        inputs = torch.randn(24, 5) + int(client)
        return TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())

    return Task(
        model=lambda: nn.Sequential(
            nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 2)
        ),
        loss=nn.functional.cross_entropy,
        client_data=rows,
        augment=lambda inputs, random: inputs + torch.randn(inputs.shape, generator=random) / 10,
    )


def outputs(run):
    """All that a run leaves behind, except what depends on time or on probes."""
    apart = ("probe", "time", "seconds", "bytes")
    records = [{key: value for key, value in record.items() if key not in apart} for record in ledger(run)]
    return records, (run / "model.safetensors").read_bytes(), (run / "averaged.safetensors").read_bytes()


@pytest.mark.parametrize("strategy", ["auto", "scaffold"])
def test_probes_change_no_bit_of_training_even_across_a_resume(tmp_path, strategy):
    experiment = {
        "rounds": 6,
        "clients": {"count": 3, "per_round": 2, "target": "examples"},
        "local": {"steps": 2, "batch_size": 4},
        "strategy": {"name": strategy},
        "evaluation": {"every": 1},
    }
    simulate(experiment, task=noisy_network(), out=tmp_path / "plain")
    out, small = tmp_path / "probed", {"probes.examples": 8, "probes.clients": 2}
    simulate(experiment, task=noisy_network(), out=out, overrides={"rounds": 2, "probes.every": 2} | small)
    simulate(experiment, task=noisy_network(), out=out, resume=True, overrides={"rounds": 4})
    simulate(experiment, task=noisy_network(), out=out, resume=True, overrides={"probes.every": 5} | small)
    assert [(p["round"], p["answered"]) for p in probes_of(out)] == [(0, 2), (2, 2), (5, 2), (6, 2)]
    assert outputs(out) == outputs(tmp_path / "plain")


def replaced(name, value):
    def spoil(reply):
        reply["metrics"][name] = value
        return reply

    return spoil


def with_sketch(tensor):
    def spoil(reply):
        reply["sketches"]["gradient"] = training.write_tensors({"": tensor})[""]
        return reply

    return spoil


def test_bad_replies_are_left_out_and_are_no_misses(tmp_path, monkeypatch):
    spoilers = [
        lambda reply: 1 / 0,
        lambda reply: RecordDict({"metrics": reply["metrics"]}),
        replaced("variance", float("nan")),
        replaced("smoothness", -1.0),
        replaced("loss", [1.0]),
        replaced("unknown", 1.0),
        with_sketch(torch.zeros(3, dtype=torch.float64)),
        with_sketch(torch.full((1,), 1e200, dtype=torch.float64)),
    ]
    honest, centres = ClientRuntime.probe, [[float(n)] for n in range(11)]

    def probe(site, client, request):
        reply = honest(site, client, request)
        return spoilers[int(client)](reply) if int(client) < len(spoilers) else reply

    monkeypatch.setitem(QUERIES, "query.probe", probe)
    tables = {"rounds": 2, "task": {"sizes": [8] * 10 + [1]}}
    probed(tmp_path / "plain", centres, probes={"every": 0}, **tables)
    found = findings(tmp_path / "probed", centres, **tables)
    assert probes_of(tmp_path / "probed")[0]["missing"] == {"failed": 1, "malformed": 7, "too small": 1}
    assert found.coverage == 2 / 11
    assert "11 clients drawn, 2 answered" in found.notes[0]
    assert outputs(tmp_path / "probed") == outputs(tmp_path / "plain")


def test_a_probe_that_nobody_answers_gives_no_findings(tmp_path):
    assert findings(tmp_path, CORNERS, rounds=2, task={"sizes": [1] * 4}) is None
    assert [probe["answered"] for probe in probes_of(tmp_path)] == [0, 0]


def test_a_lone_client_is_probed_too(tmp_path):
    found = findings(tmp_path, [[1.0]], rounds=2, task={"noise": 1.0})
    assert (found.dominant, found.zeta_squared, found.smoothness) == ("noise", 0, pytest.approx(1))


def test_a_probe_keeps_its_model_until_the_absent_connect(tmp_path, monkeypatch):
    numbers = itertools.count(1)

    def shift_change(fleet, number):
        """Clients 0 and 1 are connected in rounds 1 to 3, and 2 and 3 afterwards. Client 4 never is."""
        present = (0, 1) if next(numbers) <= 3 else (2, 3)
        for client in range(5):
            fleet.roster.join(client, FIRST_NODE + client) if client in present else fleet.roster.leave(
                client
            )

    monkeypatch.setattr(SimulatedBackend, "await_round", shift_change)
    first, last = probed(tmp_path, [*CORNERS, [0.0, 0.0]], rounds=6, probes={"every": 6})
    assert [record["round"] for record in ledger(tmp_path) if "probe" in record["seconds"]] == [1, 4, 5, 6]
    assert (first["round"], first["answered"], first["missing"]) == (0, 4, {"absent": 1})
    # Four corners with variance 2, as a sample of five clients: 2 × 4/3 × 4/5.
    assert first["zeta_squared"] == pytest.approx(32 / 15, rel=1e-5)
    assert (last["round"], last["missing"]) == (6, {"absent": 3})


def test_the_cost_of_a_probe_is_in_the_ledger(tmp_path):
    probed(tmp_path, CORNERS, rounds=3)
    _, plain, last = ledger(tmp_path)
    cost = last["probe"]["cost"]
    # Each of four clients gets two numbers of eight bytes, and sends three times as many.
    assert cost["bytes"] == sum(last["bytes"].values()) - sum(plain["bytes"].values()) == 4 * 4 * 16
    assert cost["seconds"] > 0
    assert last["seconds"]["probe"] > 0
    assert "probe" not in plain["seconds"]


def test_probes_are_off_unless_asked_for(tmp_path):
    simulate(bowls.experiment(CORNERS, 2), out=tmp_path / "default")
    assert probes_of(tmp_path / "default") == probed(tmp_path / "off", CORNERS, probes={"every": 0}) == []
    assert load_experiment(bowls.experiment(CORNERS, 500, probes={})).probes.every == 50
    with pytest.raises(InputError, match="every"):
        load_experiment(bowls.experiment(CORNERS, probes={"evry": 5}))
