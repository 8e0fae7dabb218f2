"""Any ServerApp and ClientApp on Fedtide's gRPC Grid, without a SuperLink."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from pathlib import Path

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedtide.flower.logs import show_logs
from fedtide.flower.nodes import PARTITION_ID
from fedtide.flower.project import Config, load
from fedtide_client.transport.connection import Connection
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.proxy import Proxy
from fedtide_proto import flower_internals
from fedtide_proto.errors import InputError
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_proto.wire.address import DEFAULT_ADDRESS, Address
from fedtide_server.transport.grpc.server import GrpcServer

log = logging.getLogger("fedtide")

REPLY_BYTES = 2 * 2**30


@contextmanager
def listen(
    address: str = DEFAULT_ADDRESS,
    *,
    certs: str | Path | None = None,
    insecure: bool = False,
    max_reply_bytes: int = REPLY_BYTES,
) -> Iterator[Grid]:
    """A Grid of whoever joins at `address`. Leaving the block without an error ends the clients too."""
    show_logs()
    server = GrpcServer(Address.parse(address), None, certs=_path(certs), insecure=insecure)
    server.grid.reply_bytes, server.grid.reply_limit_name = max_reply_bytes, "max_reply_bytes"
    with server:
        log.info("Listening on %s%s.", server.address, " with mutual TLS" if certs else "")
        if not (certs or server.address.is_loopback):
            log.warning("With insecure=True, whoever can reach this port can read the model and join.")
        yield server.grid


def serve(
    app: ServerApp | str | Path,
    address: str = DEFAULT_ADDRESS,
    *,
    run_config: Config | None = None,
    certs: str | Path | None = None,
    insecure: bool = False,
    max_reply_bytes: int = REPLY_BYTES,
) -> None:
    """Run a ServerApp, or that of the Flower app in a folder, whose run config `run_config` then changes."""
    server, config = load(app, ServerApp, run_config or {})
    with listen(address, certs=certs, insecure=insecure, max_reply_bytes=max_reply_bytes) as grid:
        server(grid, Context(flower_internals.RUN_ID, flower_internals.SERVER_NODE, {}, RecordDict(), config))


def join(
    app: ClientApp | str | Path,
    address: str = DEFAULT_ADDRESS,
    *,
    node_config: Config | Sequence[Config],
    run_config: Config | None = None,
    certs: str | Path | None = None,
    insecure: bool = False,
    proxy: str | None = None,
    give_up_after: float = inf,
) -> None:
    """Run a ClientApp, or that of the Flower app in a folder, until the server ends.

    With several node configs this process is that many nodes, which take their turns one at a time.
    """
    show_logs()
    configs = [node_config] if isinstance(node_config, Mapping) else node_config
    nodes = {str(config.get(CLIENT_ID, config.get(PARTITION_ID, ""))): config for config in configs}
    if not nodes or "" in nodes or len(nodes) < len(configs):
        raise InputError(
            f"Each node_config needs a {CLIENT_ID!r} or {PARTITION_ID!r} of its own, "
            f'as in node_config={{"{PARTITION_ID}": 0, "num-partitions": 2}}.'
        )
    client, config = load(app, ClientApp, run_config or {})
    options = ClientOptions(
        Address.parse(address),
        list(nodes),
        certs=_path(certs),
        insecure=insecure,
        proxy=Proxy.parse(proxy) if proxy else None,
        give_up_after=give_up_after,
        node_configs=nodes,
        run_config=config,
    )
    Connection(client, options).run()


def _path(folder: str | Path | None) -> Path | None:
    return None if folder is None else Path(folder).expanduser()
