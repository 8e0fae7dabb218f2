"""What surrounds a run on the command line: the display, the metrics endpoint and the closing summary."""

import shlex
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from math import inf
from pathlib import Path

from rich.console import Console

from fedtide.analysis.diagnosis.problems import of_sites
from fedtide.analysis.formatting import by_reason
from fedtide.analysis.site_results import SiteResults
from fedtide.analysis.stored_run import StoredRun
from fedtide.experiment.loading import load_experiment, parse_settings
from fedtide.experiment.prepared import Prepared
from fedtide.runtime import logs, metrics_endpoint
from fedtide.runtime.description import description_summary
from fedtide.runtime.progress import LiveProgress, Progress, describe_metrics
from fedtide.runtime.result import Result
from fedtide.runtime.run import Runner, choose_directory
from fedtide_proto.errors import IncompleteError, listing
from fedtide_proto.wire.address import Address
from fedtide_server.ledger.private import describe_spending
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.monitoring.tensorboard import TensorBoard
from fedtide_server.storage.file_names import AVERAGED, BEST, DESCRIPTION, LEDGER, MODEL, SITES
from fedtide_server.storage.run_directory import Start
from fedtide_server.target import TOLERATED_SHARE


@contextmanager
def watched(
    source: str,
    settings: list[str] | None,
    out: Path | None,
    start: Start,
    device: str,
    metrics: str | None,
    linger: float,
    tensorboard: bool = False,
) -> Iterator[tuple[Runner, Callable[[Result], None]]]:
    """The runner to run, and what to call with its result."""
    prepared = Prepared.of(load_experiment(source, parse_settings(settings or ())))
    progress = (
        LiveProgress(Console(stderr=True))
        if sys.stderr.isatty() and logs.current_format() == "text"
        else Progress()
    )
    runner = Runner(prepared, choose_directory(source, out, start), device, progress=progress)
    with ExitStack() as stack:
        if metrics:
            runner.metrics = Metrics()
            stack.enter_context(metrics_endpoint.exposed(runner.metrics.registry, Address.parse(metrics)))
        if tensorboard:
            runner.observers = [
                stack.enter_context(closing(TensorBoard(runner.directory.path / "tensorboard")))
            ]
        results: list[Result] = []

        def show(result: Result) -> None:
            results.append(result)
            best = {"best_metrics": result.best_metrics} if result.best_metrics else {}
            logs.report_result(
                summary(prepared, result), verdict=result.verdict, metrics=result.metrics, **best
            )

        yield runner, show
        if metrics:
            metrics_endpoint.linger(linger)
    if any(result.verdict == "incomplete" for result in results):
        raise IncompleteError(
            f"The run is incomplete: client {listing(list(results[0].left_out))} was left out."
        )


def summary(prepared: Prepared, result: Result) -> str:
    if not (prepared.experiment.rounds or prepared.experiment.start_from):
        return description_summary(result)
    metrics = result.metrics
    rows, sites = {"Objective": prepared.objective}, SiteResults(StoredRun.open(result.directory))
    if lines := sites.lines() + [problem.text for problem in of_sites(sites)]:
        rows["Delivered"] = f"\n{'':18}".join(part for line in lines for part in textwrap.wrap(line, 90))
    files = [
        MODEL,
        AVERAGED,
        LEDGER,
        *(name for name in (SITES, DESCRIPTION) if (result.directory / name).exists()),
    ]
    if result.best_round and (result.directory / BEST).exists():
        files.insert(0, BEST)
        use = ", which `fedtide predict` uses" if prepared.experiment.task.name == "table" else ""
        rows["Best model"] = f"{describe_metrics(result.best_metrics)} (round {result.best_round}{use})"
    if metrics:
        rows |= {
            "Last model": describe_metrics(metrics),
            "Averaged model": describe_metrics(metrics, "averaged_"),
        }
    if "coverage" in metrics:
        rows["Measured on"] = f"clients' held-out data, covering {metrics['coverage']:.0%} of the objective"
        if stale := result.stale:
            rows["Measured on"] += (
                f"\n{'':18}{stale['share']:.0%} was away at the end, and counts by its latest evaluation "
                f"(round {stale['since']:,} or later)"
            )
    if result.worst and not sites.scored:
        losses = (f"{id} (loss {own.get('loss', inf):.4g})" for id, own in result.worst.items())
        rows["Worst clients"] = ", ".join(losses)
    if result.never_counted:
        rows["Never counted"] = f"client {listing(result.never_counted)}"
    if result.dropped_out:
        rows["Away at end"] = f"client {listing(result.dropped_out)}"
    if result.left_out:
        rows["Left out"] = by_reason(result.left_out, f"\n{'':18}")
    if result.privacy and result.privacy["unit"]:
        rows["Privacy"] = describe_spending(result.privacy)
    if result.verdict == "complete" and (result.shortfall or 0) > TOLERATED_SHARE:
        rows["Bias"] = f"this strategy has not made up for {result.shortfall:.0%} of the objective"
    rows["Verdict"] = str(result.verdict)
    rows["Results"] = f"{result.directory}: {', '.join(files)}"
    rows["Next"] = f"fedtide diagnose {shlex.quote(str(result.directory))}"
    strategy = prepared.experiment.strategy.name
    head = f"Finished {result.rounds:,} rounds of {strategy} in {result.seconds:,.1f} s."
    head = head if prepared.experiment.rounds else "Evaluated the model at the sites, and trained nothing."
    return "\n".join([head, *(f"  {name:<16}{text}" for name, text in rows.items())])
