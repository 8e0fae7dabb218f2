"""Prometheus metrics of a client process. No series depends on its ids, and none on its data."""

import time

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from fedtide_client.transport.connection import Connection

_KINDS = ("train", "evaluate", "query")


class ClientMetrics:
    """A Flower mod that counts orders."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(namespace="fedtide_client", registry=self.registry)
        self._orders = self._counter("orders", "Orders that were worked on.")
        self._failures = self._counter("failures", "Orders that ended in an error.")
        self._busy = self._counter("busy_seconds", "Time spent working on orders.")

    def watch(self, connection: Connection) -> None:
        for name, meaning, reading in (
            ("connected", "1 with a stream to the server, also while resting.", lambda: connection.connected),
            ("online", "1 while the server can give this process orders.", lambda: connection.online),
        ):
            Gauge(name, meaning, (), "fedtide_client", registry=self.registry).set_function(reading)

    def __call__(self, order: Message, context: Context, handle: ClientAppCallable) -> Message:
        kind, began = order.metadata.message_type.partition(".")[0], time.monotonic()
        reply = handle(order, context)
        self._orders.labels(kind).inc()
        self._failures.labels(kind).inc(reply.has_error())
        self._busy.labels(kind).inc(time.monotonic() - began)
        return reply

    def _counter(self, name: str, meaning: str) -> Counter:
        counter = Counter(name, meaning, ["kind"], "fedtide_client", registry=self.registry)
        for kind in _KINDS:
            counter.labels(kind)
        return counter
