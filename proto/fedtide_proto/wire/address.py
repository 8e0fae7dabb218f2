"""HOST:PORT as users write it."""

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

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
