"""What a diagnosis says of each site: its results, its data, and what a defence took from it."""

import hashlib
import html
import re

import numpy as np
import pandas as pd
import pytest

import fedtide
from fedtide.report import write_report
from support.ledgers import (
    advised,
    diagnosed,
    learning_well,
    printed,
    problems,
    shifts,
    site,
    with_files,
    write_run,
)

EVERYBODY = np.ones((40, 4), bool)
COMPLETE = {"verdict": "complete"}


def run_with(folder, tables=(), **files):
    run = write_run(folder, EVERYBODY, tables=tables, fields=learning_well, metadata=COMPLETE)
    return with_files(run, **files)


def reported(run):
    page = write_report([run]).read_text("utf-8")
    body = page[page.index("<main>") : page.index("</main>")]
    return " ".join(html.unescape(re.sub("<.*?>", " ", body)).split())


def test_the_delivered_model_leads_and_each_harmed_site_is_named(tmp_path):
    sites = {"0": site(0.2), "1": site(-0.1), "2": site(-0.02), "3": {"missing": "it was away"}}
    run = run_with(tmp_path, sites=sites)
    (problem,) = diagnosed(run)["problems"]
    assert (problem["kind"], problem["clients"]) == ("harmed", ["1"])
    assert printed(run).startswith("run: 40 rounds of fedavg on 4 clients. Delivered")
    for text in printed(run), reported(run):
        assert "clearly worse than training alone for client 1 (loss 0.6 against 0.5)" in text
        assert "perhaps by chance, at client 2 (loss 0.52 against 0.5)" in text
        assert "no results for client 3 (it was away)" in text
        assert text.index("0.4733") < text.index("Running average: loss")  # The mean of 0.3, 0.6 and 0.52.


def test_a_site_that_the_shared_model_would_harm_is_named_although_it_got_another(tmp_path):
    sites = {"0": site(0.2), "1": site(0.0, -0.2, "alone", margin=0.0)}
    diagnosis = diagnosed(run_with(tmp_path, {"task": {"name": "table"}}, sites=sites))
    assert (problems(diagnosis), diagnosis["problems"][0]["clients"]) == (["shared-harms"], ["1"])
    assert advised(diagnosis) == ["task.site_intercept=true"]


def test_a_large_harm_is_a_problem_even_within_a_wide_interval(tmp_path):
    diagnosis = diagnosed(run_with(tmp_path, sites={"0": site(0.2), "1": site(-0.2, margin=0.4)}))
    assert (problems(diagnosis), diagnosis["problems"][0]["clients"]) == (["may-harm"], ["1"])


def test_sites_that_are_all_served_raise_no_problem(tmp_path):
    assert problems(diagnosed(run_with(tmp_path, sites={"0": site(0.2), "1": site(-0.02)}))) == []


def test_under_a_secure_sum_only_the_figures_over_all_sites_are_claimed(tmp_path):
    delivery = {"scores": True, "delivered": list("0123"), "pooled": {"examples": 90, "auc": 0.9}}
    text = printed(run_with(tmp_path, delivery=delivery))
    assert "together: auc 0.9. A model went to 4 sites. Each one's results stay in its own folder." in text
    assert "Delivered" not in printed(with_files(tmp_path, delivery={"scores": False, "delivered": ["0"]}))


def test_a_damaged_file_of_results_is_named(tmp_path):
    with pytest.raises(fedtide.InputError, match=r"Cannot read .*sites\.json"):
        diagnosed(run_with(tmp_path, sites=[1]))


def test_every_warning_about_the_data_is_a_problem_until_its_site_is_removed(tmp_path):
    warnings = [{"kind": "codes", "sites": [id], "column": "x", "message": f"At {id}."} for id in "12"]
    run = run_with(tmp_path, warnings=warnings)
    assert [own["text"] for own in diagnosed(run)["problems"]] == ["At 1.", "At 2."]
    (run / "roster.jsonl").write_text('{"remove": ["1"]}\n')
    assert [own["clients"] for own in diagnosed(run)["problems"]] == [["2"]]


def test_a_private_table_run_says_that_its_sites_were_not_compared(tmp_path):
    run = run_with(tmp_path, {"task": {"name": "table"}, "privacy": {"secure_aggregation": True}})
    assert "were not compared" in reported(run)
    assert "were not compared" not in printed(with_files(run, warnings=[]))


def test_the_weight_that_a_defence_took_is_shown_and_nobody_is_accused(tmp_path):
    def fields(record):
        return learning_well(record) | {"lowered": {"3": 0.9} | ({"1": 0.4} if record["round"] % 2 else {})}

    method = {"attackers": 1, "memory": 1.0, "stand_ins": {"copies": 24, "few_clients": 1}}
    run = write_run(tmp_path, EVERYBODY, fields=fields, metadata={"method": method})
    diagnosis, text = diagnosed(run), printed(run)
    assert [own["lowered"] for own in diagnosis["clients"].values()] == pytest.approx([0, 0.2, 0, 0.9])
    assert "lowered the weight of client 3 by 90%, 1 by 20%." in text
    assert (problems(diagnosis), re.findall(r"\S+ \S+ attacker", text)) == ([], ["withstand 1 attacker"])


def test_under_a_defence_the_target_caps_a_claimed_count_as_the_server_does(tmp_path):
    claims, method = {"examples": {"0": 10, "1": 10, "2": 10, "3": 10**6}}, {"method": {"attackers": 1}}
    run = write_run(tmp_path, EVERYBODY, 4, 0, {"clients": {"target": "examples"}}, lambda _: claims, method)
    assert diagnosed(run)["clients"]["3"]["target"] < 0.5


def test_the_advice_to_use_auto_keeps_the_defence(tmp_path):
    run = write_run(tmp_path, shifts(200, 8, 2, 5), metadata={"method": {"attackers": 2}})
    assert advised(diagnosed(run)) == ["strategy.name=auto", "strategy.attackers=2"]


def test_a_run_of_no_rounds_shows_the_sites_data_and_who_disagrees(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"site": np.repeat(list("abcd"), 100), "age": random.normal(50, 9, 400).round()})
    rows = rows.assign(y=np.arange(400) % 2, ward=np.where(np.arange(400) % 4 < 3, "<b>east", "west"))
    rows.loc[rows.site == "c", "age"] = 0
    rows.loc[:1, "ward"] = "a rare ward"
    rows.to_csv(tmp_path / "rows.csv", index=False)
    task = {"name": "table", "data": str(tmp_path / "rows.csv"), "client_column": "site", "target": "y"}
    run = fedtide.simulate(
        {"rounds": 0, "task": task, "clients": {"names": list("abcd")}}, out=tmp_path / "run"
    )
    diagnosis = diagnosed(run.directory)
    assert [(own["kind"], own["clients"]) for own in diagnosis["problems"]] == [("data", ["c"])]
    age = rows.age[rows.site == "b"]
    for text in printed(run.directory), reported(run.directory):
        assert f"{age.mean():.4g} ± {age.std():.4g}" in text
        assert re.search(r"= <b>east \S+ \S+ 75 \(75%\)", text)
        assert not re.search("rare ward|Too short|untrained", text)
    assert "Rows whose y is 1" in reported(run.directory)


def test_a_private_runs_empty_rounds_are_no_imbalance_and_its_time_has_a_name(tmp_path):
    def fields(record):
        empty = {"asked": [], "weights": {}} if record["round"] % 4 != 1 else {}
        return empty | {"epsilon": 1.0, "seconds": {"train": 0.05}}

    tables = {"privacy": {"unit": "client", "epsilon": 8.0, "delta": 1e-5, "clip": 0.3}}
    run = write_run(tmp_path, EVERYBODY, tables=tables, fields=fields)
    assert diagnosed(run)["imbalance"]["20"] == 0
    assert "In 75% of the rounds privacy's limits let nobody be asked" in printed(run)
    assert "checkpoints 90%." in printed(run)


@pytest.mark.parametrize(
    ("privacy", "sent"),
    [
        (None, "model updates; training losses; its numbers of examples"),
        ({"secure_aggregation": True}, "masked model updates; training losses."),
        ({"unit": "example", "epsilon": 1.0, "delta": 1e-5, "clip": 1.0}, "sent model updates."),
    ],
)
def test_the_methods_say_what_left_the_sites_and_hash_the_files(tmp_path, privacy, sent):
    run = run_with(tmp_path, {"privacy": privacy} if privacy else {})
    assert sent in reported(run)
    assert hashlib.sha256((run / "rounds.jsonl").read_bytes()).hexdigest() in reported(run)


def test_an_experiment_that_may_hold_a_password_is_not_hashed(tmp_path):
    run = run_with(tmp_path, {"task": {"name": "task.py:make", "pin": "1234"}})
    assert hashlib.sha256((run / "experiment.toml").read_bytes()).hexdigest() not in reported(run)
