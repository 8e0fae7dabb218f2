"""How a client process is to run, as `fedtide client` or `fedtide.flower.join` was told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path

from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.proxy import Proxy
from fedtide_proto.errors import InputError
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.tls import Identity

Config = Mapping[str, bool | float | int | str]


@dataclass(frozen=True)
class ClientOptions:
    server: Address
    clients: Sequence[str]
    certs: Path | None = None
    """Without certificates, the client works only for a server of this same user, unless it is `insecure`."""
    insecure: bool = False
    proxy: Proxy | None = None
    hours: OnlineHours | None = None
    give_up_after: float = inf
    site: Path | None = None
    device: str = "auto"
    metrics: Address | None = None
    """Where to serve Prometheus metrics, until `linger` seconds after the end."""
    linger: float = 0
    node_configs: Mapping[str, Config] = field(default_factory=dict)
    run_config: Config = field(default_factory=dict)
    unknown_ids: InputError | None = None
    """Why the ids may be mistyped. It is raised if no server accepts them in the first seconds."""
    names: Mapping[str, str] = field(default_factory=dict)
    """What messages call each flag, for a caller that takes no flags."""

    @cached_property
    def identity(self) -> Identity | None:
        return Identity.load(self.certs, "client") if self.certs else None

    def name(self, flag: str) -> str:
        return self.names.get(flag, flag)
