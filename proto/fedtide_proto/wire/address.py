"""HOST:PORT as users write it."""

import socket
from ipaddress import ip_address
from typing import NamedTuple, Self

from fedtide_proto.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:7600"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """A bare port means loopback."""
        host, _, port = text.strip().rpartition(":")
        if not (port.isdecimal() and int(port) < 2**16) or "/" in host:
            raise InputError(f"{text!r} is not an address. Write HOST:PORT, such as 127.0.0.1:7600.")
        return cls(host.strip("[]") or "127.0.0.1", int(port))

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    def check_free(self, flag: str) -> None:
        """Fail with the system's own reason, which gRPC would hide."""
        try:
            family = socket.getaddrinfo(*self, type=socket.SOCK_STREAM)[0][0]
            socket.create_server(self, family=family).close()
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise InputError(
                f"Cannot listen on {self}: {cause}. Free that port, or choose another address ({flag})."
            ) from error

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
