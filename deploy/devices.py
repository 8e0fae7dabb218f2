"""Sets the number of devices in the Compose files and prometheus.yml.

Compose's own replicas would share one volume and one command, and each device needs its own key, site's
folder and hours.
"""

import argparse
import re
import textwrap
from pathlib import Path

MOST_DEVICES = 200

SERVICE = """\
device-{n}:
  <<: *device
  command: [client, *experiment, --online={hours}, "--server=server:7600", --certs=/certs,
            --site=/site, "--metrics=0.0.0.0:9600", --give-up-after=300]
  volumes: [*experiment-folder, *packages, "device-{n}-certs:/certs:ro", "device-{n}-site:/site"]"""
ON_GPU = """\
{name}:
  <<: *cuda
  image: fedtide-cuda-{name}
  deploy:
    resources:
      reservations:
        devices: [{{driver: nvidia, device_ids: ["{gpu}"], capabilities: [gpu]}}]"""


def blocks(count: int, cycle: float, gpus: int) -> dict[str, list[str]]:
    """The devices take equal turns, one after another, and are dealt out to the GPUs."""
    numbers, turn = range(1, count + 1), cycle / count
    hours = {n: f"{(n - 1) * turn:g}-{n * turn:g}/{cycle:g}" for n in numbers}
    places = {"server": 0} | {f"device-{n}": (n - 1) % gpus for n in numbers}
    return {
        "count": [f"- --processes={count}"],
        "mounts": [f"- device-{n}-certs:/certs/clients/process-{n}" for n in numbers],
        "services": [SERVICE.format(n=n, hours=hours[n]) for n in numbers],
        "volumes": [f"device-{n}-{kind}:" for n in numbers for kind in ("certs", "site")],
        "gpus": [ON_GPU.format(name=name, gpu=gpu) for name, gpu in places.items()],
        "targets": [f"- device-{n}:9600" for n in numbers],
    }


def fill(path: Path, contents: dict[str, list[str]]) -> None:
    def block(match: re.Match[str]) -> str:
        indent, name = match.groups()
        lines = [f"# devices.py: {name}", *contents[name], "# devices.py: end"]
        return textwrap.indent("\n".join(lines), indent)

    path.write_text(re.sub(r"(?ms)^( *)# devices\.py: (\w+)$.*?# devices\.py: end", block, path.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="the number of devices, at most the roster's size")
    parser.add_argument("--cycle", type=float, default=30, help="seconds in which each has one turn [30]")
    parser.add_argument("--gpus", type=int, default=1, help="the GPUs that compose.gpu.yaml uses [1]")
    arguments = parser.parse_args()
    if not (1 <= arguments.count <= MOST_DEVICES and 1 <= arguments.cycle <= 86_400):
        parser.error(f"give from 1 to {MOST_DEVICES} devices, and a cycle of 1 to 86400 seconds")
    if arguments.gpus < 1:
        parser.error("--gpus must be at least 1")
    for name in "compose.yaml", "compose.gpu.yaml", "prometheus/prometheus.yml":
        fill(Path(__file__).parent / name, blocks(arguments.count, arguments.cycle, arguments.gpus))
    print(f"compose.yaml has {arguments.count} devices. Start them with: docker compose up")


if __name__ == "__main__":
    main()
