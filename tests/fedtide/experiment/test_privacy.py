"""What [privacy] refuses before round 1, what it plans, and what it says."""

import logging
import subprocess
import sys

import pytest
import torch
from torch import nn

import fedtide
from fedtide.experiment.loading import load_experiment
from fedtide.experiment.prepared import Prepared
from fedtide.experiment.privacy import PrivacyPlan
from fedtide_proto.errors import InputError
from fedtide_strategies.recipes import RECIPES
from support.methods import METHODS
from support.private import CLIENT, EXAMPLE, SECURE, experiment

ON_SINGLE_UPDATES = {
    "scaffold",
    "amplified-scaffold",
    "fedvarp",
    "mifa",
    "fedstale",
    "median",
    "trimmed-mean",
    "krum",
}
WITH_OWN_WEIGHTS = {"horvitz-thompson", "fedau"}


def strategy(name):
    return dict(METHODS[name])


def task(model, **fields):
    data = [(torch.randn(3), n % 2) for n in range(8)]
    return fedtide.Task(model=model, loss=nn.CrossEntropyLoss(), client_data=lambda client: data, **fields)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("privacy", "refused"),
    [(CLIENT, ON_SINGLE_UPDATES | WITH_OWN_WEIGHTS), (SECURE, ON_SINGLE_UPDATES), (EXAMPLE, set())],
    ids=["client", "secure", "example"],
)
def test_each_strategy_runs_or_is_refused_by_name(name, privacy, refused, tmp_path):
    tables = experiment(privacy, 4, 3, strategy=strategy(name))
    if name in refused:
        with pytest.raises(InputError, match=f"{name} cannot run under privacy"):
            fedtide.simulate(tables, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()
    else:
        assert fedtide.simulate(tables, out=tmp_path).state_dict()["x"].all()


@pytest.mark.parametrize(
    ("privacy", "tables", "message"),
    [
        ({"epsilon": 1}, {}, "would protect nothing"),
        ({"unit": "client", "epsilon": 1}, {}, "needs delta"),
        ({"unit": "example", "epsilon": 1}, {}, "needs delta, clip"),
        (EXAMPLE | {"clip": "auto"}, {}, "needs a number for `clip`"),
        ({"disclose": ["counts"]}, {}, "needs a unit"),
        ({"min_cohort": 4}, {}, "needs secure_aggregation"),
        (SECURE, {"per_round": 2}, "min_cohort = 3"),
        (SECURE, {"server": {"buffer": 3}}, "Remove server.buffer"),
        (CLIENT, {"server": {"late_updates": True}}, "Remove server.late_updates"),
        (CLIENT, {"server": {"max_update_norm": 1}}, "Remove server.max_update_norm"),
        (EXAMPLE | SECURE, {"strategy": {"screen": True}}, "secure_aggregation rules out"),
        (EXAMPLE, {"local": {"precision": "bfloat16"}}, "Remove local.precision"),
        *[(mode, {"probes": {}}, r"Remove \[probes\]") for mode in (CLIENT, EXAMPLE, SECURE)],
        *[(mode, {"clients": {"target": "examples"}}, r'\["counts"\]') for mode in (CLIENT, EXAMPLE, SECURE)],
    ],
)
def test_what_the_guarantee_cannot_cover_is_refused(privacy, tables, message):
    with pytest.raises(InputError, match=message):
        Prepared.of(load_experiment(experiment(privacy, **tables)))


def test_a_users_own_stages_are_refused_by_their_traits():
    class Median(fedtide.Aggregation):
        def direction(self, state, round, weights, deltas): ...

    class Favourite(fedtide.Weighting):
        def weigh(self, state, round, counted): ...

    with pytest.raises(InputError, match="`aggregation` stage needs each client's own update"):
        fedtide.simulate(experiment(SECURE), recipe=fedtide.Recipe(aggregation=Median()))
    with pytest.raises(InputError, match="`weighting` stage needs to weigh"):
        fedtide.simulate(experiment(CLIENT), weighting=Favourite())


@pytest.mark.parametrize("privacy", [CLIENT, EXAMPLE, SECURE], ids=["client", "example", "secure"])
def test_a_survey_runs_only_once_its_summaries_are_disclosed(privacy, tmp_path):
    asked = []
    surveyed = fedtide.SurveyedTask(
        describe=lambda client: asked.append(client) or {},
        agree=lambda summaries: {},
        build=lambda agreement: task(lambda: nn.Linear(3, 2)),
    )
    with pytest.raises(InputError, match="summary of its data"):
        fedtide.simulate(experiment(privacy, 3, 1), task=surveyed, out=tmp_path)
    assert not asked
    result = fedtide.simulate(
        experiment(privacy | {"disclose": ["summaries"]}, 3, 1), task=surveyed, out=tmp_path
    )
    assert result.privacy["disclose"] == ["summaries"]


class Largest(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, inputs):
        self.largest.copy_(inputs.abs().max())
        return super().forward(inputs)


@pytest.mark.parametrize("privacy", [CLIENT, EXAMPLE], ids=["client", "example"])
@pytest.mark.parametrize(
    ("model", "buffer"),
    [(lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), "1.running_mean"), (Largest, "largest")],
)
def test_a_model_that_keeps_statistics_of_the_data_is_refused(privacy, model, buffer, tmp_path):
    with pytest.raises(InputError, match=f"changes the model's {buffer}"):
        fedtide.simulate(experiment(privacy, 3), task=task(model), out=tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("privacy", [CLIENT, EXAMPLE], ids=["client", "example"])
def test_batch_norm_that_is_kept_in_eval_mode_is_allowed(privacy, tmp_path):
    frozen = task(lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2).eval()))
    result = fedtide.simulate(experiment(privacy, 3, 2), task=frozen, out=tmp_path)
    assert result.state_dict()["1.running_var"].tolist() == [1, 1]


def test_dp_sgd_refuses_a_tasks_own_loop(tmp_path):
    with pytest.raises(InputError, match="its own `train`"):
        fedtide.simulate(experiment(EXAMPLE), task=task(lambda: nn.Linear(3, 2), train=print), out=tmp_path)


def plan(privacy, clients, rounds, per_round):
    tables = experiment(privacy, 1, rounds) | {"clients": {"count": clients, "per_round": per_round}}
    return Prepared.of(loaded := load_experiment(tables)), PrivacyPlan.of(loaded, {})


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (1000, 100, 8)),
        ({"turns": 3, "separation": 7}, (1000, 7, 3)),
        ({"rounds": 2000}, (2000, 100, 16)),
    ],
)
def test_the_limits_follow_from_the_roster_the_cohort_and_the_rounds(keys, expected):
    assert plan(CLIENT | keys, 5000, 1000, 40)[1].mechanism.limits == expected


@pytest.mark.parametrize(("clients", "per_round", "drowns"), [(5000, 40, False), (20, 20, True)])
def test_it_says_whether_the_noise_will_drown_the_signal(clients, per_round, drowns, caplog):
    prepared, private = plan(CLIENT, clients, 1000, per_round)
    with caplog.at_level(logging.INFO, "fedtide"):
        private.announce(prepared.algorithm, parameters=50_000)
    assert "ε = 8 at δ = 1e-05 for each client" in caplog.text
    assert ("Warning" in caplog.text.title() and "will drown" in caplog.text) == drowns


@pytest.mark.parametrize(("delta", "warns"), [(1e-3, False), (2e-3, True), (1e-2, True)])
def test_a_delta_over_one_in_the_roster_is_warned_of(delta, warns, caplog):
    plan(CLIENT | {"delta": delta}, 1000, 10, 10)
    assert ("too large for the 1,000 clients" in caplog.text) == warns


def test_a_delta_over_ten_in_the_roster_is_refused_unless_the_run_has_begun():
    stored = {"plan": plan(CLIENT | {"delta": 0.02}, 100, 10, 10)[1].mechanism.to_json()}
    tables = experiment(CLIENT | {"delta": 0.02}, 1, 10) | {"clients": {"count": 1000}}
    assert PrivacyPlan.of(load_experiment(tables), stored).terms.delta == 0.02
    with pytest.raises(InputError, match=r"delta = 0\.02 is too large for the 1,000 clients"):
        PrivacyPlan.of(load_experiment(tables), {})


def test_a_run_without_privacy_imports_neither_scipy_nor_opacus(tmp_path):
    code = (
        "import sys, fedtide; fedtide.simulate('demo', overrides={'rounds': 1});"
        "assert not {'scipy', 'opacus'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
