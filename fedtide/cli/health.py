"""A health check for containers, quick because it imports neither torch nor Flower.

python -m fedtide.cli.health server 127.0.0.1:7600 [CERTS]
python -m fedtide.cli.health client 127.0.0.1:9600
"""

import re
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Annotated

import typer

from fedtide.cli.boundary import guarded
from fedtide_proto.errors import FedtideError
from fedtide_proto.wire.address import Address

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_SECONDS = 5


@app.command()
def server(address: str, certs: Annotated[Path | None, typer.Argument()] = None) -> None:
    """Ask the standard gRPC health service. With TLS, CERTS is the server's own folder."""
    import grpc

    from fedtide_proto.wire.tls import Identity

    target, options = str(Address.parse(address)), [("grpc.enable_http_proxy", 0)]
    if certs:
        credentials = grpc.ssl_channel_credentials(*Identity.load(certs, "server").pems())
        channel = grpc.secure_channel(target, credentials, options)
    else:
        channel = grpc.insecure_channel(target, options)
    with channel:
        check: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            "/grpc.health.v1.Health/Check"
        )
        try:
            check(b"", timeout=_SECONDS)  # An empty request asks about the whole server.
        except grpc.RpcError as error:
            raise FedtideError(f"The server at {target} does not answer: {error.details()}") from None


@app.command()
def client(address: str) -> None:
    """Ask a client's or a site's --metrics address whether it is connected to its server, working or idle."""
    connection = HTTPConnection(*Address.parse(address), timeout=_SECONDS)
    try:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read()
    except (OSError, HTTPException) as error:
        raise FedtideError(f"The client at {address} does not answer: {error}") from None
    if not re.search(rb"\nfedtide_(client|site)_connected 1", page):
        raise FedtideError(f"The client at {address} is not connected to its server.")


if __name__ == "__main__":
    guarded(app)
