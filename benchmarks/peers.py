"""Empty rounds on what Fedtide's wire is measured against. Each function gives milliseconds a round."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
from empty import fork, forked, free_address, mean_round

from fedtide.runtime.allocator import reuse_memory

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
UNLIMITED = (("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1))


def echo(parameters, processes, rounds):
    """The model's bytes to every process and back, on one stream each, with no encoding and no arithmetic."""
    return _measure(_echo_server, _echo_client, parameters, processes, rounds)


def tuned_echo(parameters, processes, rounds):
    """The same with Fedtide's allocator settings, from which a bare echo gains as well."""

    def tuned(target):
        return lambda *arguments: (reuse_memory(), target(*arguments))

    return _measure(tuned(_echo_server), tuned(_echo_client), parameters, processes, rounds)


def start_server(parameters, processes, rounds):
    """Flower's deprecated start_server, with FedAvg and clients that return what they were sent."""
    return _measure(_legacy_server, _legacy_client, parameters, processes, rounds)


def _measure(server, client, parameters, processes, rounds):
    address, (results, sink) = free_address(), fork.Pipe()
    with forked(server, [(address, parameters, processes, rounds, sink)]):
        _await_port(address)
        with forked(client, [(address,)] * processes):
            assert results.poll(600), "the server gave no result"
            return mean_round(results.recv())


def _await_port(address):
    host, port = address.split(":")
    for _ in range(1200):
        with suppress(OSError), socket.create_connection((host, int(port))):
            return
        time.sleep(0.1)
    raise TimeoutError(f"nothing listens at {address}")


def _echo_server(address, parameters, processes, rounds, sink):
    payload = np.ones(parameters, np.float32).tobytes()

    async def serve():
        arrivals = asyncio.Queue()

        async def hold(_, context):
            arrivals.put_nowait(context)
            await asyncio.Event().wait()

        async def trip(stream):
            await stream.write(payload)
            assert len(await stream.read()) == len(payload)

        server = grpc.aio.server(options=UNLIMITED)
        handlers = {"Hold": grpc.stream_stream_rpc_method_handler(hold)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", handlers)])
        server.add_insecure_port(address)
        await server.start()
        streams, times = [await arrivals.get() for _ in range(processes)], []
        for _ in range(rounds):
            await asyncio.gather(*map(trip, streams))
            times.append(time.monotonic())
        sink.send(times)
        await server.wait_for_termination()

    asyncio.run(serve())


def _echo_client(address):
    outbox = SimpleQueue()
    call = grpc.insecure_channel(address, UNLIMITED).stream_stream("/Echo/Hold")
    with suppress(grpc.RpcError):
        for payload in call(iter(outbox.get, None)):
            outbox.put(payload)


def _quiet_flower():
    os.environ.update(OFFLINE)
    import flwr
    from flwr.supercore import telemetry

    telemetry.FLWR_TELEMETRY_ENABLED = "0"  # Read at import, which was before this process forked.
    logging.getLogger("flwr").disabled = True
    return flwr


def _legacy_server(address, parameters, processes, rounds, sink):
    flwr, times = _quiet_flower(), []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=processes,
        min_available_clients=processes,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.ones(parameters, np.float32)]),
        evaluate_fn=lambda *_: times.append(time.monotonic()),
    )
    config = flwr.server.ServerConfig(num_rounds=rounds)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    sink.send(times)


def _legacy_client(address):
    flwr = _quiet_flower()

    class Unchanged(flwr.client.NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, {}

    flwr.client.start_client(server_address=address, client=Unchanged().to_client(), insecure=True)


def superlink(parameters, processes, rounds):
    """Flower's own runtime, with its FedAvg and a ClientApp that does not even import torch."""
    programs, address = Path(sys.executable).parent, free_address()
    with tempfile.TemporaryDirectory() as home, ExitStack() as stack:
        environment = os.environ | OFFLINE | {"FLWR_HOME": home, "PATH": f"{programs}:{os.environ['PATH']}"}
        Path(home, "config.toml").write_text(f'[superlink.here]\naddress = "{address}"\ninsecure = true\n')

        def start(program, own_address, *arguments):
            command = [program, "--insecure", "--host", "127.0.0.1", "--port", own_address.split(":")[1]]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(
                [*command, *arguments], env=environment, start_new_session=True, **quiet
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)

        start("flower-superlink", address)
        _await_port(address)
        for _ in range(processes):
            start("flower-supernode", free_address(), "--superlink", address)
        config = f'parameters={parameters} nodes={processes} rounds={rounds} times="{home}/times.json"'
        app = Path(__file__).parent / "stock_app"
        command = ["flwr", "run", app, "here", "--stream", "--run-config", config]
        subprocess.run(command, env=environment, check=True, capture_output=True, timeout=600)
        return mean_round(json.loads(Path(home, "times.json").read_text()), skip=2)
