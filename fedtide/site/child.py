"""The process that runs one approved study, in the folder of its files. `process.py` has the other end.

It is given neither the site's key nor its record. It is not confined either: approved code is trusted.
"""

import json
import logging
import os
import threading
from queue import SimpleQueue
from typing import Any

from fedtide.runtime import allocator, logs


class _Supervisor:
    def __init__(self) -> None:
        """It takes over the standard streams, so that the task's own input and output do not disturb it."""
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._answers: SimpleQueue[dict[str, Any]] = SimpleQueue()
        self._lock = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()
        self.orders = self._answers.get()

    def ask(self, name: str, value: object) -> dict[str, Any]:
        with self._lock:
            self._output.write(json.dumps({name: value}).encode() + b"\n")
            self._output.flush()
            return self._answers.get()

    def _listen(self) -> None:
        try:
            for line in self._input:
                self._answers.put(json.loads(line))
        finally:
            os._exit(0)


def _main() -> None:
    supervisor = _Supervisor()
    logs.set_up(logging.INFO)
    logs.use_format(supervisor.orders["log_format"])
    logs.outlive_terminal()
    allocator.reuse_memory()
    allocator.preload("fedtide.site.client")
    from fedtide.site.client import take_part

    take_part(supervisor.orders, supervisor.ask)


if __name__ == "__main__":
    _main()
