import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score, recall_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fedtide
from fedtide_proto.messages.results import RESULTS
from fedtide_proto.messages.setup import read_json, write_json
from support.differing_sites import classifier, classifier_experiment, labelled, simulate, stored, tables
from support.scripted import ScriptedRun

IDS = ["a", "b", "c", "inverted"]
ALONE = {"evaluation.alone": True}
CLIENT_LEVEL = {"privacy.unit": "client", "privacy.epsilon": 1e9, "privacy.delta": 1e-5, "privacy.clip": 5.0}


def f1(output, target):
    return f1_score(target, output.argmax(1))


def scores(model, client):
    x, y = labelled(client, 80, seed=1).tensors
    return model(x).detach(), y


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    keys = classifier_experiment(**ALONE, **{"evaluation.threshold": 0.3})
    return simulate(tmp_path_factory.mktemp("run"), classifier(), keys)


def test_sites_that_are_alike_keep_the_shared_model(tmp_path):
    keys = classifier_experiment(**ALONE, **{"clients.names": list("abcdef"), "rounds": 30, "local.lr": 1.0})
    assert set(simulate(tmp_path, classifier(), keys).sites.model) == {"shared"}


def test_a_site_that_the_shared_model_harms_is_given_its_own(result):
    entry = stored(result.directory)["inverted"]
    assert entry["model"] == "alone"
    assert entry["intervals"]["shared_gain"][1] < 0 == entry["gain"]
    assert entry["accuracy"] > 0.75 > 0.25 > entry["shared_accuracy"]


@pytest.mark.parametrize("client", ["a", "inverted"])
def test_the_columns_are_those_of_the_models_on_the_held_out_rows(result, client):
    row = fedtide.load(result.directory).sites.loc[client]
    for prefix, model in ("", result.model(client=client)), ("shared_", result.model(averaged=True)):
        output, y = scores(model, client)
        called = output.softmax(1)[:, 1] >= 0.3
        expected = {
            "loss": functional.cross_entropy(output, y).item(),
            "accuracy": (output.argmax(1) == y).float().mean().item(),
            "auc": roc_auc_score(y, output.diff()),
            "sensitivity": recall_score(y, called),
            "specificity": recall_score(y, called, pos_label=0),
        }
        assert {name: row[prefix + name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert row.examples == 80


def test_the_pooled_metrics_are_close_to_those_of_all_rows_together(result):
    outputs, labels = map(torch.cat, zip(*(scores(result.model(client=id), id) for id in IDS), strict=True))
    assert result.pooled["examples"] == 320
    assert result.pooled["auc"] == pytest.approx(roc_auc_score(labels, outputs.diff()), abs=0.005)
    assert result.pooled["sensitivity"] == pytest.approx(
        recall_score(labels, outputs.softmax(1)[:, 1] >= 0.3)
    )


def test_the_held_out_rows_have_no_say_in_the_choice(result, tmp_path):
    def flipped(client):
        x, y = labelled(client, 80, seed=1).tensors
        return TensorDataset(x, 1 - y)

    other = simulate(tmp_path, classifier(client_test_data=flipped), classifier_experiment(**ALONE))
    assert all(torch.equal(other.model(client=id).weight, result.model(client=id).weight) for id in IDS)


def own_loop(model, data, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    for x, y in data:
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def test_a_model_whose_last_training_went_wrong_is_not_delivered(tmp_path):
    def train(model, data, context):
        own_loop(model, DataLoader(data, 40), context)
        if len(data) < 150:
            folds.add(context.client)
        elif context.client in folds:
            model.weight.data *= -1

    folds = set()
    sites = simulate(tmp_path, classifier(train=train), classifier_experiment(rounds=8)).sites
    assert sites.tuned_loss["a"] > 2 * sites.shared_loss["a"]
    assert sites.model[["a", "b", "c"]].tolist() == ["shared"] * 3


class WithLoss(nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def one_score(loss, *last):
    return {
        "model": lambda: nn.Sequential(nn.Linear(2, 1), nn.Flatten(0), *last),
        "loss": lambda output, target: loss(output, target.float()),
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"train": own_loop, "client_data": lambda client: DataLoader(labelled(client, 150), 40)},
        {"model": lambda: WithLoss(2, 2), "loss": None},
        one_score(functional.binary_cross_entropy_with_logits),
        one_score(functional.binary_cross_entropy, nn.Sigmoid()),
    ],
    ids=["own loop", "own loss", "log odds", "probability"],
)
def test_other_kinds_of_classifier_are_chosen_and_scored_alike(tmp_path, changes):
    keys = classifier_experiment(**ALONE, **{"clients.names": ["a", "b", "inverted"], "local.lr": 1.0})
    simulate(tmp_path, classifier(**changes), keys)
    entry = stored(tmp_path)["inverted"]
    assert entry["model"] != "shared"
    assert entry["auc"] > 0.85
    assert entry["calibration_error"] < 0.15
    assert entry["intervals"]["loss"][0] < entry["loss"] < entry["intervals"]["loss"][1]


def test_a_metric_that_is_no_mean_gets_an_interval_like_the_bootstraps(tmp_path):
    result = simulate(
        tmp_path, classifier(metrics={"f1": f1}), classifier_experiment(**{"clients.names": ["a"]})
    )
    output, y = scores(result.model(client="a"), "a")
    draws = np.random.default_rng(0).integers(80, size=(300, 80))
    hits, errors = (output.argmax(1) * y)[draws].sum(1), (output.argmax(1) != y)[draws].sum(1)
    expected = np.quantile(2 * hits / (2 * hits + errors), [0.025, 0.975])
    assert stored(tmp_path)["a"]["intervals"]["f1"] == pytest.approx(expected, abs=0.03)


def test_copies_of_a_row_in_one_group_do_not_narrow_the_intervals(tmp_path):
    def copies(client):
        data = TensorDataset(*(own.repeat_interleave(5, 0) for own in labelled(client, 40, seed=1).tensors))
        data.groups = np.arange(200) // 5
        return data

    keys = classifier_experiment(**{"clients.names": ["a"], "rounds": 4})
    simulate(tmp_path / "copies", classifier(client_test_data=copies), keys)
    simulate(
        tmp_path / "once", classifier(client_test_data=lambda client: labelled(client, 40, seed=1)), keys
    )
    copied, once = (stored(tmp_path / name)["a"] for name in ("copies", "once"))
    for name in "loss", "accuracy", "auc":
        assert copied["intervals"][name] == pytest.approx(once["intervals"][name], abs=1e-4)
    assert min(point["rows"] for point in copied["calibration"]["shared"]) >= 25


def test_a_few_easy_rows_do_not_promise_a_small_loss(tmp_path):
    easy = TensorDataset(torch.tensor([[9.0, 0], [-9, 0]] * 4), torch.tensor([1, 0] * 4))
    simulate(
        tmp_path,
        classifier(client_test_data=lambda _: easy),
        classifier_experiment(**{"clients.names": ["a"]}),
    )
    entry = stored(tmp_path)["a"]
    assert entry["loss"] < 0.01 < 0.2 < entry["intervals"]["loss"][1]


def test_a_site_without_held_out_rows_is_marked_and_still_gets_its_model(tmp_path):
    task = classifier(client_test_data=lambda client: [] if client == "inverted" else labelled(client, 20))
    result = simulate(tmp_path, task, classifier_experiment(**ALONE))
    assert stored(tmp_path)["inverted"] == {"model": "alone", "missing": "it has no held-out examples"}
    assert result.model(client="inverted").weight.diff(dim=0)[0, 0] < 0
    with pytest.raises(fedtide.InputError, match="no client 'e'"):
        result.model(client="e")


def test_a_large_roster_has_results_only_on_request(tmp_path):
    task = classifier(
        client_data=lambda client: labelled(client, 2), client_test_data=lambda c: labelled(c, 1)
    )
    keys = {"rounds": 1, "clients.count": 101, "clients.per_round": 2, "local.steps": 1}
    assert simulate(tmp_path, task, keys).sites.empty
    assert len(simulate(tmp_path, task, keys | {"evaluation.sites": True}, resume=True).sites) == 101


def test_zero_rounds_validate_a_model_on_all_rows_of_sites_that_hold_none_out(result, tmp_path):
    keys = {"rounds": 0, "start_from": str(result.directory), "clients.names": ["x", "inverted too"]}
    sites = simulate(tmp_path, classifier(client_test_data=None), keys).sites
    x, y = labelled("x", 150).tensors
    assert sites.loss["x"] == pytest.approx(
        functional.cross_entropy(result.model(averaged=True)(x), y).item()
    )
    assert sites.model.tolist() == ["shared"] * 2
    assert sites.auc["inverted too"] < 0.2
    assert not sites.filter(regex="tuned|alone").size


def test_a_validation_refuses_a_hold_out_that_the_model_was_trained_on(result, tmp_path):
    keys = {"rounds": 0, "start_from": str(result.directory), "clients.names": ["a"], "seed": 1}
    with pytest.raises(fedtide.InputError, match="Set seed to 0"):
        simulate(tmp_path, classifier(), keys)


def test_training_alone_does_not_start_from_an_earlier_runs_model(result, tmp_path):
    keys = classifier_experiment(**ALONE, rounds=1, **{"clients.names": ["a"]})
    fresh = simulate(tmp_path / "fresh", classifier(), keys).sites
    later = simulate(tmp_path / "later", classifier(), keys | {"start_from": str(result.directory)}).sites
    assert later.alone_loss["a"] == fresh.alone_loss["a"] != later.shared_loss["a"] != fresh.shared_loss["a"]


def scripted(folder, start="new", **keys):
    keys = classifier_experiment(**{"rounds": 4, "server.round_seconds": 2} | keys)
    run = ScriptedRun(tables(keys), folder / "run", start=start, task=classifier())
    run.answers = {}

    def record(id, request, reply):
        if request.metadata.message_type == RESULTS:
            run.answers[id] = reply.content
        return reply

    run.grid.tamper = record
    return run


def test_a_site_that_is_away_at_the_end_is_awaited_within_the_patience_or_marked(tmp_path):
    run = scripted(tmp_path, **{"server.patience": 50})
    run.grid.at(3.5, lambda: run.grid.disconnect("b", "c"))
    run.grid.at(40, lambda: run.grid.connect("b"))
    assert run.run().sites.examples.dropna().index.tolist() == ["a", "b", "inverted"]
    assert stored(run.out)["c"] == {"missing": "it was away"}
    assert 50 < run.grid.now < 60

    again = scripted(tmp_path, "resume")
    assert again.run().pooled["examples"] == 320
    assert list(again.answers) == ["c"]
    assert all("loss" in entry for entry in stored(run.out).values())


@pytest.mark.parametrize(
    "answer", [{"metrics": {"loss": math.nan}}, {"counts": {"shared": [1]}}, {"model": "x"}]
)
def test_invalid_results_cost_only_that_sites_entry(tmp_path, answer):
    run = scripted(tmp_path)

    def spoil(id, request, reply):
        if id == "b" and request.metadata.message_type == RESULTS:
            reply.content = write_json(answer)
        return reply

    run.grid.tamper = spoil
    assert run.run().pooled["examples"] == 240
    assert stored(run.out)["b"] == {"missing": "its results are not valid"}


def test_the_server_receives_no_model_and_no_rows_score(tmp_path):
    run = scripted(tmp_path, **ALONE, **{"local.personal": ["bias"]})
    run.run()
    model = nn.Linear(2, 2)
    model.load_state_dict(load_file(next(tmp_path.glob("studies/*/model.safetensors"))))
    assert list(run.answers["a"]) == ["json"]
    answer = read_json(run.answers["a"])
    for counts in answer.pop("counts").values():
        rows = np.reshape(counts, (-1, 2))[:-2].sum(1)
        assert rows.sum() == 80
        assert rows[rows > 0].min() >= 5
    output, y = scores(model, "a")
    own = output, output.softmax(1), output.diff(), functional.cross_entropy(output, y, reduction="none")
    secrets = np.concatenate([tensor.detach().ravel() for tensor in (*own, model.bias)])
    sent = np.r_[list(answer["metrics"].values()), np.ravel(list(answer["intervals"].values()))]
    assert len(sent) > 80
    assert np.abs(sent[:, None] - secrets).min() > 1e-6


@pytest.mark.parametrize(
    ("privacy", "sent"),
    [
        (CLIENT_LEVEL, set()),
        ({"privacy.secure_aggregation": True}, set()),
        (CLIENT_LEVEL | {"privacy.disclose": ["counts"]}, set()),
        (CLIENT_LEVEL | {"privacy.disclose": ["evaluations"]}, {"model", "missing", "metrics"}),
    ],
)
def test_under_privacy_results_stay_at_the_site_unless_disclosed(tmp_path, privacy, sent):
    run = scripted(tmp_path, **privacy)
    result = run.run()
    assert [set(read_json(answer)) for answer in run.answers.values()] == [sent] * 4
    assert not result.pooled
    assert (run.out / "sites.json").exists() == bool(sent)
    own = json.loads(next(tmp_path.glob("studies/*/metrics.json")).read_bytes())
    assert own["examples"] == 80
    assert "auc" in own["intervals"]


def test_a_secure_sum_gives_the_same_pooled_metrics_and_no_sites(tmp_path):
    secure = {
        "privacy.secure_aggregation": True,
        "privacy.disclose": ["evaluations"],
        "strategy.name": "fedavg",
    }
    run = scripted(tmp_path / "secure", **secure)
    result = run.run()
    assert result.sites.empty
    assert not any("json" in answer for answer in run.answers.values())
    assert result.pooled == scripted(tmp_path, **{"strategy.name": "fedavg"}).run().pooled != {}


def test_under_dp_sgd_a_site_trains_nothing_without_noise(tmp_path, caplog):
    keys = CLIENT_LEVEL | ALONE | {"privacy.unit": "example", "privacy.epsilon": 50, "rounds": 2}
    sites = simulate(
        tmp_path, classifier(), classifier_experiment(**keys, **{"privacy.disclose": ["evaluations"]})
    ).sites
    assert set(sites.model) == {"shared"}
    assert not sites.filter(regex="tuned|alone|examples").size
    assert "would train without DP-SGD" in caplog.text


def table(folder, **task):
    for site, rate in {"low": -2.0, "even": 0.0, "high": 2.0}.items():
        draw = np.random.default_rng(len(site))
        dose = draw.normal(size=300)
        rows = pd.DataFrame({"dose": dose, "ill": draw.logistic(size=300) < dose + rate})
        rows.to_csv(folder / f"{site}.csv", index=False)
    task = {"name": "table", "data": str(folder / "{client}.csv"), "target": "ill", "model": "linear"} | task
    return {"rounds": 12, "task": task, "clients": {"names": ["low", "even", "high"]}}


def log_odds(run, **options):
    chance = fedtide.predict(run, pd.DataFrame({"dose": [0.0]}), **options).iloc[0, -1]
    return math.log(chance / (1 - chance))


@pytest.mark.parametrize("regularisation", [1, 0])
def test_a_site_intercept_finds_each_base_rate(tmp_path, regularisation):
    experiment = table(tmp_path, site_intercept=True, regularisation=regularisation)
    result = fedtide.simulate(experiment, overrides={"local.lr": 0.2}, out=tmp_path / "run", workers=1)
    found = [log_odds(result.directory, client=site) for site in result.sites.index]
    assert found == pytest.approx([-2, 0, 2], abs=0.5)
    assert set(result.sites.model) == {"shared"}
    assert "alone_loss" in result.sites


def test_a_site_predicts_from_its_own_folder(tmp_path):
    ScriptedRun(table(tmp_path) | {"local": {"lr": 0.2}}, tmp_path / "site/run").run()
    [study] = (tmp_path / "site/studies").iterdir()
    assert (
        log_odds(tmp_path / "site", client="low")
        == log_odds(study, client="low")
        == pytest.approx(-2, abs=0.6)
    )
    assert log_odds(tmp_path / "site", client="high") == pytest.approx(2, abs=0.6)
    assert abs(log_odds(tmp_path / "site/run")) < 0.5
    with pytest.raises(fedtide.InputError, match="Several clients"):
        log_odds(study)
    shutil.rmtree(study / "delivered")
    assert log_odds(tmp_path / "site") == pytest.approx(-2, abs=0.6)


@pytest.mark.parametrize(
    ("keys", "file"),
    [
        ({}, "averaged"),
        ({"evaluation.keep_best": "loss"}, "best"),
        ({"evaluation.keep_best": "loss", "task.site_intercept": True}, "averaged"),
    ],
)
def test_the_held_out_rows_pick_the_round_only_on_request_and_never_under_personal_layers(
    tmp_path, keys, file
):
    run = fedtide.simulate(table(tmp_path), overrides=keys | {"rounds": 2}, out=tmp_path / "run", workers=1)
    assert (run.directory / "best.safetensors").exists()
    assert stored(run.directory, "delivery.json")["model"] == f"{file}.safetensors"


@pytest.mark.parametrize("describe", [False, True])
def test_a_site_withholds_what_it_knows_of_a_rare_class(tmp_path, describe):
    experiment = table(tmp_path, describe=describe, min_rows=15)
    run = fedtide.simulate(experiment, overrides={"rounds": 2}, out=tmp_path / "run", workers=1)
    low, even = (stored(run.directory)[site] for site in ("low", "even"))
    of_classes = {"auc", "site_auc", "sensitivity", "specificity", "precision", "calibration"}
    assert even.keys() >= of_classes
    assert low.keys() & of_classes == (set() if describe else {"auc", "site_auc", "specificity"})
    assert not low["intervals"].keys() & of_classes
    assert ("site_auc" in run.worst["low"]) != describe
    assert run.pooled["examples"] == (even["examples"] if describe else run.sites.examples.sum())
