"""Offers the run's study to the sites that ask, and keeps their answers."""

import json
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Offer, SiteState
from fedtide_server.storage.control import current_members
from fedtide_server.storage.file_names import ANSWERS, ROSTER_CHANGES

log = logging.getLogger("fedtide")

SAYINGS = {
    "approved": "has approved",
    "refused": "has refused",
    "failed": "cannot run",
    "unanswered": "has not yet answered the offer of",
}
_MOST_LINES = 50
"""For each site, so that none can flood the log."""
_NAMES = {number: name.lower() for name, number in SiteState.Answer.items()}


class StudyOffer:
    """Used on the transport's thread. Until a site has asked, it keeps no answers and writes nothing."""

    def __init__(self, study: str, document: bytes, problem: str, roster: Sequence[str], run: Path) -> None:
        """With a `problem`, sites are told that in place of the study."""
        self.study = study
        self.answers: dict[str, str] = {}
        self._document, self._problem, self._first, self._run = document, problem, roster, run
        self._instance = secrets.token_hex(8)
        self._reasons: dict[str, str] = {}
        self._clients: set[str] = set()
        self._logged: dict[str, list[tuple[str, str]]] = {}
        self._changes_read: int | None = None
        with suppress(OSError, ValueError, KeyError):  # The sites repeat their answers anyway.
            if (earlier := json.loads((run / ANSWERS).read_bytes()))["study"] == study:
                self.answers |= {id: answer for answer in SAYINGS for id in earlier[answer]}
                self._reasons = earlier["reasons"]

    def poll(self, state: SiteState) -> Offer:
        changed, ids = self._follow_roster(), [id for id in state.hello.clients if id in self.answers]
        if self._problem:
            self._log(ids, "failed", f"The server cannot offer it. {self._problem}")
            return Offer(refusal=f"The server cannot offer its study. {self._problem}")
        if state.study == self.study:
            answer, reason = _NAMES.get(state.answer, "unanswered"), state.reason[: limits.REASON_LENGTH]
            changed |= self._set(ids, answer, reason)
            self._log(ids, answer, reason)
        if changed:
            self._write()
        document = self._document if state.fetch else b""
        return Offer(study=self.study, document=document, instance=self._instance, finished=not ids)

    def note_clients(self, ids: Sequence[str]) -> None:
        """Whoever starts an ordinary client has approved what it runs."""
        self._clients.update(ids)
        if self._set([id for id in ids if id in self.answers], "approved", ""):
            self._write()

    def _follow_roster(self) -> bool:
        changes = self._run / ROSTER_CHANGES
        if (size := changes.stat().st_size if changes.exists() else 0) == self._changes_read:
            return False
        self._changes_read, members = size, current_members(self._first, self._run)
        for id in self.answers.keys() - members:
            del self.answers[id]
        for id in members:
            self.answers.setdefault(id, "approved" if id in self._clients else "unanswered")
        return True

    def _set(self, ids: Sequence[str], answer: str, reason: str) -> bool:
        changed = [id for id in ids if (self.answers[id], self._reasons.get(id, "")) != (answer, reason)]
        self.answers |= dict.fromkeys(changed, answer)
        self._reasons |= dict.fromkeys(changed, reason)
        return bool(changed)

    def _log(self, ids: Sequence[str], answer: str, reason: str) -> None:
        for id in ids:
            said = self._logged.setdefault(id, [])
            if said[-1:] != [(answer, reason)] and len(said) < _MOST_LINES:
                said.append((answer, reason))
                level = logging.WARNING if answer in ("refused", "failed") else logging.INFO
                # On one line, so that a site's words cannot pose as the server's.
                why = f": {' '.join(reason.split())}" if reason else "."
                log.log(level, "Site %s %s study %.12s%s", id, SAYINGS[answer], self.study, why)

    def _write(self) -> None:
        groups = {answer: [id for id, own in self.answers.items() if own == answer] for answer in SAYINGS}
        reasons = {id: reason for id, reason in self._reasons.items() if reason and id in self.answers}
        with suppress(OSError):  # The rounds report a full disk.
            scratch = self._run / f".{ANSWERS}.part"
            scratch.write_text(json.dumps({"study": self.study, **groups, "reasons": reasons}), "utf-8")
            scratch.replace(self._run / ANSWERS)
