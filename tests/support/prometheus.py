"""Debian's Prometheus and promtool, on loopback."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from urllib.parse import urlencode

from support import free_address, require, until


def promtool(*arguments, text=None):
    command = [require(shutil.which("promtool"), "prometheus"), *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def get(address, path="/metrics"):
    """The page, or nothing if it is not up."""
    connection = HTTPConnection(address, timeout=60)
    try:
        with suppress(ConnectionError):
            connection.request("GET", path)
            response = connection.getresponse()
            return "" if response.status == 503 else response.read().decode()
        return ""
    finally:
        connection.close()


@contextmanager
def prometheus(config, storage):
    """Gives a function from a PromQL query to its series, as (labels, value)."""
    address = free_address()

    def query(expression):
        answer = json.loads(get(address, "/api/v1/query?" + urlencode({"query": expression})))
        assert answer["status"] == "success", (expression, answer)
        return [(series["metric"], float(series["value"][1])) for series in answer["data"]["result"]]

    flags = f"--config.file={config}", f"--storage.tsdb.path={storage}", f"--web.listen-address={address}"
    binary = require(shutil.which("prometheus"), "prometheus")
    with subprocess.Popen([binary, *flags, "--log.level=error"]) as process:
        try:
            until(lambda: process.poll() is not None or get(address, "/-/ready"))
            assert process.poll() is None
            yield query
        finally:
            process.kill()
