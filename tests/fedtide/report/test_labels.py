"""Names, settings and results in a report: what differs looks different, and secrets stay out."""

import html
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedtide.analysis.stored_run import StoredRun
from fedtide.report import write_report
from fedtide.report.abbreviation import short_names
from fedtide.report.settings import shared_and_own
from support.ledgers import printed, with_files, write_run

ONLINE = np.ones((30, 2), bool)


def text_of(*runs):
    page = write_report(runs).read_text("utf-8")
    return " ".join(
        html.unescape(re.sub("<.*?>", " ", page[page.index("<body>") : page.index("</main>")])).split()
    )


def settings_of(folder, *tables, online=ONLINE):
    runs = [write_run(folder / str(place), online, tables=own) for place, own in enumerate(tables)]
    return shared_and_own([StoredRun.open(run) for run in runs])


def scoring(accuracy):
    def fields(record):
        now = accuracy * min(1, record["round"] / 10) + (record["round"] == 30) * 0.03
        return {
            "metrics": {"accuracy": now, "averaged_accuracy": now, "loss": 1 - now, "averaged_loss": 1 - now}
        }

    return fields


def test_short_names_keep_the_part_that_differs():
    names = [f"hospital-{region}-{number:02}" for region in ("europe", "asia") for number in (1, 14)]
    assert short_names(names, 14) == ["…europe-01", "…europe-14", "…asia-01", "…asia-14"]
    assert short_names(["oslo", "lyon"], 14) == ["oslo", "lyon"]


@given(
    st.lists(st.lists(st.sampled_from(["site", "-", "0", "17", "é"]), max_size=14).map("".join), unique=True)
)
def test_different_names_never_look_the_same(names):
    assert len(set(short_names(names, 10))) == len(names)


def test_long_lists_that_differ_late_are_not_shared_and_show_where(tmp_path):
    lists = [{"clients": {"target": [1.0] * 90 + [last] + [1.0] * 9}} for last in (2.5, 3.5)]
    shared, own = settings_of(tmp_path, *lists, online=np.ones((1, 100)))
    assert "clients.target" not in shared
    assert ["2.5" in own[0]["clients.target"], "3.5" in own[1]["clients.target"]] == [True, True]
    assert len(own[0]["clients.target"]) < 100


def test_a_value_that_differs_is_shown_also_where_it_is_the_default(tmp_path):
    shared, own = settings_of(tmp_path, {}, {"local": {"momentum": 0.9}, "time_limit": 5.0})
    assert own == [
        {"local.momentum": "0.0", "time_limit": "not set"},
        {"local.momentum": "0.9", "time_limit": "5.0"},
    ]
    assert "local.weight_decay" not in shared


@pytest.mark.parametrize(
    "tables",
    [
        {"task": {"name": "task.py:make", "source": "postgres://ada:hunter22@db/patients"}},
        {"task": {"name": "task.py:make", "anything": "hunter22"}},
        {"task": {"name": "task.py:make", "sources": [{"header": "Bearer hunter22"}]}},
        {"task": {"name": "task.py:make", "token": "/hunter22"}},
        {"task": {"name": "table", "data": "/home/https://ada:hunter22@host"}},
        {"strategy": {"name": "method.py:mine", "account": "hunter22"}},
    ],
)
def test_no_text_that_could_be_a_password_is_shown(tmp_path, tables):
    run = write_run(tmp_path, ONLINE, tables=tables)
    assert "hunter22" not in write_report([run]).read_text("utf-8") + printed(run)
    assert "(hidden)" in text_of(run)


def test_hidden_values_are_told_apart_and_a_folder_does_not_give_them_away(tmp_path):
    runs = [
        write_run(
            tmp_path / f"fedavg,task.db=postgres___ada_{password}" / "seed-0",
            ONLINE,
            tables={"task": {"name": "task.py:make", "db": f"postgres://ada:{password}@db", "width": 8}},
        )
        for password in ("hunter22", "swordfish")
    ]
    assert not re.search("hunter22|swordfish", write_report(runs).read_text("utf-8"))
    for shown in "task.db (hidden) #1", "task.db (hidden) #2", "task.width 8":
        assert shown in text_of(*runs)


def test_the_best_complete_run_is_marked_with_its_lead(tmp_path):
    incomplete = {"verdict": "incomplete", "left_out": {"1": "never counted"}}
    for name, accuracy, metadata in ("low", 0.7, {}), ("high", 0.8, {}), ("partial", 0.9, incomplete):
        write_run(tmp_path / name, ONLINE, fields=scoring(accuracy), metadata=metadata)
    text = text_of(tmp_path)
    assert "high ★ best by 10.0 points no problem found" in text
    assert "partial incomplete" in text
    assert text.count("★") == 1


def test_the_table_and_the_diagnosis_give_the_same_accuracy(tmp_path):
    text = text_of(write_run(tmp_path, ONLINE, fields=scoring(0.8)))
    assert "no problem found 81.0% 81.0%" in text
    assert "Last model: accuracy 81.0%" in text
    assert "83.0%" not in text


def test_a_bad_seed_shows_beside_the_verdict_of_a_good_one(tmp_path):
    for seed, accuracy in enumerate([0.8, 0.1]):
        write_run(tmp_path / "run" / f"seed-{seed}", ONLINE, seed=seed, fields=scoring(accuracy))
    assert "seed 1 did not learn" in text_of(tmp_path)


def test_the_verdict_of_several_seeds_is_the_worst_ones(tmp_path):
    for seed, accuracy in enumerate([0.8, 0.1, 0.8]):
        write_run(tmp_path / "run" / f"seed-{seed}", ONLINE, seed=seed, fields=scoring(accuracy))
    assert "did not learn (1 of 3 seeds)" in text_of(tmp_path)
    assert "This is about seed 1." in text_of(tmp_path)
    assert "no problem found" not in text_of(tmp_path).lower()


@pytest.mark.parametrize("rounds", [8, 30])
def test_a_model_at_chance_is_never_the_best(tmp_path, rounds):
    for name, accuracy in ("low", 0.08), ("high", 0.11):
        write_run(tmp_path / name, ONLINE[:rounds], fields=scoring(accuracy))
    assert "★" not in text_of(tmp_path)


def test_the_star_can_follow_the_sites_results(tmp_path):
    for name, accuracy, auc in ("low", 0.7, 0.9), ("high", 0.8, 0.85):
        with_files(
            write_run(tmp_path / name, ONLINE, fields=scoring(accuracy)), delivery={"pooled": {"auc": auc}}
        )
    page = write_report([tmp_path], rank_by="auc").read_text("utf-8")
    assert re.findall(r'(\w+)</span>\s*<small class="lead-mark">(.*?)<', page) == [("low", "★ best by 0.05")]


def test_a_shortened_list_keeps_every_value_that_differs(tmp_path):
    first = [float(n) for n in range(1, 101)]
    second = [-value + 1000 if value in (30, 60, 90) else value for value in first]
    lists = [{"clients": {"target": own}} for own in (first, second)]
    _, own = settings_of(tmp_path / "two", *lists, online=np.ones((1, 100)))
    assert {"30.0", "60.0", "90.0"} <= {*own[0]["clients.target"].split(", ")}
    assert {"970.0", "940.0", "910.0"} <= {*own[1]["clients.target"].split(", ")}
    odd_one = {"clients": {"target": [1.0] * 70 + [9.0] + [1.0] * 29}}
    shared, _ = settings_of(tmp_path / "one", odd_one, online=np.ones((1, 100)))
    assert shared["clients.target"] == "1.0 × 70, 9.0, 1.0 × 29"
