"""How a client process is to run, as `fedtide client` or `fedtide.flower.join` was told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from pathlib import Path

import grpc

from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.proxy import Proxy, proxy_variable
from fedtide_proto.errors import InputError
from fedtide_proto.wire import limits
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
    tunnel: Address | None = None
    """A port of this same user that leads to the server, with any TLS and proxy."""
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

    @cached_property
    def identity(self) -> Identity | None:
        return Identity.load(self.certs, "client") if self.certs else None

    @property
    def first_hop(self) -> Address:
        return self.tunnel or (self.proxy.address if self.proxy else self.server)

    @property
    def ignored_proxy(self) -> str | None:
        """A hint for as long as the server has not answered."""
        if self.proxy or self.tunnel or not (variable := proxy_variable()):
            return None
        return (
            f"{variable} is set, but Fedtide does not use it. If this machine reaches the server only "
            "through that proxy, name it with --proxy (`proxy` in Python)."
        )

    def open_channel(self) -> grpc.Channel:
        options = [
            *limits.channel_options(),
            # Ignore proxies in the environment. Only one that the user gave to Fedtide is used.
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            *(self.proxy.channel_options(self.server) if self.proxy else ()),
        ]
        if self._credentials:
            return grpc.secure_channel(str(self.first_hop), self._credentials, options)
        return grpc.insecure_channel(str(self.first_hop), options)

    @cached_property
    def _credentials(self) -> grpc.ChannelCredentials | None:
        return grpc.ssl_channel_credentials(*self.identity.pems()) if self.identity else None
