"""The supervisor's end of the child process that runs one study.

They exchange lines of JSON over the child's standard input and output. The child tells of each reply and
waits until that is on record. It asks for signatures, since it has no key. It ends when its input closes.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedtide.site.studies import Studies
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.record import Participation
from fedtide_proto.errors import FedtideError
from fedtide_proto.wire.tls import KEYS_STATEMENT

_EXIT_SECONDS = 2.0


class Ending(NamedTuple):
    outcome: str
    reason: str = ""
    told: str = ""
    """What the server is told of a failure. The reason could quote the site's data."""


class StudyProcess:
    def __init__(
        self,
        folder: SiteFolder,
        study: str,
        clients: Sequence[str],
        code: Path,
        orders: Mapping[str, Any],
        sign: Callable[[bytes], bytes],
    ) -> None:
        self.study, self._sign = study, sign
        self._studies = Studies(folder)  # Its thread reads the record by itself.
        self._ending: Ending | None = None
        self._participation = Participation(self._studies.record, study, clients, server=orders["server"])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedtide.site.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=code,
            env={name: value for name, value in os.environ.items() if name != "FEDTIDE_PROXY"},
            start_new_session=True,  # Ctrl-C is for the supervisor, which records the end.
        )
        self._thread = threading.Thread(target=self._converse, args=(orders,), daemon=True)
        self._thread.start()

    @property
    def is_over(self) -> bool:
        return self._ending is not None or self._process.poll() is not None

    def end(self, ending: Ending | None = None) -> Ending:
        """Stop it if it still runs, and record how it ended. What it has said of that itself counts first."""
        if self.is_over:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        status = self._process.wait()
        self._thread.join(_EXIT_SECONDS)
        crash = f"Its process ended with status {status}."
        ending = self._ending or ending or Ending("interrupted" if status < 0 else "failed", crash, crash)
        self._participation.end(ending.outcome, ending.reason)
        return ending

    def _converse(self, orders: Mapping[str, Any]) -> None:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        answer: Mapping[str, Any] = orders
        with (
            suppress(OSError, ValueError),
            self._process.stdin as to_child,
            self._process.stdout as from_child,
        ):
            while self._ending is None:
                to_child.write(json.dumps(answer).encode() + b"\n")
                to_child.flush()
                message = json.loads(from_child.readline())
                try:
                    answer = self._answer(message)
                except FedtideError as error:
                    self._ending = Ending("failed", str(error), "It cannot keep its record or use its key.")

    def _answer(self, message: dict[str, Any]) -> dict[str, Any]:
        if "end" in message:
            self._ending = Ending(*message["end"])
        elif self._studies.decision(self.study) != "approved":
            self._ending = Ending("left")
        elif "reply" in message:
            self._participation.note(message["reply"])
        elif (statement := bytes.fromhex(message["sign"])).startswith(KEYS_STATEMENT):
            return {"signature": self._sign(statement).hex()}
        return {}
