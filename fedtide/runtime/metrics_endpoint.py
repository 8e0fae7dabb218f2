"""The HTTP endpoint that Prometheus scrapes."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import inf

from prometheus_client import CollectorRegistry, start_http_server

from fedtide_proto.wire.address import Address

log = logging.getLogger("fedtide")


@contextmanager
def exposed(registry: CollectorRegistry, address: Address) -> Iterator[None]:
    address.check_free("--metrics")
    server, _ = start_http_server(address.port, address.host, registry)
    log.info("Metrics at http://%s/metrics", address._replace(port=server.server_port))
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def linger(seconds: float) -> None:
    """A short run can end between two scrapes."""
    if not seconds:
        return
    end = time.monotonic() + seconds
    with suppress(KeyboardInterrupt):
        # The work is done, so being stopped now is no failure.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        span = "" if seconds == inf else f" for {seconds:g} s"
        log.info("The final metrics stay up%s (--linger). Ctrl-C ends that.", span)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 3600))
