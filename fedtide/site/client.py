"""An ordinary client for an approved study, with the site's own values and under its supervisor's eye."""

import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cryptography import x509
from flwr.clientapp.typing import Mod

from fedtide.experiment.privacy import terms_of
from fedtide.experiment.study import Study
from fedtide.experiment.task import SiteOptions
from fedtide.runtime.client import Oversight, run_client
from fedtide.site.floor import policy_for
from fedtide.site.guard import Guard
from fedtide.site.settings import SiteSettings
from fedtide_client.handlers.app import Handlers
from fedtide_client.transport.connection import NoServerError
from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.witness import Witness
from fedtide_proto import rate_limited_log
from fedtide_proto.errors import FedtideError, MismatchError, missing_package
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity, clients_of

log = logging.getLogger("fedtide")

PATIENCE_SECONDS = 120.0
"""After this long without a server the process ends, which frees its memory until the next offer."""

Ask = Callable[[str, object], Mapping[str, Any]]


@dataclass(frozen=True)
class _KeylessIdentity(Identity):
    ask: Ask

    def sign(self, statement: bytes) -> bytes:
        return bytes.fromhex(self.ask("sign", statement.hex())["signature"])


class _Supervised(Oversight):
    """The supervisor ends this process as soon as it is told the end."""

    def __init__(self, study: Study, fewest_examples: int, ask: Ask) -> None:
        self._study, self._fewest_examples, self._ask, self._last_error = study, fewest_examples, ask, ""

    def mods(self, handlers: Handlers) -> list[Mod]:
        return [Witness(self._tell), Guard(self._study, self._fewest_examples, handlers)]

    def begin(self, study: str) -> None:
        if study != self._study.hash:
            raise NoServerError("The server runs another study now.")

    def end(self, error: BaseException | None) -> None:
        if error is None:
            ending = ["finished"]
        elif isinstance(error, NoServerError):
            ending = ["interrupted", "The server has gone, or runs another study."]
        elif package := missing_package(error):
            ending = [
                "failed",
                f"The study needs the Python package {package}. Install it.",
                f"It lacks the Python package {package}.",
            ]
        elif isinstance(error, MismatchError):
            ending = ["failed", str(error), str(error)]
        else:
            reason = str(error) if isinstance(error, FedtideError) else f"{type(error).__name__}: {error}"
            if not isinstance(error, FedtideError):
                log.error("The study's code failed:", exc_info=error)
            # The server has been told the last error already, and any other text could quote the data.
            ending = ["failed", reason, self._last_error or "Its own log explains why."]
        rate_limited_log.flush()
        sys.stdout.flush()
        self._ask("end", ending)

    def _tell(self, reply: Mapping[str, Any]) -> None:
        self._last_error = reply.get("error", "")
        self._ask("reply", reply)


def take_part(orders: Mapping[str, Any], ask: Ask) -> None:
    study, folder = Study.parse(orders["document"].encode()), Path(orders["site"])
    oversight = _Supervised(study, orders["fewest_examples"], ask)
    try:
        experiment, settings = study.experiment.model_copy(), SiteSettings(**orders["settings"])
        experiment._option_folders = {"": Path.cwd()}
        if study.files:
            sys.path.insert(0, str(Path.cwd()))
        if terms_of(experiment).unit == "example" and not find_spec("opacus"):
            raise ModuleNotFoundError(name="opacus")
        authority, certificate = (
            x509.load_pem_x509_certificate(pem.encode()) for pem in orders["certificates"]
        )
        options = ClientOptions(
            Address.parse(settings.server),
            clients_of(certificate),
            tunnel=Address.parse(orders["tunnel"]),
            hours=orders["hours"] and OnlineHours(**orders["hours"]),
            give_up_after=PATIENCE_SECONDS,
            site=folder,
            device=orders["device"],
        )
        identity = _KeylessIdentity(Path(), "client", authority, certificate, ask)
        own = SiteOptions(settings.task, folder, options.clients, study.site_options)
        run_client(
            experiment, options, oversight, policy_for(experiment, settings.privacy, folder, identity), own
        )
    except BaseException as error:  # Even sys.exit() in a task is a failure to report.
        oversight.end(error)
