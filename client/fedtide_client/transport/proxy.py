"""Reaching the server through a web proxy, which passes the stream on unread after an HTTP CONNECT."""

import os
import socket
from base64 import b64encode
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from typing import Self
from urllib.parse import unquote, urlsplit

from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address

_VARIABLES = ("https_proxy", "grpc_proxy", "all_proxy", "http_proxy")


class TunnelError(OSError):
    """The proxy gave no tunnel, but may later."""


@dataclass(frozen=True)
class Proxy:
    address: Address
    authorization: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """`[http://][USER:PASSWORD@]HOST:PORT`. No message quotes it, as it may hold a password."""
        text = text.strip()
        try:
            url = urlsplit(text if "://" in text else f"http://{text}")
            if url.scheme != "http" or not url.hostname or url.path.strip("/") or url.query or url.fragment:
                raise ValueError
            address = Address(url.hostname, url.port or 80)
        except ValueError:
            raise InputError(
                "Write the proxy as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT, with any /, ? or # "
                "in the password percent-encoded. SOCKS and https:// proxies are not supported."
            ) from None
        if url.username is None:
            return cls(address)
        login = unquote(f"{url.username}:{url.password or ''}")
        return cls(address, f"Proxy-Authorization: Basic {b64encode(login.encode()).decode()}")

    def channel_options(self, server: Address) -> list[tuple[str, str]]:
        """For a channel to the proxy's address. gRPC's own `grpc.http_proxy` would yield to $no_proxy."""
        options = [
            (name, str(server))
            for name in (
                "grpc.http_connect_server",
                "grpc.default_authority",
                "grpc.ssl_target_name_override",
            )
        ]
        if self.authorization:
            options.append(("grpc.http_connect_headers", self.authorization.replace(": ", ":", 1)))
        return options

    def open_tunnel(self, server: Address, timeout: float) -> socket.socket:
        try:
            tunnel = socket.create_connection(self.address, timeout)
        except OSError as error:
            raise TunnelError(
                f"The proxy at {self.address} does not answer: {error.strerror or error}."
            ) from None
        try:
            self._ask(tunnel, server)
        except BaseException:
            tunnel.close()
            raise
        return tunnel

    def _ask(self, tunnel: socket.socket, server: Address) -> None:
        lines = f"CONNECT {server} HTTP/1.1", f"Host: {server}", *filter(None, [self.authorization])
        tunnel.sendall("\r\n".join([*lines, "", ""]).encode())
        with HTTPResponse(tunnel, method="CONNECT") as answer:
            try:
                answer.begin()
            except HTTPException:
                raise TunnelError(f"What listens at {self.address} does not answer as a web proxy.") from None
        said = f"The proxy at {self.address} answers {answer.status} {answer.reason:.80}."
        if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED):
            raise InputError(f"{said} Give it a login that it accepts: http://USER:PASSWORD@{self.address}.")
        if answer.status == HTTPStatus.FORBIDDEN:
            raise InputError(
                f"{said} Ask its administrator to allow CONNECT to {server}. Often only port 443 is allowed."
            )
        if answer.status // 100 != 2:
            raise TunnelError(said)


def proxy_variable() -> str | None:
    """The name of an environment variable that tells other programs to use a proxy."""
    names = (spelling for name in _VARIABLES for spelling in (name, name.upper()))
    return next((name for name in names if os.environ.get(name)), None)
