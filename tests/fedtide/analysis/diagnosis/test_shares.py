"""A diagnosis agrees with the verdict, names the cause of a bias, and says what an old ledger cannot tell."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import fedtide
from fedtide.experiment.loading import parse_settings
from fedtide.report import write_report
from support import bowls
from support.ledgers import advised, diagnosed, printed, problems, read_ledger
from support.oracle import outcome
from support.oracle_draws import drawn

STORED = Path(__file__).parents[3] / "server/storage/stored"
ALL_IS_WELL = ("No problem found", "no problem found", "every client has its share", "On target", "Nobody.")
ALARMS = {"incomplete", "biased", "skewed", "cycle", "starved", "stale", "outlier", "no-steps"}
SHIFTS = {"availability": {"kind": "cycle", "groups": 2, "rounds_online": 10}}


def one_pass(model, data, context):
    optimizer = torch.optim.SGD(model.parameters(), context.lr)
    for rows, centres in DataLoader(data, 32, drop_last=True):
        optimizer.zero_grad()
        (model(rows) - centres).square().mean().div(2).backward()
        optimizer.step()


def trained(folder, centres, sizes=None, settings=(), train=None, resume=False):
    """The running average, whose optimum is the mean of the centres."""

    def data(client):
        count = sizes[int(client)] if sizes else 4
        return TensorDataset(torch.zeros(count, 1), torch.full((count, 1), centres[int(client)]).double())

    task = fedtide.Task(
        model=lambda: bowls.Point([1.0]),
        loss=lambda x, centre: (x - centre).square().mean() / 2,
        client_data=data,
        train=train,
    )
    experiment = {"rounds": 60, "clients": {"count": len(centres)}}
    result = fedtide.simulate(
        experiment, overrides=dict(settings), task=task, out=folder, resume=resume, workers=1
    )
    return float(result.state_dict(averaged=True)["x"])


def without(folder, *keys):
    """The run as it was while live, or as release 0.2.0 would have stored it."""
    lines = [{key: own[key] for key in own if key not in keys} for own in read_ledger(folder)]
    (folder / "rounds.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    metadata = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps({key: metadata[key] for key in metadata if key not in keys}))
    return folder


@pytest.mark.parametrize("seed", [17, 19, 20, 21, 23, 25, 27, 31])
def test_a_drawn_experiment_is_diagnosed_as_it_was_judged(tmp_path, seed):
    result = outcome(drawn(seed), tmp_path).result
    diagnosis, text = diagnosed(result.directory), printed(result.directory)
    assert diagnosis["shortfall"] == result.shortfall
    if result.verdict == "incomplete":
        assert (problems(diagnosis)[0], diagnosis["problems"][0]["clients"]) == (
            "incomplete",
            [*result.left_out],
        )
        assert f"not made up for {result.shortfall:.1%}" in text
        assert not [words for words in ALL_IS_WELL if words in text]
    else:
        assert diagnosis["biased"] is False
        assert ALARMS & {*problems(diagnosis)} <= ({"starved"} if result.left_out else set())


def test_an_incomplete_run_is_never_called_well_although_its_weights_are_even(tmp_path):
    privacy = {"unit": "client", "epsilon": 1e9, "delta": 1e-5, "clip": 50.0}
    trained(tmp_path, [0.0, 10.0], [32, 320], {"local.epochs": 1, "privacy": privacy})
    assert diagnosed(tmp_path)["verdict"] == "incomplete"
    page = write_report([tmp_path]).read_text("utf-8")
    for text in printed(tmp_path), page[page.index("<main>") : page.index("</main>")]:
        assert not [words for words in ALL_IS_WELL if words in text]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (4, SHIFTS),
        (4, {"availability": {"kind": "bernoulli", "probability": [0.9, 0.7, 0.4, 0.2]}, "rounds": 150}),
        (4, {"availability.join": {"3": 15}, "local.lr": 0.2, "rounds": 100}),
        (400, {"clients.per_round": 3}),
        (400, {"clients.per_round": 3, "strategy.name": "fedavg"}),
        (20, {"clients.per_round": 4, "strategy.name": "fedavg"}),
        (4, SHIFTS | {"strategy.name": "wait-for-all", "rounds": 300}),
    ],
    ids=["shifts", "uneven", "joins", "undrawn", "undrawn by fedavg", "sampled", "held"],
)
def test_coming_and_going_and_the_draw_raise_no_alarm(tmp_path, count, settings, live):
    trained(tmp_path, [10.0 * (n % 2) for n in range(count)], settings={"local.steps": 2} | settings)
    diagnosis = diagnosed(without(tmp_path, "verdict", "shortfall", "left_out") if live else tmp_path)
    assert (ALARMS & {*problems(diagnosis)}, advised(diagnosis), diagnosis["starved"]) == (set(), [], {})
    assert ("reachable but not drawn" in printed(tmp_path)) == (count == 400)


@pytest.mark.parametrize(
    ("sizes", "settings", "cause"),
    [
        ([100, 100, 100, 1000], {"local.epochs": 1}, "replace local.epochs with local.steps = 11"),
        (None, {"availability.leave": {"3": 40}}, "Clients that are away"),
        (None, {"availability": {"kind": "bernoulli", "probability": [0.9] * 3 + [0.2]}}, "that are away"),
    ],
    ids=["epochs", "departure", "uneven"],
)
def test_the_bias_of_a_published_method_is_reported_with_advice_that_works(tmp_path, sizes, settings, cause):
    centres, settings = [0.0, 0.0, 0.0, 10.0], settings | {"strategy.name": "fedavg"}
    assert abs(trained(tmp_path / "before", centres, sizes, settings) - 2.5) > 1
    diagnosis = diagnosed(tmp_path / "before")
    (text,) = (problem["text"] for problem in diagnosis["problems"] if problem["kind"] == "biased")
    assert diagnosis["verdict"] == "complete"
    assert f"{diagnosis['shortfall']:.1%} of the objective" in text
    assert cause in text
    after = trained(tmp_path / "after", centres, sizes, settings | parse_settings(advised(diagnosis)))
    assert after == pytest.approx(2.5, abs=0.1)
    assert not ALARMS & {*problems(diagnosed(tmp_path / "after"))}
    assert "biased" in problems(diagnosed(without(tmp_path / "before", "verdict", "shortfall")))


def test_steps_that_a_secure_sum_hides_are_not_taken_to_be_equal(tmp_path):
    fleet = [0.0, 0.0, 0.0, 10.0], [100, 100, 100, 1000]
    settings = {"strategy.name": "fedavg", "local.epochs": 1, "privacy.secure_aggregation": True}
    trained(tmp_path / "before", *fleet, settings)
    assert not [words for words in ALL_IS_WELL[:-1] if words in printed(tmp_path / "before")]
    advice = parse_settings(advised(diagnosed(tmp_path / "before")))
    assert trained(tmp_path / "after", *fleet, settings | advice) == pytest.approx(2.5, abs=0.1)
    assert "every client has its share" in printed(tmp_path / "after")


def test_a_client_that_came_too_late_calls_for_more_rounds_and_not_for_auto(tmp_path):
    settings = {"strategy.name": "fedavg", "availability.join": {"1": 59}, "local.steps": 2}
    trained(tmp_path, [0.0, 10.0], settings=settings)
    assert "Client 1 came late, so raise `rounds`" in printed(tmp_path)
    assert trained(tmp_path, [0.0, 10.0], settings=settings | {"rounds": 160}, resume=True) > 4.9
    assert not ALARMS & {*problems(diagnosed(tmp_path))}


@pytest.mark.parametrize("per_round", [1, 2])
@pytest.mark.parametrize("strategy", ["auto", "fedavg", "mifa"])
def test_a_site_that_takes_no_step_is_named(tmp_path, strategy, per_round):
    trained(
        tmp_path, [0.0, 10.0], [10, 64], {"strategy.name": strategy, "clients.per_round": per_round}, one_pass
    )
    named = [
        problem["clients"] for problem in diagnosed(tmp_path)["problems"] if problem["kind"] == "no-steps"
    ]
    assert named == [["0"]]
    assert not [words for words in ALL_IS_WELL if words in printed(tmp_path)]


def test_a_site_that_is_at_its_own_optimum_is_not_said_to_take_no_step(tmp_path):
    trained(tmp_path, [0.0, 1.0, 2.0])
    assert ("no-steps" in problems(diagnosed(tmp_path)), advised(diagnosed(tmp_path))) == (False, [])


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"strategy.name": "fedavg"}, True),
        ({"strategy.name": "mifa"}, False),
        ({"strategy.name": "fedavg", "local.epochs": 1}, False),
    ],
)
def test_without_influence_only_a_method_without_memory_and_with_equal_steps_is_told(
    tmp_path, settings, told
):
    trained(tmp_path, [0.0, 10.0], [32, 96], settings | SHIFTS | {"rounds": 50})
    recorded = diagnosed(tmp_path)["clients"]["0"]["realised"]
    diagnosis = diagnosed(without(tmp_path, "influence", "client_steps", "shortfall"))
    assert diagnosis["clients"]["0"]["realised"] == (pytest.approx(recorded) if told else None)
    assert ("unrecorded" in problems(diagnosis)) != told


@pytest.mark.parametrize("format", [1, 2])
def test_a_stored_run_says_what_cannot_be_told_until_it_is_resumed(tmp_path, format):
    run = Path(shutil.copytree(STORED / f"format-{format}/auto-40-clients", tmp_path / "run"))
    diagnosis = diagnosed(run)
    assert (diagnosis["biased"], diagnosis["misplaced_weight"], diagnosis["imbalance"]) == (None, None, {})
    for text in printed(run), write_report([run]).read_text("utf-8"):
        assert "shares of the model cannot be told" in text
    fedtide.simulate(run, overrides={"rounds": 30}, out=run, resume=True, workers=1)
    assert sum(client["realised"] for client in diagnosed(run)["clients"].values()) == pytest.approx(1)
    assert "They start at round 8" in printed(run)
