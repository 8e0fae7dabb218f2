"""The HTTP endpoint that Prometheus scrapes."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, start_http_server

from fedtide_proto.address import Address
from fedtide_server.listener import check_free

log = logging.getLogger("fedtide")


@contextmanager
def exposed(registry: CollectorRegistry, address: Address) -> Iterator[None]:
    check_free(address, "--metrics")
    server, _ = start_http_server(address.port, address.host, registry)
    log.info("Metrics at http://%s/metrics", address._replace(port=server.server_port))
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def linger(seconds: float) -> None:
    """A short run can end between two scrapes."""
    if seconds:
        log.info("The final metrics stay up for %g s (--linger). Ctrl-C ends that.", seconds)
        with suppress(KeyboardInterrupt):
            time.sleep(seconds)
