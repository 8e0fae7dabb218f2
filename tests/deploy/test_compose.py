"""What can be checked of deploy/ without a Docker engine.

The services' own commands run as local processes, with folders for volumes and free ports for host names.
"""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from fedtide_server.monitoring.prometheus import Metrics
from fedtide_strategies.round import REJECTIONS
from support import free_address, require, until
from support.prometheus import get, prometheus, promtool

DEPLOY = Path(__file__).parents[2] / "deploy"
DEVICES = [f"device-{n}" for n in range(1, 6)]


@pytest.fixture
def deploy(tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=shutil.ignore_patterns("flower", ".env")))


def services_of(folder, *options, **settings):
    binary = require(shutil.which("docker-compose"), "docker-compose (version 2 or later, on PATH)")
    command = [binary, "--file", folder / "compose.yaml", *options, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, env={"PATH": os.defpath, **settings}))["services"]


def set_devices(folder, *arguments):
    subprocess.run([sys.executable, folder / "devices.py", *arguments], check=True, capture_output=True)


def volumes_of(service):
    return {mount["source"]: mount for mount in service["volumes"] if mount["type"] == "volume"}


@pytest.mark.parametrize("count", [5, 12])
def test_each_device_sees_its_own_key_alone_and_nothing_is_published_off_loopback(deploy, count):
    set_devices(deploy, str(count))
    services = services_of(deploy)
    devices = [name for name in services if name.startswith("device-")]
    assert len(devices) == count
    for name in *devices, "server":
        own = f"{name}-certs"
        assert volumes_of(services[name]).keys() & volumes_of(services["certs"]).keys() == {own}
        assert volumes_of(services[name])[own]["read_only"]
        assert f"- {name}:9600" in (deploy / "prometheus/prometheus.yml").read_text()
    for name in devices:
        assert {other for other, s in services.items() if f"{name}-site" in volumes_of(s)} == {name}
        site = volumes_of(services[name])[f"{name}-site"]
        assert f"--site={site['target']}" in services[name]["command"]
        assert not site.get("read_only")
    assert {name for name, s in services.items() if "authority" in volumes_of(s)} == {"certs", "permissions"}
    unchecked = {name for name, s in services.items() if "healthcheck" not in s}
    assert unchecked == {"certs", "permissions", "requirements"}
    # Other people's packages are installed where no key is, and never run beside the authority's.
    assert volumes_of(services["requirements"]).keys() == {"packages"}
    users = {name for name, s in services.items() if volumes_of(s).get("packages", {}).get("read_only")}
    assert users == {"server", *devices}
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", ())} == {"127.0.0.1"}
    assert all(
        Path(m["source"]).exists() for s in services.values() for m in s["volumes"] if m["type"] == "bind"
    )


def test_the_gpu_file_deals_the_devices_out_to_the_gpus_and_builds_no_image_for_cpus(deploy):
    set_devices(deploy, "3", "--gpus", "2")
    plain, services = services_of(deploy), services_of(deploy, "--file", deploy / "compose.gpu.yaml")
    gpus = {
        name: service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"]
        for name, service in services.items()
        if service.get("deploy")
    }
    assert gpus == {"server": ["0"], "device-1": ["0"], "device-2": ["1"], "device-3": ["0"]}
    assert services.keys() == plain.keys()
    for name in services.keys() - {"prometheus", "grafana"}:
        assert services[name]["build"] == plain[name]["build"] | {"args": {"TORCH_INDEX": ""}}
        assert services[name]["image"] == f"fedtide-cuda-{name}"


def test_the_files_are_what_the_script_writes_for_five_devices(deploy):
    set_devices(deploy, "2")
    set_devices(deploy, "5")
    for name in "compose.yaml", "compose.gpu.yaml", "prometheus/prometheus.yml":
        assert (deploy / name).read_text() == (DEPLOY / name).read_text()


def test_promtool_accepts_the_configuration_and_the_alerts_fire_when_they_should():
    promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")
    promtool("test", "rules", DEPLOY / "prometheus/alerts.test.yml")


@pytest.mark.parametrize("name", ["prometheus/alerts.yml", "grafana/dashboards/fedtide.json"])
def test_rejections_are_the_servers_own_list(name):
    lists = re.findall(r'reason[=!]~\\?"([\w|-]+)', (DEPLOY / name).read_text())
    assert {frozenset(reasons.split("|")) for reasons in lists} == {REJECTIONS}


class Stack:
    def __init__(self, fedtide, deploy, **settings):
        self.services = services_of(deploy, **settings)
        self.metrics = {name: free_address() for name in ("server", *DEVICES)}
        self._fedtide = fedtide
        root = fedtide.folder / "volumes"
        # The volumes of keys are laid out as the service that fills them sees them.
        self.volumes = {name: root / name for name in ("results", *(f"{device}-site" for device in DEVICES))}
        self.volumes |= {n: root / m["target"][1:] for n, m in volumes_of(self.services["certs"]).items()}
        for folder in self.volumes.values():
            folder.mkdir(parents=True)

    def local(self, name, words):
        """The words, with the container's paths and addresses made this machine's."""
        service, port = self.services[name], self._fedtide.address.split(":")[1]
        places = {"/certs": self.volumes["authority"].parent} if name == "certs" else {}
        places |= {m["target"]: self.volumes.get(m["source"], m["source"]) for m in service["volumes"]}
        addresses = {"server:7600": f"localhost:{port}"}
        for host in "0.0.0.0", "127.0.0.1":
            addresses |= {f"{host}:7600": self._fedtide.address, f"{host}:9600": self.metrics.get(name)}

        def replaced(value):
            if value.endswith(".toml"):
                return f"{places[service['working_dir']]}/{value}"
            if value.startswith("/"):
                top, slash, rest = value[1:].partition("/")
                return f"{places['/' + top]}{slash}{rest}"
            return addresses.get(value, value)

        return ["=".join(map(replaced, word.split("="))) for word in words]

    def start(self, name):
        return self._fedtide(*self.local(name, self.services[name]["command"]))

    def healthy(self, name):
        _, _, *words = self.local(name, self.services[name]["healthcheck"]["test"])
        done = subprocess.run([sys.executable, "-X", "importtime", *words], capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        assert not re.search(r"\| +(torch|flwr)\n", done.stderr)
        return done.returncode == 0


def dashboard_queries():
    panels = json.loads((DEPLOY / "grafana/dashboards/fedtide.json").read_text())["panels"]
    return [
        target["expr"].replace("$__rate_interval", "10m") for panel in panels for target in panel["targets"]
    ]


def test_the_compose_commands_train_resume_feed_the_dashboard_and_end(fedtide, deploy, tmp_path):
    set_devices(deploy, "5", "--cycle", "5")
    experiment = deploy / "experiment/experiment.toml"
    text = experiment.read_text()
    experiment.write_text(re.sub(r"(?m)^rounds = \d+", "rounds = 100_000", text))
    stack = Stack(fedtide, deploy, ROUND_SECONDS="0.1")
    run = stack.volumes["results"] / "run"

    config = deploy / "prometheus/prometheus.yml"
    local = re.sub(r"([\w-]+):9600", lambda match: stack.metrics[match[1]], config.read_text())
    config.write_text(re.sub(r"_interval: \w+", "_interval: 300ms", local))
    with prometheus(config, tmp_path / "storage") as query:

        def values(expression):
            return [value for _, value in query(expression)]

        stack.start("certs").succeeds()
        server = stack.start("server")
        server.says("with mutual TLS")
        assert stack.healthy("server")
        devices = [stack.start(name) for name in DEVICES]

        until(lambda: len({id for record in fedtide.ledger(run) for id in record["weights"]}) == 20)
        until(lambda: len(query("changes(fedtide_client_online[10m]) >= 2")) == 5)
        until(lambda: len(query('fedtide_client_orders_total{kind="train"} > 0')) == 5)
        assert any(record["offline"] for record in fedtide.ledger(run))
        until(lambda: stack.healthy("device-1"))
        promtool("check", "metrics", text=get(stack.metrics["device-1"]))
        until(lambda: any(values("fedtide_clients_idle")))
        until(lambda: values("fedtide_clients_connected + fedtide_clients_idle") == [20])
        # This run has no privacy, and nobody is set aside in it. Other tests cover those series.
        for expression in {own for own in dashboard_queries() if "privacy" not in own} - {
            "fedtide_set_aside"
        }:
            until(lambda expression=expression: any(map(math.isfinite, values(expression))), seconds=60)
        rules = (deploy / "prometheus/alerts.yml").read_text()
        for metric in set(re.findall(r"[\w:]*fedtide_\w+", rules)) - {"fedtide_set_aside"}:
            until(lambda metric=metric: query(metric), seconds=60)

        server.signal(signal.SIGTERM)
        server.wait()
        assert not stack.healthy("server")
        assert not stack.healthy("device-1")
        rounds = len(fedtide.ledger(run)) + 5
        experiment.write_text(re.sub(r"(?m)^rounds = \d+", f"rounds = {rounds}", text))
        assert "is complete" in stack.start("certs").succeeds()
        server = stack.start("server")
        server.says("Resuming after round")
        server.says("final metrics stay up")
        assert [record["round"] for record in fedtide.ledger(run)] == list(range(1, rounds + 1))
        until(lambda: values("fedtide_finished") == [1])
        assert values("fedtide_rounds_total") == [rounds]

    # Status 0 is what keeps Docker from restarting them. The last one comes only after the end.
    devices[0].kill()
    for process in *devices[1:], stack.start("device-1"):
        process.says("final metrics stay up")
        process.signal(signal.SIGTERM)
        process.succeeds()
    server.signal(signal.SIGTERM)
    # A run this short may end before every shift has had its share.
    assert server.wait() == (3 if "incomplete" in server.output else 0)


def test_the_dashboard_shows_epsilon_only_with_its_terms(tmp_path):
    metrics = Metrics()
    metrics.show_privacy(
        {"unit": "client", "epsilon": 2.5, "delta": 1e-5, "disclose": ["counts", "summaries"]}
    )
    page = generate_latest(metrics.registry).decode()
    promtool("check", "metrics", text=page)
    series = [line.rpartition(" ") for line in page.splitlines() if line.startswith("fedtide_privacy")]
    (expression,) = (own for own in dashboard_queries() if "privacy" in own)
    shown = {"labels": '{unit="client", delta="1e-05", disclosed="counts and summaries"}', "value": 2.5}
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": value} for name, _, value in series],
        "promql_expr_test": [{"expr": expression, "eval_time": "0m", "exp_samples": [shown]}],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_a_device_keeps_its_privacy_accounts_in_its_volume(fedtide, deploy):
    experiment = deploy / "experiment/experiment.toml"
    text = re.sub(r"(?m)^rounds = \d+", "rounds = 2", experiment.read_text()).replace(
        "count = 20", "count = 4"
    )
    experiment.write_text(
        text + '[privacy]\nunit = "example"\nepsilon = 1\ndelta = 1e-5\nclip = 1\nturns = 2\n'
    )
    set_devices(deploy, "1")
    stack = Stack(fedtide, deploy, ROUND_SECONDS="0.05")
    stack.start("certs").succeeds()
    stack.start("server")
    stack.start("device-1").says("final metrics stay up")
    assert len(list((stack.volumes["device-1-site"] / "privacy-accounts").glob("*.jsonl"))) == 4


def test_an_incomplete_run_gives_docker_nothing_to_restart(fedtide, deploy):
    """Docker restarts a container that exits with an error by itself, and not one that it has stopped."""
    experiment = deploy / "experiment/experiment.toml"
    experiment.write_text(re.sub(r"(?m)^rounds = \d+", "rounds = 20", experiment.read_text()))
    set_devices(deploy, "1")
    compose = deploy / "compose.yaml"
    compose.write_text(re.sub(r"--online=[^,]+", "--id=0-9", compose.read_text()))
    stack = Stack(fedtide, deploy, ROUND_SECONDS="0.05")
    stack.start("certs").succeeds()
    for _ in "the run", "a second docker compose up":
        server, device = stack.start("server"), stack.start("device-1")
        for process in server, device:
            process.says("final metrics stay up")
        assert "\nfedtide_incomplete 1" in get(stack.metrics["server"])
        assert stack.healthy("server")
        assert len(fedtide.ledger(stack.volumes["results"] / "run")) == 20
        for process in server, device:
            process.signal(signal.SIGTERM)
        device.succeeds()
        server.ends_incomplete()
