import csv
import re

import pytest

import fedtide
from fedtide.analysis.redaction import without_secrets
from fedtide.comparison.entries import plan_entries
from fedtide.comparison.table import as_text
from fedtide.experiment.loading import PRESETS
from support import bowls
from support.processes import ledger

EXPERIMENT = bowls.experiment(
    [[0.0], [1.0], [5.0]],
    40,
    task={"noise": 1.0},
    clients={"per_round": 2},
    availability={"kind": "bernoulli", "probability": 0.7},
)


def rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_the_command_runs_a_grid_in_parallel_and_survives_divergence(fedtide, tmp_path):
    path = bowls.write(tmp_path, [[1.0], [2.0]], 200, task={"noise": 1.0})
    output = fedtide(
        *("compare", path, "--strategies", "fedavg,amplified", "--seeds", "2", "--out", "all", "--jobs", "2"),
        *("--grid", "local.lr=0.05,30", "--grid", "strategy.amplification=2"),
    ).succeeds()
    table = {row["strategy"]: row for row in rows(tmp_path / "all/compare.csv")}
    assert {label: row["status"] for label, row in table.items()} == {
        "fedavg local.lr=0.05": "finished",
        "fedavg local.lr=30": "diverged (2 of 2)",
        "amplified local.lr=0.05 strategy.amplification=2": "finished",
        "amplified local.lr=30 strategy.amplification=2": "diverged (2 of 2)",
    }
    assert "diverged (2 of 2)" in output
    assert (tmp_path / "all/report.html").exists()

    runs = [ledger(tmp_path / f"all/fedavg,local.lr=0.05/seed-{seed}") for seed in (0, 1)]
    late = [[line["metrics"]["loss"] for line in lines[180:] if "metrics" in line] for lines in runs]
    first, second = (sum(losses) / len(losses) for losses in late)
    row = table["fedavg local.lr=0.05"]
    assert float(row["loss"]) == pytest.approx((first + second) / 2)
    assert float(row["loss_std"]) == pytest.approx(abs(first - second) / 2**0.5)
    assert int(row["steps"]) == 200 * 2 * 2
    assert int(row["bytes"]) == sum(sum(line["bytes"].values()) for line in runs[0]) > 0


def test_methods_share_availability_and_finished_runs_are_not_run_again(tmp_path):
    fedtide.compare(EXPERIMENT, ["fedavg"], out=tmp_path, jobs=1)
    first = ledger(tmp_path / "fedavg/seed-0")
    result = fedtide.compare(EXPERIMENT, ["fedavg", "mifa"], out=tmp_path, jobs=1)
    assert ledger(tmp_path / "fedavg/seed-0") == first
    assert [line["online"] for line in ledger(tmp_path / "mifa/seed-0")] == [line["online"] for line in first]
    assert [row["strategy"] for row in result.rows] == ["fedavg", "mifa"]


def test_a_budget_of_steps_gives_more_rounds_to_fewer_steps():
    entries = plan_entries(EXPERIMENT, [], 1, {"local.steps": [1, 8]}, {}, "steps", None)
    assert [entry.experiment["rounds"] for entry in entries] == [80, 10]


def test_a_budget_of_seconds_ends_with_the_first_round_past_it(tmp_path):
    fedtide.compare(EXPERIMENT, budget="seconds", amount=0.2, out=tmp_path, jobs=1)
    *earlier, last = ledger(tmp_path / "fedavg/seed-0")
    assert all(line["time"] < 0.2 for line in earlier)
    assert last["time"] >= 0.2
    assert "metrics" in last


def test_a_label_is_neither_a_path_nor_a_formula(tmp_path):
    experiment = EXPERIMENT | {"rounds": 1, "compare": {"variants": {"=1+1/../../x": {}}}}
    fedtide.compare(experiment, out=tmp_path / "all", jobs=1)
    assert [path.name for path in tmp_path.iterdir()] == ["all"]
    assert not rows(tmp_path / "all/compare.csv")[0]["strategy"].startswith("=")


def test_bad_input_is_refused_before_any_run(tmp_path):
    for strategies, grid, message in (
        (["fedavg", "fedprox"], {}, "strategy.mu is missing"),
        (["fedavg"], {"strategy.amplification": [2]}, "None of the strategies takes"),
        (["fedavg"], {"local.lr": [0.1, -1]}, "greater than 0"),
        (["fedavg"], {"rounds": [0]}, "rounds = 0"),
    ):
        with pytest.raises(fedtide.InputError, match=message):
            fedtide.compare(EXPERIMENT, strategies, grid=grid, out=tmp_path / "all")
    with pytest.raises(fedtide.InputError, match="Choose from: rounds, steps, seconds"):
        fedtide.compare(EXPERIMENT, budget="epochs", out=tmp_path / "all")
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.toml")))
def test_every_run_of_a_preset_is_valid_and_different(preset):
    entries = plan_entries(preset, [], 1, {}, {}, "rounds", None)
    assert len({str(entry.experiment) for entry in entries}) == len(entries)


def test_runs_of_code_that_has_since_changed_are_not_reused(tmp_path):
    code = "from support import bowls\ndef make(): return bowls.make_task([[{}]])"
    experiment = {"rounds": 2, "task": {"name": f"{tmp_path}/task.py:make"}, "clients": {"count": 1}}
    (tmp_path / "task.py").write_text(code.format(7.0))
    fedtide.compare(experiment, out=tmp_path / "all", jobs=1)
    (tmp_path / "task.py").write_text(code.format(70.0))
    with pytest.raises(fedtide.InputError, match="stale"):
        fedtide.compare(experiment, out=tmp_path / "all", jobs=1)


def test_a_run_that_fails_is_a_row(tmp_path):
    result = fedtide.compare(EXPERIMENT, grid={"server.max_update_norm": [1e-9, 9]}, out=tmp_path, jobs=1)
    assert [row["status"] for row in result.rows] == ["failed (1 of 1)", "finished"]


def test_an_incomplete_run_is_shown_as_such_and_has_no_rank(tmp_path):
    slow = {"availability": {"kind": "always", "seconds": [1, 1, 100]}, "clients.per_round": 3}
    result = fedtide.compare(EXPERIMENT, ["fedavg", "auto"], overrides=slow, out=tmp_path, jobs=1)
    assert [(row["status"], row["rank"]) for row in result.rows] == [
        ("incomplete (1 of 1)", None),
        ("finished", 1),
    ]
    assert "incomplete (1 of 1)" in as_text(result.rows).splitlines()[1]
    assert result.rows[0]["loss"] > result.rows[1]["loss"]
    assert "client 2 (never counted" in rows(tmp_path / "runs.csv")[0]["reason"]


def test_epsilon_comes_with_its_terms_and_a_bias_with_its_size(tmp_path):
    privacy = {"unit": "client", "epsilon": 1e6, "delta": 1e-5, "clip": 5.0, "disclose": ["counts"]}
    away = {"availability.probability": [1.0, 1.0, 0.0]}
    grid = {"privacy.delta": [1e-5, 1e-3]}
    result = fedtide.compare(
        EXPERIMENT | {"privacy": privacy}, grid=grid, overrides=away, out=tmp_path, jobs=1
    )
    text = as_text(result.rows)
    assert (
        "ε is at δ = 0.001, for each client, apart from the disclosed counts: fedavg privacy.delta=0.001."
        in text
    )
    assert f"{result.rows[0]['shortfall']:.0%}" in text.splitlines()[1]
    for name in "compare.csv", "runs.csv":
        terms = [(row["privacy_unit"], row["delta"], row["disclosed"]) for row in rows(tmp_path / name)]
        assert terms == [("client", "1e-05", "counts"), ("client", "0.001", "counts")]


def test_runs_on_the_simulated_clock_are_ranked_at_the_same_time(tmp_path):
    # The slow variant ends with the better model, but has hardly begun when the quick one ends.
    variants = {
        "slow": {"availability.seconds": 50, "local.lr": 0.02},
        "quick": {"availability.seconds": 1, "local.lr": 0.01},
    }
    experiment = bowls.experiment([[9.0], [11.0]], 40, compare={"variants": variants})
    slow, quick = fedtide.compare(experiment, out=tmp_path, jobs=1).rows
    assert slow["averaged_loss"] < quick["averaged_loss"]
    assert (slow["rank"], quick["rank"], slow["seconds"], slow["clock"]) == (2, 1, 2_000, "simulated")
    assert "Simulated s  Averaged at 40.0 s  Rank" in as_text([slow, quick])


def test_budgets_count_buffers_and_refuse_what_cannot_be_equal():
    variants = {"all": {}, "buffered": {"server.buffer": 1}, "cosine": {"local.schedule": "cosine"}}
    experiment = EXPERIMENT | {"compare": {"variants": variants}}
    entries = plan_entries(experiment, ["all", "buffered"], 1, {}, {}, "steps", None)
    assert [entry.experiment["rounds"] for entry in entries] == [40, 80]
    for names, message in (
        (["all", "buffered"], "simulated seconds"),
        (["cosine"], "needs the number of rounds"),
    ):
        with pytest.raises(fedtide.InputError, match=message):
            plan_entries(experiment, names, 1, {}, {}, "seconds", None)
    with pytest.raises(fedtide.InputError, match="steps of an epoch"):
        plan_entries(EXPERIMENT | {"local": {"epochs": 1}}, [], 1, {}, {}, "steps", 100)


def test_a_secret_in_the_grid_is_only_in_files_for_their_owner(tmp_path, caplog):
    (tmp_path / "task.py").write_text(
        "from support import bowls\ndef make(db: str, model: str): return bowls.make_task([[1.0]])"
    )
    experiment = {"rounds": 2, "task": {"name": f"{tmp_path}/task.py:make"}, "clients": {"count": 1}}
    grid = {
        "task.db": ["postgres://ada:hunter22@a", "postgres://ada:hunter22@b"],
        "task.model": ["resnet-18"],
    }
    caplog.set_level("INFO", "fedtide")
    result = fedtide.compare(experiment, grid=grid, out=tmp_path / "all", jobs=1)
    labels = [f"auto task.db=hidden-{place} task.model=resnet-18" for place in (1, 2)]
    assert [row["strategy"] for row in result.rows] == labels
    assert "hunter22" not in caplog.text
    for path in result.directory.rglob("*"):
        assert "hunter22" not in path.name
        if path.is_file() and path.stat().st_mode & 0o044:
            assert b"hunter22" not in path.read_bytes(), path


def test_a_failure_does_not_quote_a_secret():
    settings = {"task.name": "task.py:make", "task.db": "postgres://ada:hunter22@a"}
    message = "postgres://ada:hunter22@a refused the password hunter22"
    assert without_secrets(message, settings) == "(hidden) refused the password (hidden)"


def test_runs_are_ranked_by_the_column_that_is_named(tmp_path):
    def ranks(rank_by):
        grid = {"local.steps": [1, 8]}
        experiment = bowls.experiment([[9.0], [11.0]], 25, local={"lr": 0.01})
        result = fedtide.compare(experiment, grid=grid, rank_by=rank_by, out=tmp_path, jobs=1)
        starred = re.findall(
            r"steps=(\d)</span>\s*<small class=\"lead-mark", result.report.read_text("utf-8")
        )
        return [row["rank"] for row in result.rows], starred

    assert ranks(None) == ranks("loss") == ([2, 1], ["8"])
    assert ranks("max:loss") == ([1, 2], ["1"])
    assert ranks("steps") == ([1, 2], [])
    for name, message in ("acuracy", "max:acuracy or min:acuracy"), ("averaged_los_loss", "Did you mean"):
        with pytest.raises(fedtide.InputError, match=message):
            ranks(name)
