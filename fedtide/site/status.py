"""What `fedtide site status` and the site's Prometheus metrics show."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

from cryptography import x509
from filelock import FileLock, Timeout
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedtide.site.settings import SITE_FILE
from fedtide.site.studies import Studies
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.record import RECORD
from fedtide_proto.errors import InputError
from fedtide_proto.wire.tls import clients_of, read

SERVING, CONNECTION = ".serving", ".connection"
"""The supervisor holds a lock on the first, and writes its latest word on the server to the second."""


def read_status(folder: SiteFolder) -> dict[str, Any]:
    """It also works on the folder of an ordinary client."""
    path = folder.path
    status: dict[str, Any] = {"serving": False}
    try:
        if not any((path / name).exists() for name in (SITE_FILE, RECORD)):
            raise InputError(f"{path} is not a site's folder: it has neither {SITE_FILE} nor {RECORD}.")
        if (path / SERVING).exists():
            FileLock(path / SERVING, timeout=0).acquire().lock.release()
    except Timeout:
        status["serving"] = True
        with suppress(OSError):
            status["connection"] = (path / CONNECTION).read_text("utf-8", "replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Run this as its owner.") from None
    return status | _certificate(folder) | Studies(folder).status()


def _certificate(folder: SiteFolder) -> dict[str, Any]:
    if not (path := folder.path / "client.crt").exists():
        return {}
    certificate = read(path, x509.load_pem_x509_certificate)
    return {"clients": clients_of(certificate), "expires": certificate.not_valid_after_utc.isoformat()}


class SiteMetrics(Collector):
    """Read from the folder at each scrape, so the counts outlast a restart."""

    def __init__(self, folder: SiteFolder, connected: Callable[[], bool]) -> None:
        self._folder, self._connected = folder, connected

    def collect(self) -> Iterator[Metric]:
        status = read_status(self._folder)
        studies = list(status["studies"].values())
        latest, states = studies[-1] if studies else {}, Counter(own["state"] for own in studies)
        gauges = {
            "connected": ("1 while the server answers.", self._connected()),
            "pending": ("1 while a study waits for the owner's answer.", len(status["pending"])),
            "running": ("1 while a study runs.", states["running"]),
            "failed": ("1 if the latest study has failed here.", latest.get("state") == "failed"),
            "round": ("The last round of the latest study in which the site trained.", latest.get("round")),
            "train_loss": ("The site's training loss in that round.", latest.get("train_loss")),
            "loss": ("The loss on the site's held-out data.", latest.get("metrics", {}).get("loss")),
            "accuracy_ratio": ("The accuracy on that data.", latest.get("metrics", {}).get("accuracy")),
            "privacy_epsilon": ("What the site's privacy account has spent.", status["epsilon"]),
            "certificate_expiry_timestamp_seconds": (
                "When the site's certificate expires.",
                status.get("expires") and datetime.fromisoformat(status["expires"]).timestamp(),
            ),
        }
        for name, (meaning, value) in gauges.items():
            if value is not None:
                yield GaugeMetricFamily(f"fedtide_site_{name}", meaning, value)
        sent = sum((Counter(own["sent"]) for own in studies), Counter())
        yield CounterMetricFamily("fedtide_site_sent_bytes", "Of all replies' values.", sent.pop("bytes", 0))
        replies = CounterMetricFamily("fedtide_site_sent", "Replies to the server.", labels=["kind"])
        for kind, count in sent.items():
            replies.add_metric([kind], count)
        yield replies
