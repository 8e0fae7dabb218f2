"""`fedtide site serve`: fetches each study, waits for its approval, and runs it in a child process."""

import hashlib
import json
import logging
import re
import shlex
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from fedtide.experiment.study import Study
from fedtide.runtime import allocator, logs
from fedtide.site.process import Ending, StudyProcess
from fedtide.site.settings import SITE_FILE, SiteSettings
from fedtide.site.status import CONNECTION
from fedtide.site.studies import Studies
from fedtide_client.site.folder import SiteFolder
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.polling import Poller
from fedtide_client.transport.tunnel import Tunnel
from fedtide_proto.errors import FedtideError, InputError, MalformedError, listing
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import Offer, SiteState
from fedtide_proto.wire.tls import Identity, clients_of, read

log = logging.getLogger("fedtide")

_CERTIFICATE = "client.crt"
_POLL_SECONDS = 1.0
_TICK_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 600.0
"""Before a process that keeps being killed is started again."""


class Supervisor:
    def __init__(self, folder: SiteFolder, given: ClientOptions) -> None:
        """The server and the ids in `given` are replaced by those in the folder, whenever they change."""
        self._folder, self._given, self._studies = folder, given, Studies(folder)
        self._settings = SiteSettings.read(folder.path)
        self._identity().warn_of_expiry()
        self._certificate = read(folder.path / _CERTIFICATE, bytes)
        self._poller, self._tunnel = Poller(self._options), Tunnel(self._options)
        self.connected = False
        self._offer = Offer()
        self._study: Study | None = None
        """The one on offer. Its files are emptied, to keep a waiting site small."""
        self._process: StudyProcess | None = None
        self._failure: tuple[object, str] = None, ""
        """The `_circumstances` in which the study could not run, and what the server is told."""
        self._pause = self._not_before = 0.0
        self._said: dict[str, str] = {}

    def run(self) -> NoReturn:
        self._studies.record.settle()
        log.info("Site %s is up, in %s.", listing(self._options().clients), self._folder.path)
        try:
            while True:
                told = self.step()
                allocator.release_memory()
                self._wait(told)
        finally:
            self.close()

    def close(self) -> None:
        self._end_process(Ending("interrupted", "The site was stopped."))
        self._poller.close()

    def step(self) -> object:
        """Ask the server once, and act on its offer. Return what it has been told."""
        told = None
        try:
            self._review_process()
            self._reload()
            told = self._state()
            self._take(self._poller.ask(told))
            self.connected = True
            self._say("connection", f"Connected to the server at {self._settings.server}.")
            self._review_process()
            self._start_if_due()
        except FedtideError as trouble:
            self.connected, told = False, None
            self._say(
                "connection",
                str(trouble),
                logging.WARNING if isinstance(trouble, InputError) else logging.INFO,
            )
        return told

    def _wait(self, told: object) -> None:
        """The server hears of a new answer at once."""
        for _ in range(round(_POLL_SECONDS / _TICK_SECONDS)):
            time.sleep(_TICK_SECONDS)
            with suppress(FedtideError):  # The next step reports it.
                if (self._process and self._process.is_over) or (told is not None and told != self._state()):
                    return

    def _identity(self) -> Identity:
        if not (self._folder.path / _CERTIFICATE).exists():
            raise InputError(
                f"{self._folder.path} has no certificate yet. Have its request.csr signed with "
                "`fedtide certs sign`, and give the result to `fedtide site join`."
            )
        return Identity.load(self._folder.path, "client")

    def _options(self) -> ClientOptions:
        server, clients = Address.parse(self._settings.server), clients_of(self._identity().certificate)
        return replace(self._given, server=server, clients=clients, certs=self._folder.path)

    def _reload(self) -> None:
        try:
            now = SiteSettings.read(self._folder.path), read(self._folder.path / _CERTIFICATE, bytes)
        except InputError as fault:  # The owner may have meant to forbid what is running.
            self._end_process(Ending("interrupted", str(fault)))
            raise InputError(f"{fault} No study runs until that is corrected.") from None
        if now == (self._settings, self._certificate):
            return
        log.info(change := f"{SITE_FILE if now[0] != self._settings else _CERTIFICATE} has changed.")
        self._end_process(Ending("interrupted", change))
        self._settings, self._certificate = now
        self._poller.close()

    def _circumstances(self) -> object:
        """A study that has failed is tried again when one of these changes."""
        decided = self._studies.standings.get(self._offer.study, {}).get("decided")
        return self._offer.instance, self._offer.study, decided, self._settings, self._certificate

    def _state(self) -> SiteState:
        hash = self._offer.study
        standing = self._studies.standings.get(hash, {})
        if standing.get("decision") == "rejected":
            return SiteState(study=hash, answer=SiteState.REFUSED, reason=standing.get("reason", ""))
        if self._failure[0] == self._circumstances():
            return SiteState(study=hash, answer=SiteState.FAILED, reason=self._failure[1])
        answer = SiteState.APPROVED if "decision" in standing else SiteState.UNANSWERED
        return SiteState(study=hash, answer=answer)

    def _take(self, offer: Offer) -> None:
        if not re.fullmatch("[0-9a-f]{64}", offer.study):
            raise MalformedError(f"The server at {self._settings.server} offers no valid hash.")
        if offer.study != self._offer.study:
            self._study, self._pause, self._not_before = None, 0, 0
        self._offer, hash, studies = offer, offer.study, self._studies
        if self._state().answer == SiteState.FAILED:  # No use while the server refuses the site itself.
            self._say("study", f"To try study {hash[:12]} again, change {SITE_FILE} or approve it again.")
        if offer.finished or self._failure[0] == self._circumstances():
            return
        kept = self._study if studies.document(hash).exists() else None
        if not (study := kept or studies.stored(hash) or self._fetch()):
            return
        self._study = replace(study, files=dict.fromkeys(study.files, b""))
        if studies.latest != hash or studies.standings[hash].get("by") == "check":
            self._record_offer(study)
        objections = self._settings.policy.objections(study, self._settings.task)
        standing = studies.standings[hash]
        if objections and standing.get("by") == "policy":
            studies.decide(hash, "withdrawn", "policy", reason="; ".join(objections))
        elif not objections and "decision" not in standing:
            studies.decide(hash, "approved", "policy")
        self._announce(objections)

    def _fetch(self) -> Study | None:
        hash = self._offer.study
        try:
            offer = self._poller.ask(SiteState(fetch=True))
            if offer.study != hash:  # Another server has started just now.
                return None
            if hashlib.sha256(offer.document).hexdigest() != hash:
                raise MalformedError("What the server sent does not have that hash.")
            try:
                study = Study.parse(offer.document)
            except InputError as fault:
                raise MalformedError(str(fault)) from None
        except MalformedError as fault:
            self._record_offer(None)
            self._studies.decide(hash, "rejected", "check", reason=str(fault))
            self._failure = self._circumstances(), str(fault)
            log.warning("Study %.12s is refused. %s", hash, fault)
            return None
        self._studies.store(study)
        return study

    def _record_offer(self, study: Study | None) -> None:
        facts = {"task": study.experiment.task.name, "files": list(study.files)} if study else {}
        self._studies.record.add("offer", self._offer.study, server=self._settings.server, **facts)

    def _announce(self, objections: list[str]) -> None:
        hash = self._offer.study
        standing, name = self._studies.standings[hash], f"Study {hash[:12]}"
        if "decision" in standing:
            self._say("study", f"{name} is {standing['decision']} by the site's {standing['by']}.")
            return
        why = f", because {' and '.join(objections)}" if self._settings.policy.tasks else ""
        command = f"fedtide site show {shlex.quote(str(self._folder.path))} {hash[:12]}"
        self._say("study", f"{name} waits for your answer{why}. To read it: {command}")

    def _review_process(self) -> None:
        if not (process := self._process):
            return
        if process.is_over:
            self._end_process(None)
        elif self._studies.decision(process.study) != "approved":
            self._end_process(Ending("left"))
        elif process.study != self._offer.study:
            self._end_process(Ending("interrupted", "The server offers another study."))

    def _end_process(self, cause: Ending | None) -> None:
        if not (process := self._process):
            return
        self._process, self._tunnel.is_open = None, False
        ending = process.end(cause)
        if process.study != self._offer.study:
            return
        if ending.outcome == "failed":
            self._failure = self._circumstances(), ending.told
            log.warning("%s", ending.reason)
        elif ending.outcome == "interrupted" and cause is None:
            self._pause = min(2 * self._pause or 1, _LONGEST_PAUSE_SECONDS)
            self._not_before = time.monotonic() + self._pause
        # The offer may be older than the end of the run.
        self._offer.finished = True

    def _start_if_due(self) -> None:
        hash, hours = self._offer.study, self._given.hours
        if self._process or self._offer.finished or self._state().answer != SiteState.APPROVED:
            return
        if hours and not hours.now():
            self._say("hours", f"Study {hash[:12]} starts within the online hours.")
            return
        if time.monotonic() < self._not_before:
            return
        if not (study := self._studies.stored(hash)):
            self._study = None  # It has been changed on disk, and is fetched anew.
            return
        identity = self._identity()
        authority, _, certificate = identity.pems()
        by_policy = self._studies.standings[study.hash]["by"] == "policy"
        orders = {
            "site": str(self._folder.path),
            "document": study.document.decode(),
            "settings": json.loads(self._settings.model_dump_json(exclude_none=True)),
            "fewest_examples": self._settings.policy.min_batch_size if by_policy else 0,
            "certificates": [authority.decode(), certificate.decode()],
            "server": self._settings.server,
            "tunnel": str(self._tunnel.address),
            "device": self._given.device,
            "hours": hours and vars(hours),
            "log_format": logs.current_format(),
        }
        log.info("Starting study %.12s.", study.hash)
        identity.warn_of_expiry()
        code, clients = self._studies.unpack(study), clients_of(identity.certificate)
        self._tunnel.is_open = True
        self._process = StudyProcess(self._folder, study.hash, clients, code, orders, identity.sign)

    def _say(self, topic: str, text: str, level: int = logging.INFO) -> None:
        """Log only what has changed."""
        if self._said.get(topic) == text:
            return
        self._said[topic] = text
        log.log(level, "%s", text)
        if topic == "connection":
            with suppress(OSError):
                (self._folder.path / CONNECTION).write_text(text, "utf-8")
