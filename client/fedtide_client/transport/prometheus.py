"""Prometheus metrics of a client process. No series depends on its ids, and none on its data."""

import time

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from fedtide_client.transport.connection import Connection

_KINDS = ("train", "evaluate", "query")


class ClientMetrics:
    """A Flower mod that counts requests."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="fedtide_client", registry=self.registry)
        self._requests = self._counter("orders", "Requests that were worked on.")
        self._failures = self._counter("failures", "Requests that ended in an error.")
        self._busy = self._counter("busy_seconds", "Time spent working on requests.")

    def watch(self, connection: Connection) -> None:
        for name, meaning, reading in (
            ("connected", "1 with a stream to the server, also while idle.", lambda: connection.connected),
            ("online", "1 while the server can give this process requests.", lambda: connection.online),
        ):
            Gauge(name, meaning, (), "fedtide_client", registry=self.registry).set_function(reading)

    def __call__(self, request: Message, context: Context, handle: ClientAppCallable) -> Message:
        kind, began = request.metadata.message_type.partition(".")[0], time.monotonic()
        reply = handle(request, context)
        self._requests.labels(kind).inc()
        self._failures.labels(kind).inc(reply.has_error())
        self._busy.labels(kind).inc(time.monotonic() - began)
        return reply

    def _counter(self, name: str, meaning: str) -> Counter:
        counter = Counter(name, meaning, ["kind"], "fedtide_client", registry=self.registry)
        for kind in _KINDS:
            counter.labels(kind)
        return counter
