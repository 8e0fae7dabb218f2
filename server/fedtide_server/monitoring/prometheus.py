"""Prometheus metrics of a run. The number of series does not grow with the roster."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedtide_server.ledger.record import PHASES, RoundRecord
from fedtide_server.roster.offer import SAYINGS
from fedtide_strategies.round import Missed

_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
MOST_NAMED = 50
"""Clients that have a series of their own, for being set aside, losing weight or not having approved."""
_LIVE = {
    "clients": "Clients on the roster.",
    "clients_connected": "Clients connected now.",
    "clients_idle": "Clients that keep a stream outside their online hours.",
    "clients_awaited": "Clients that the run is waiting for now.",
    "paused": "1 while an operator has paused the run.",
}


class _Answers(Collector):
    def __init__(self) -> None:
        self.answers: Mapping[str, str] = {}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        answers = dict(self.answers)
        counts = GaugeMetricFamily("fedtide_sites", "Sites by their answer to the study.", labels=["answer"])
        for answer in SAYINGS:
            counts.add_metric([answer], sum(own == answer for own in answers.values()))
        meaning = f"1 for each of up to {MOST_NAMED} sites, first those that have not approved."
        named = GaugeMetricFamily("fedtide_site_answer", meaning, labels=["client", "answer"])
        for pair in sorted(answers.items(), key=lambda pair: pair[1] == "approved")[:MOST_NAMED]:
            named.add_metric(pair, 1)
        yield from (counts, named)


class Metrics:
    """Call it with each round's record."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="fedtide", registry=self.registry)
        self._answers = _Answers()
        self.registry.register(self._answers)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "fedtide", registry=self.registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "fedtide", registry=self.registry)

        def unknown(name: str, meaning: str) -> Gauge:
            made = gauge(name, meaning)
            made.set(float("nan"))
            return made

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "fedtide", registry=self.registry, buckets=_BUCKETS)

        self._rounds = counter("rounds", "Finished rounds, with those before a resume.")
        self._live = {name: gauge(name, meaning) for name, meaning in _LIVE.items()}
        self._planned = gauge("rounds_planned", "Rounds that the experiment asks for.")
        self._finished = gauge("finished", "1 once the run has ended well.")
        self._progress = gauge(
            "last_progress_timestamp_seconds", "When a round last ended, or the server started."
        )
        gauge("start_timestamp_seconds", "When this server started.").set_to_current_time()
        self._round_seconds = histogram("round_duration_seconds", "Time between the ends of rounds.")
        self._phase_seconds = histogram("phase_duration_seconds", "Time in each phase of a round.", "phase")
        self._reachable = gauge("clients_reachable", "Clients connected and on schedule in the last round.")
        self._starved = gauge("clients_starved", "Clients not counted in the last ten windows.")
        self._set_aside = gauge("clients_set_aside", "Clients whose updates screening is keeping out.")
        self._named = gauge("set_aside", f"1 for each of up to {MOST_NAMED} such clients.", "client")
        self._names: set[str] = set()
        self._lowered = gauge("weight_lowered_ratio", "Share of its weight that a client lost.", "client")
        self._late = counter("late_updates", "Updates that were counted after the round that asked for them.")
        self._incomplete = gauge("incomplete", "1 once the run has ended with clients left out.")
        self._asked = counter("clients_asked", "Requests to train.")
        self._replied = counter("clients_replied", "Updates that were counted.")
        self._missed = counter("clients_missed", "Requests that gave no counted update.", "reason")
        self._bytes = counter("transferred_bytes", "Bytes that the server sent and received.", "direction")
        self._loss = gauge("loss", "Loss at the last evaluation.", "model")
        self._accuracy = gauge("accuracy_ratio", "Accuracy at the last evaluation.", "model")
        self._train_loss = unknown("train_loss", "Mean local training loss in the last round with replies.")
        self._update_norm = unknown("update_norm", "Norm of the last round's direction.")
        self._epsilon = unknown(
            "privacy_epsilon", "The privacy budget spent so far, on the terms in privacy_info."
        )
        terms = "1, with the unit and delta of epsilon, and what is disclosed outside it."
        self._privacy = gauge("privacy_info", terms, "unit", "delta", "disclosed")
        self._amplifications = counter("amplifications", "Windows whose progress was amplified.")
        self._imbalance = unknown(
            "window_imbalance", "Squared distance of the last window's weights from target."
        )
        self._cohort = unknown("effective_cohort_size", "1 over the sum of the last round's squared weights.")
        self._time = 0.0
        # A series that starts at zero lets rate() see its first increase.
        for reason in Missed:
            self._missed.labels(reason)
        for phase in PHASES:
            self._phase_seconds.labels(phase)
        self._progress.set_to_current_time()

    def watch(
        self, rounds: int, answers: Mapping[str, str] | None = None, **readings: Callable[[], float]
    ) -> None:
        """The gauges of `_LIVE` call these at each scrape."""
        self._planned.set(rounds)
        self._answers.answers = {} if answers is None else answers
        for name, reading in readings.items():
            self._live[name].set_function(reading)

    def finish(self, *, incomplete: bool) -> None:
        self._finished.set(1)
        self._incomplete.set(incomplete)

    def show_privacy(self, privacy: Mapping[str, Any]) -> None:
        """`privacy` is as in run.json."""
        disclosed = " and ".join(privacy["disclose"]) or "nothing"
        self._privacy.labels(privacy["unit"], f"{privacy['delta']:g}", disclosed).set(1)
        self._epsilon.set(privacy["epsilon"])

    def resume(self, rounds_done: int, elapsed: float, metrics: dict[str, float]) -> None:
        self._rounds.inc(rounds_done)
        self._time = elapsed
        self._show(metrics)

    def __call__(self, record: RoundRecord) -> None:
        self._round_seconds.observe(record.time - self._time)
        self._time = record.time
        for phase, seconds in record.seconds.items():
            self._phase_seconds.labels(phase).observe(seconds)
        self._reachable.set(record.reachable)
        self._show_set_aside(record.set_aside or [])
        if record.weights:
            self._show_lowered(record.lowered or {})
        self._late.inc(len(record.staleness or ()))
        self._asked.inc(len(record.asked))
        self._replied.inc(len(record.weights))
        for reason in record.missed.values():
            self._missed.labels(reason).inc()
        for direction, count in record.bytes.items():
            self._bytes.labels(direction).inc(count)
        self._update_norm.set(record.update_norm)
        squares = sum(weight * weight for weight in record.weights.values())
        self._cohort.set(1 / squares if squares else 0)
        if record.train_loss is not None:
            self._train_loss.set(record.train_loss)
        if record.epsilon is not None:
            self._epsilon.set(record.epsilon)
        if window := record.window:
            self._imbalance.set(window["imbalance"])
            self._starved.set(window["starved"])
            self._amplifications.inc(window["amplified"])
        self._show(record.metrics or {})
        self._progress.set(time.time())
        self._rounds.inc()

    def _show_set_aside(self, ids: list[str]) -> None:
        self._set_aside.set(len(ids))
        before, self._names = self._names, set(ids[:MOST_NAMED])
        for id in before - self._names:
            self._named.remove(id)
        for id in self._names - before:
            self._named.labels(id).set(1)

    def _show_lowered(self, shares: dict[str, float]) -> None:
        self._lowered.clear()
        for id in sorted(shares, key=lambda id: -shares[id])[:MOST_NAMED]:
            self._lowered.labels(id).set(shares[id])

    def _show(self, metrics: dict[str, float]) -> None:
        for name, gauge in ("loss", self._loss), ("accuracy", self._accuracy):
            for model, prefix in ("last", ""), ("averaged", "averaged_"):
                if prefix + name in metrics:
                    gauge.labels(model).set(metrics[prefix + name])
