"""Prometheus metrics of a run. Labels come from fixed lists, so no series depends on the roster."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from fedtide_server.monitoring.record import PHASES, Record, effective_cohort
from fedtide_strategies.stages.screening import Missed

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics:
    """Call it with each round's record."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="fedtide", registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "fedtide", registry=self.registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "fedtide", registry=self.registry)

        def figure(name: str, meaning: str) -> Gauge:
            unknown = gauge(name, meaning)
            unknown.set(float("nan"))
            return unknown

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "fedtide", registry=self.registry, buckets=_BUCKETS)

        self._rounds = counter("rounds", "Finished rounds, with those before a resume.")
        self._planned = gauge("rounds_planned", "Rounds that the experiment asks for.")
        self.finished = gauge("finished", "1 once the run has ended well.")
        self._progress = gauge(
            "last_progress_timestamp_seconds", "When a round last ended, or the server started."
        )
        self._round_seconds = histogram("round_duration_seconds", "Time between the ends of rounds.")
        self._phase_seconds = histogram("phase_duration_seconds", "Time in each phase of a round.", "phase")
        self._roster = gauge("clients", "Clients on the roster.")
        self._connected = gauge("clients_connected", "Clients connected now.")
        self._awaited = gauge("clients_awaited", "Clients that the run is waiting for now.")
        self._reachable = gauge("clients_reachable", "Clients connected and on schedule in the last round.")
        self._starved = gauge("clients_starved", "Clients not counted in the last ten windows.")
        self._asked = counter("clients_asked", "Orders to train.")
        self._replied = counter("clients_replied", "Updates that were counted.")
        self._missed = counter("clients_missed", "Orders that gave no counted update.", "reason")
        self._bytes = counter("transferred_bytes", "Bytes that the server sent and received.", "direction")
        self._loss = gauge("loss", "Loss at the last evaluation.", "model")
        self._accuracy = gauge("accuracy_ratio", "Accuracy at the last evaluation.", "model")
        self._train_loss = figure("train_loss", "Mean local training loss in the last round with replies.")
        self._update_norm = figure("update_norm", "Norm of the last round's direction.")
        self._amplifications = counter("amplifications", "Windows whose progress was amplified.")
        self._imbalance = figure(
            "window_imbalance", "Squared distance of the last window's weights from target."
        )
        self._cohort = figure("effective_cohort_size", "1 over the sum of the last round's squared weights.")
        self._time = 0.0
        # A series that starts at zero lets rate() see its first increase.
        for reason in Missed:
            self._missed.labels(reason)
        for phase in PHASES:
            self._phase_seconds.labels(phase)
        self._progress.set_to_current_time()

    def watch(
        self, clients: int, rounds: int, connected: Callable[[], float], awaited: Callable[[], float]
    ) -> None:
        self._roster.set(clients)
        self._planned.set(rounds)
        self._connected.set_function(connected)
        self._awaited.set_function(awaited)

    def resume(self, rounds_done: int, elapsed: float, figures: dict[str, float]) -> None:
        self._rounds.inc(rounds_done)
        self._time = elapsed
        self._show(figures)

    def __call__(self, record: Record) -> None:
        self._round_seconds.observe(record["time"] - self._time)
        self._time = record["time"]
        for phase, seconds in record["seconds"].items():
            self._phase_seconds.labels(phase).observe(seconds)
        self._reachable.set(record["reachable"])
        self._asked.inc(len(record["asked"]))
        self._replied.inc(len(record["weights"]))
        for reason in record["missed"].values():
            self._missed.labels(reason).inc()
        for direction, count in record["bytes"].items():
            self._bytes.labels(direction).inc(count)
        self._update_norm.set(record["update_norm"])
        self._cohort.set(effective_cohort(record["weights"]))
        if "train_loss" in record:
            self._train_loss.set(record["train_loss"])
        if window := record.get("window"):
            self._imbalance.set(window["imbalance"])
            self._starved.set(window["starved"])
            self._amplifications.inc(window["amplified"])
        self._show(record.get("metrics", {}))
        self._progress.set(time.time())
        self._rounds.inc()

    def _show(self, figures: dict[str, float]) -> None:
        for name, gauge in ("loss", self._loss), ("accuracy", self._accuracy):
            for model, prefix in ("last", ""), ("averaged", "averaged_"):
                if prefix + name in figures:
                    gauge.labels(model).set(figures[prefix + name])
