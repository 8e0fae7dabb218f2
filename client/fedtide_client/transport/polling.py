"""How a site asks its server for the study, and gives its answer."""

from collections.abc import Callable

import grpc

from fedtide_client.transport.handshake import check_handshake
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.errors import FedtideError, MalformedError
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import DESCRIPTOR, Hello, Offer, SiteState
from fedtide_proto.wire.versions import release

_METHOD = f"/{DESCRIPTOR.services_by_name['Fleet'].full_name}/Poll"
_FETCH_SECONDS = 600.0
"""Enough for the largest study at about 100 kbit/s."""


class Poller:
    def __init__(self, options: Callable[[], ClientOptions]) -> None:
        """`options` is called for each connection, which so has the latest certificate."""
        self._options = options
        self._connection: tuple[ClientOptions, grpc.Channel] | None = None

    def ask(self, state: SiteState) -> Offer:
        """Raise, with what to tell the site's owner, if there is no offer."""
        if self._connection is None:
            options = self._options()
            self._connection = options, options.open_channel()
        options, channel = self._connection
        state.hello.CopyFrom(Hello(version=limits.VERSION, release=release(), clients=options.clients))
        poll = channel.unary_unary(_METHOD, SiteState.SerializeToString, Offer.FromString)
        try:
            offer: Offer = poll(state, timeout=_FETCH_SECONDS if state.fetch else limits.SILENCE_SECONDS)
        except grpc.RpcError as error:
            self.close()  # A channel that is used again would back off for minutes.
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in str(
                error.details()
            ):
                raise MalformedError(
                    f"The study is over the limit of {limits.STUDY_BYTES // 2**20} MiB."
                ) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise FedtideError(
                    f"What listens at {options.server} is no Fedtide server, or an older one."
                ) from None
            hint = check_handshake(options) or options.ignored_proxy or ""
            raise FedtideError(f"Waiting for the server at {options.server}. {hint}".strip()) from None
        if offer.refusal:
            self.close()
            refusal = " ".join(offer.refusal[: limits.REASON_LENGTH].split())
            raise FedtideError(f"The server at {options.server} has no study for this site. {refusal}")
        return offer

    def close(self) -> None:
        if self._connection:
            self._connection[1].close()
            self._connection = None
