"""The studies that a site has been offered, and where each stands. The record is the only source of that."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from fedtide.experiment.study import Study
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.record import Entry, Record
from fedtide_proto.durable import sync
from fedtide_proto.errors import InputError, listing

STUDIES, DOCUMENT, MODEL = "studies", "study.json", "model.safetensors"
SHORTEST_PREFIX = 8
MOST_UNAPPROVED = 20
"""The documents of older offers that were never approved are deleted, so that no server can fill the disk."""
_PROGRESS = "round", "train_loss", "metrics", "epsilon"

Decision = Literal["approved", "rejected", "withdrawn"]
Decider = Literal["owner", "policy", "check"]


class Studies:
    def __init__(self, folder: SiteFolder) -> None:
        self.folder, self.record = folder, Record(folder)
        self._read: tuple[Sequence[Entry], dict[str, Entry]] = (), {}

    @property
    def standings(self) -> dict[str, Entry]:
        """By hash, with the latest offer last."""
        if (entries := self.record.read()) is not self._read[0]:
            self._read = entries, _standings(entries)
        return self._read[1]

    @property
    def latest(self) -> str | None:
        return next((hash for hash, own in reversed(self.standings.items()) if "offered" in own), None)

    def decision(self, hash: str) -> Decision | None:
        return self.standings.get(hash, {}).get("decision")

    def find(self, text: str | None) -> str:
        """The one offer in the whole record whose hash begins so. Without a text, the latest."""
        offered = [hash for hash, own in self.standings.items() if "offered" in own]
        if not offered:
            raise InputError(
                f"{self.folder.path} has not been offered a study. Is `fedtide site serve` running?"
            )
        if text is None:
            return offered[-1]
        found = [hash for hash in offered if hash.startswith(prefix := text.strip().lower())]
        if found and (len(found) > 1 or len(prefix) < SHORTEST_PREFIX):
            raise InputError(
                f"Give more of the hash, and at least {SHORTEST_PREFIX} characters: {listing(found)}."
            )
        if not found:
            raise InputError(f"No study {text!r:.80} has been offered. The latest is {offered[-1]}.")
        return found[0]

    def stored(self, hash: str) -> Study | None:
        """Unless it is missing, or has been changed on disk."""
        with suppress(OSError, InputError):
            if (study := Study.parse(self.document(hash).read_bytes())).hash == hash:
                return study
        return None

    def load(self, hash: str) -> Study:
        if (standing := self.standings[hash]).get("by") == "check":
            raise InputError(f"Study {hash[:12]} can never run at a site. {standing['reason']}")
        if not (study := self.stored(hash)):
            raise InputError(
                f"{self.document(hash)} is missing or has been changed. Once it is gone, the site fetches it "
                "anew, if the server still offers it."
            )
        return study

    def store(self, study: Study) -> None:
        """As one document. Its files are written only once it is approved."""
        path = self.document(study.hash)
        with self.record.writing():
            self.folder.part(STUDIES)
            path.parent.mkdir(exist_ok=True)
            (scratch := path.with_suffix(".part")).write_bytes(study.document)
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
            unapproved = [
                hash for hash, own in self.standings.items() if "offered" in own and "approved" not in own
            ]
            for old in set(unapproved[:-MOST_UNAPPROVED]) - {study.hash}:
                with suppress(OSError):
                    self.document(old).unlink()
                    self.document(old).parent.rmdir()

    def unpack(self, study: Study) -> Path:
        """Write its files afresh, so that nothing but them is in the folder."""
        code = self.document(study.hash).with_name("code")
        with self.record.writing():
            if code.is_symlink():
                code.unlink()
            elif code.exists():
                shutil.rmtree(code)
            code.mkdir()
            for name, data in study.files.items():
                (code / name).parent.mkdir(parents=True, exist_ok=True)
                (code / name).write_bytes(data)
        return code

    def decide(self, hash: str, decision: Decision, by: Decider, **facts: Any) -> None:
        self.record.add("decision", hash, decision=decision, by=by, **{k: v for k, v in facts.items() if v})

    def status(self) -> dict[str, Any]:
        running, latest = self.record.settle(), self.latest
        studies = {}
        for hash, standing in self.standings.items():
            own = studies[hash] = dict(standing)
            for part in own.pop("parts") & running.keys():
                _add_progress(own, running[part])
                own["outcome"] = "running"
            if hash.isalnum() and (model := self.document(hash).with_name(MODEL)).exists():
                own["model"] = str(model)
            waiting = "pending" if hash == latest else "unanswered"
            own["state"] = own.pop("outcome", None) or own.get("decision") or waiting
        spent = [entry["epsilon"] for entry in (*self.record.read(), *running.values()) if "epsilon" in entry]
        return {
            "pending": [latest] if latest and not self.decision(latest) else [],
            "studies": studies,
            "epsilon": spent[-1] if spent else None,
        }

    def document(self, hash: str) -> Path:
        return self.folder.path / STUDIES / hash / DOCUMENT


def _standings(entries: Sequence[Entry]) -> dict[str, Entry]:
    standings: dict[str, Entry] = {}
    latest = None
    for entry in entries:
        own = standings.setdefault(entry["study"], {"sent": {}, "parts": set()})
        match entry["event"]:
            case "offer":
                latest = entry["study"]
                standings[latest] = standings.pop(latest)
                own |= {"offered": entry["time"], "task": entry.get("task")}
                if own.get("by") == "check":  # That was about the document that came then.
                    _undecide(own)
            # The policy may have been asked at the very moment of the owner's answer.
            case "decision" if entry["by"] == "owner" or own.get("by") != "owner":
                ended = _only(own, "outcome", "cause")
                _undecide(own)
                if entry["decision"] != "withdrawn":
                    own |= {"decided": entry["time"]} | _only(entry, "decision", "by", "reason")
                if entry["decision"] == "approved":
                    is_retry = entry["study"] == latest and ended.get("outcome") != "finished"
                    own |= {"approved": entry["time"]} | ({} if is_retry else ended)
            case "start":
                own["parts"].add(entry["part"])
                own |= _only(entry, "task") | {"cause": None}
            case "end":
                own["parts"].discard(entry["part"])
                _add_progress(own, entry)
                own |= {"outcome": entry["outcome"], "ended": entry["time"], "cause": entry.get("reason")}
    return standings


def _undecide(standing: Entry) -> None:
    for key in "decision", "decided", "by", "reason", "outcome", "cause":
        standing.pop(key, None)


def _add_progress(standing: Entry, progress: Entry) -> None:
    earlier = standing["sent"]
    sent = earlier | {kind: earlier.get(kind, 0) + count for kind, count in progress.get("sent", {}).items()}
    standing |= _only(progress, *_PROGRESS) | {"sent": sent}


def _only(entry: Entry, *keys: str) -> Entry:
    return {key: entry[key] for key in keys if key in entry}
