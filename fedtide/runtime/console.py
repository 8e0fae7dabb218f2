"""What surrounds a run on the command line: the display, the metrics endpoint and the closing summary."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import inf
from pathlib import Path

from rich.console import Console

from fedtide.experiment.loading import load_experiment, parse_settings
from fedtide.experiment.prepared import Prepared
from fedtide.result import Result
from fedtide.runtime import metrics_endpoint
from fedtide.runtime.progress import LiveProgress, Progress, describe_metrics
from fedtide.runtime.run import Runner, choose_directory
from fedtide_proto.errors import listing
from fedtide_proto.wire.address import Address
from fedtide_server.monitoring.prometheus import Metrics
from fedtide_server.storage.file_names import AVERAGED, LEDGER, MODEL
from fedtide_server.storage.run_directory import Start


@contextmanager
def watched(
    source: str,
    settings: list[str] | None,
    out: Path | None,
    start: Start,
    device: str,
    metrics: str | None,
    linger: float,
) -> Iterator[tuple[Runner, Callable[[Result], None]]]:
    """The runner to run, and what to call with its result."""
    prepared = Prepared.of(load_experiment(source, parse_settings(settings or ())))
    progress = LiveProgress(Console(stderr=True)) if sys.stderr.isatty() else Progress()
    runner = Runner(prepared, choose_directory(source, out, start), device, progress=progress)
    with ExitStack() as stack:
        if metrics:
            runner.metrics = Metrics()
            stack.enter_context(metrics_endpoint.exposed(runner.metrics.registry, Address.parse(metrics)))
        yield runner, lambda result: print(summary(prepared, result), flush=True)
        if metrics:
            metrics_endpoint.linger(linger)


def summary(prepared: Prepared, result: Result) -> str:
    metrics = result.metrics
    rows = {"Objective": prepared.objective}
    if metrics:
        rows |= {
            "Last model": describe_metrics(metrics),
            "Averaged model": describe_metrics(metrics, "averaged_"),
        }
    if "coverage" in metrics:
        rows["Measured on"] = f"clients' held-out data, covering {metrics['coverage']:.0%} of the objective"
    if result.worst:
        losses = (f"{id} (loss {own.get('loss', inf):.4g})" for id, own in result.worst.items())
        rows["Worst clients"] = ", ".join(losses)
    if result.never_counted:
        rows["Never counted"] = f"client {listing(result.never_counted)}"
    if result.dropped_out:
        rows["Dropped out"] = f"client {listing(result.dropped_out)}"
    rows["Results"] = f"{result.directory}: {MODEL}, {AVERAGED}, {LEDGER}"
    rows["Next"] = f"fedtide diagnose {shlex.quote(str(result.directory))}"
    strategy = prepared.experiment.strategy.name
    head = f"Finished {result.rounds:,} rounds of {strategy} in {result.seconds:,.1f} s."
    return "\n".join([head, *(f"  {name:<16}{text}" for name, text in rows.items())])
