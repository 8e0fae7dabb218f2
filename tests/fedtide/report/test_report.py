"""What a report holds, and where it is written."""

import base64
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from fedtide import InputError
from fedtide.report import write_report
from fedtide.report.curves import thinned
from fedtide.report.groups import group_runs
from support.ledgers import shifts, write_run

ONLINE = shifts(40, 4, 2, 5)


def data_of(page):
    return json.loads(re.search('id="data">(.*?)</script>', page.read_text("utf-8"))[1])


def scoring(accuracy):
    return lambda record: {"metrics": {"accuracy": accuracy, "averaged_accuracy": accuracy}}


def test_seeds_are_one_curve_with_a_spread_and_an_unfinished_one_is_named(tmp_path):
    for seed, accuracy in enumerate([0.6, 0.8]):
        write_run(tmp_path / "fedavg" / f"seed-{seed}", ONLINE, seed=seed, fields=scoring(accuracy))
    write_run(tmp_path / "fedavg" / "seed-2", ONLINE[:3], seed=2, tables={"rounds": 40}, fields=scoring(0.1))
    write_run(tmp_path / "unstarted" / "seed-0", ONLINE[:0], tables={"rounds": 40})
    page = write_report([tmp_path])
    assert page == tmp_path / "report.html"
    fedavg, unstarted = data_of(page)["groups"]
    curve = fedavg["curves"]["accuracy"]["whole"]
    assert (fedavg["label"], fedavg["seeds"], unstarted["curves"]) == ("fedavg", 3, {})
    assert [curve[name][-1] for name in ("low", "mean", "high")] == [0.6, 0.7, 0.8]
    # Two clients take five steps in each round of half a second.
    assert [curve[name][-1] for name in ("round", "steps", "time")] == [40, 400, 20]
    for text in "70.0% ± 14.1%", "seed 2 unfinished, at round 3", "--set strategy.name=auto":
        assert text in page.read_text("utf-8")


def test_only_runs_that_differ_in_seed_alone_are_grouped(tmp_path):
    runs = [
        write_run(tmp_path / "first", ONLINE),
        write_run(tmp_path / "second", ONLINE, seed=1),
        write_run(tmp_path / "repeat", ONLINE),
        write_run(tmp_path / "a" / "run", ONLINE, seed=2, tables={"local": {"lr": 0.5}}),
        write_run(tmp_path / "b" / "run", ONLINE, seed=3, tables={"local": {"lr": 0.7}}),
    ]
    groups = {group.label: len(group.runs) for group in group_runs([*runs, runs[0]])}
    assert groups == {"first": 2, "repeat": 1, "a/run": 1, "b/run": 1}


def test_a_report_replaces_a_report_and_nothing_else(tmp_path):
    run = write_run(tmp_path / "run", ONLINE)
    page = write_report([run])
    assert write_report([run, write_run(tmp_path / "other", ONLINE, 1)]) == page == run / "report.html"
    assert len(data_of(page)["groups"]) == 2
    page.write_text("<p>My notes")
    for out in None, run / "rounds.jsonl":
        with pytest.raises(InputError, match="not a Fedtide report"):
            write_report([run], out)
    assert page.read_text() == "<p>My notes"


def test_a_report_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from fedtide.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "report", write_run(tmp_path, ONLINE)], check=True)
    assert data_of(tmp_path / "report.html")["groups"][0]["cycle"] == 10


def test_no_folder_of_its_author_goes_into_a_report(tmp_path):
    run = write_run(tmp_path / "run", ONLINE, tables={"task": {"name": f"{tmp_path}/task.py:make"}})
    assert tmp_path.name not in write_report([run]).read_text("utf-8")


@pytest.mark.parametrize("cycle", [20, 499, 500, 503, 8_000])
def test_thinning_keeps_a_cycles_amplitude_and_invents_no_other(cycle):
    rounds = np.arange(1.0, 300_001)
    values = np.sin(2 * np.pi * rounds / cycle)
    curve = thinned(np.stack([rounds, rounds, rounds, values], 1), 600, cycle)
    assert len(curve["mean"]) <= 600
    if curve["width"] < cycle:
        assert curve["mean"] == pytest.approx(np.sin(2 * np.pi * np.array(curve["round"]) / cycle), abs=0.05)
    else:
        assert np.abs(curve["mean"][1:]).max() < 1e-6
        assert min(curve["high"][1:]) > 0.99 > -0.99 > max(curve["low"][1:])


def test_a_long_runs_picture_is_even_and_its_close_view_is_exact(tmp_path):
    online = shifts(3_001, 6, 3, 4)

    def lose_the_last(record):
        return {"weights": {}, "missed": {"0": "lost"}} if record["round"] == 3_001 else {}

    (group,) = data_of(write_report([write_run(tmp_path, online, fields=lose_the_last)]))["groups"]
    whole, close = (
        np.frombuffer(base64.b64decode(group["pictures"][view]["cells"]), np.uint8).reshape(6, -1)
        for view in ("whole", "close")
    )
    assert len(np.unique(whole[:, :-1])) == 1
    assert np.array_equal(close % 6 > 0, online[group["pictures"]["close"]["first"] - 1 :].T)
    assert np.argwhere(close // 36).tolist() == [[0, close.shape[1] - 1]]


def test_a_report_of_many_noisy_runs_stays_under_ten_megabytes(tmp_path):
    def noise(record):
        names = ("loss", "accuracy", "averaged_loss", "averaged_accuracy")
        return {"metrics": dict(zip(names, random.random(4), strict=True)), "train_loss": random.random()}

    random = np.random.default_rng(0)
    for number in range(10):
        write_run(tmp_path / str(number), shifts(610, 250, 5, 20), 3, fields=noise)
    assert write_report([tmp_path]).stat().st_size < 10**7
