"""What a waiting site takes, and how long it needs from an approval to its first update.

    python benchmarks/sites.py

One site and its server run the tutorial's study with its own code, as real processes with mutual TLS.
"""

import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FEDTIDE = [sys.executable, "-m", "fedtide"]
STUDIES = 3


def run(folder, *arguments):
    return subprocess.run([*FEDTIDE, *arguments], cwd=folder, check=True, capture_output=True).stdout


def start(folder, *arguments):
    return subprocess.Popen(
        [*FEDTIDE, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def until(condition):
    while not (value := condition()):
        time.sleep(0.02)
    return value


def one_study(folder, address, number):
    """The seconds from the start of `site approve` until the server has counted the first update."""
    settings = "--set", "clients.names=['oslo']", "--set", f"seed={number}", "--out", f"run-{number}"
    record, ledger = folder / "oslo/record.jsonl", folder / f"run-{number}/rounds.jsonl"
    with start(folder, "server", "network.toml", "--listen", address, "--certs", "certs/server", *settings):
        until(lambda: ledger.exists() and record.exists() and record.read_text().count('"offer"') > number)
        [hash] = json.loads(run(folder, "site", "status", "oslo", "--json"))["pending"]
        began = time.perf_counter()
        run(folder, "site", "approve", "oslo", hash)
        until(lambda: ledger.stat().st_size)
        return time.perf_counter() - began


def main(folder):
    shutil.copytree(Path(__file__).parent.parent / "examples/consortium", folder, dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run(folder, "certs", "init", "--host", "localhost")
    run(folder, "site", "init", "oslo", "--id", "oslo", "--server", address)
    run(folder, "certs", "sign", "oslo/request.csr", "--out", "oslo.crt")
    run(folder, "site", "join", "oslo", "oslo.crt")
    subprocess.run([sys.executable, "make_data.py"], cwd=folder, check=True)
    with (folder / "oslo/site.toml").open("a") as file:
        file.write('[task]\ndata = "patients.csv"\n')
    with start(folder, "site", "serve", "oslo") as site:
        try:
            seconds = [one_study(folder, address, number) for number in range(STUDIES)]
            process = psutil.Process(site.pid)
            until(lambda: not process.children())
            print(f"A waiting site, after {STUDIES} studies: {process.memory_info().rss / 1e6:.0f} MB")
        finally:
            site.terminate()
    print(
        f"From approval to the first update: {statistics.median(seconds):.1f} s, at most {max(seconds):.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
