"""Compares strategies by simulating each over several seeds and a grid of settings."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from fedtide.analysis.ranking import COSTS, Ranking
from fedtide.comparison.entries import Entry, plan_entries
from fedtide.comparison.table import Row, summarise, write_csv
from fedtide.comparison.trial import Trial, run_trial
from fedtide.experiment.loading import Source, name_of
from fedtide.report import write_report
from fedtide.runtime.processes import cores
from fedtide_proto.errors import InputError, suggestion

log = logging.getLogger("fedtide")


@dataclass(frozen=True)
class Comparison:
    directory: Path
    rows: list[Row]
    """One for each strategy and point of the grid, as in `compare.csv`."""
    report: Path | None


def compare(
    experiment: Source,
    strategies: Sequence[str] = (),
    *,
    seeds: int | None = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    budget: str = "rounds",
    amount: float | None = None,
    rank_by: str | None = None,
    out: str | Path | None = None,
    jobs: int = -1,
    device: str = "auto",
) -> Comparison:
    """Simulate each strategy at each point of the grid with each seed, through joblib's active backend.

    Calling it again with the same `out` reuses finished runs and resumes interrupted ones.

    Args:
        experiment: A TOML file, a run directory, a preset's name or a dict.
        strategies: Names of strategies, or of the experiment's variants. The default is all its variants.
        seeds: How many seeds to run, counting up from the experiment's own.
        grid: The values to try for each key, such as `{"local.lr": [0.01, 0.03]}`.
        overrides: Keys to change in every run.
        budget: What is equal for all runs: "rounds", "steps" or "seconds".
        amount: The size of that budget. The default is the experiment's own, or 60 seconds.
        rank_by: A column of `compare.csv`, after "max:" or "min:" if its name does not say which is better.
        out: The folder for the runs, the tables and the report. The default is `runs/compare-NAME`.
        jobs: How many runs go at a time. -1 means one for each core.
        device: "cpu", "cuda", "cuda:1", or "auto" for a GPU if there is one.

    >>> comparison = compare("demo", ["fedavg", "auto"], overrides={"rounds": 120}, jobs=1)
    >>> [(row["strategy"], row["status"]) for row in comparison.rows]
    [('fedavg', 'finished'), ('auto', 'finished')]
    """
    ranking = Ranking.parse(rank_by) if rank_by else None
    entries = plan_entries(experiment, strategies, seeds, grid or {}, overrides or {}, budget, amount)
    directory = Path(out or Path("runs", f"compare-{name_of(experiment)}"))
    if (directory / "experiment.toml").exists():
        raise InputError(f"{directory} holds an experiment or a run. Give --out a folder of its own.")
    trials = _run(entries, directory, jobs, device)
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    ranking = ranking.among(metrics) if ranking else Ranking.default(metrics)
    rows = summarise(trials, ranking, equal_time=budget == "seconds")
    write_csv(directory / "compare.csv", rows)
    write_csv(directory / "runs.csv", [trial.row() for trial in trials])
    if ranking and metrics and ranking.metric not in (*metrics, *COSTS):
        raise InputError(
            f"--rank-by: the runs have no {ranking.metric!r}. {suggestion(ranking.metric, metrics)} "
            "They are kept, so the corrected command does not run them again."
        )
    started = [directory / entry.folder for entry, trial in zip(entries, trials, strict=True) if trial.rounds]
    report = write_report(started, directory / "report.html", rank_by=rank_by) if started else None
    return Comparison(directory, rows, report)


def _run(entries: Sequence[Entry], directory: Path, jobs: int, device: str) -> list[Trial]:
    jobs = min(effective_n_jobs(jobs), len(entries))
    workers = max(1, cores() // jobs)
    log.info("Comparing in %s: %d runs, %d at a time.", directory, len(entries), jobs)

    streams = get_active_backend()[0].supports_return_generator
    parallel = Parallel(jobs, batch_size=1, return_as="generator_unordered" if streams else "list")
    trials: dict[tuple[str, int], Trial] = {}
    for trial in parallel(
        delayed(run_trial)(entry, directory.absolute(), device, workers) for entry in entries
    ):
        trials[trial.label, trial.seed] = trial
        outcome = f"{trial.label}, seed {trial.seed}: {trial.status}. {trial.reason}".rstrip()
        log.info("%d/%d: %s", len(trials), len(entries), outcome)
    return [trials[entry.label, entry.seed] for entry in entries]
