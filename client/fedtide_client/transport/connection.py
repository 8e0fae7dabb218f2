"""Keeps a ClientApp connected to a server until the run ends, however often either end is cut off."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from math import inf
from pathlib import Path

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from fedtide_client.app import CLIENT_ID
from fedtide_client.transport.handshake import check_handshake
from fedtide_client.transport.online_hours import OnlineHours
from fedtide_client.transport.proxy import Proxy, proxy_variable
from fedtide_client.transport.stream import Stream
from fedtide_client.transport.worker import Worker
from fedtide_proto import flower_internals
from fedtide_proto.errors import FedtideError, InputError, listing
from fedtide_proto.wire import limits
from fedtide_proto.wire.address import Address
from fedtide_proto.wire.fleet_pb2 import DESCRIPTOR, Close, Hello, Welcome
from fedtide_proto.wire.framing import read_frame
from fedtide_proto.wire.local_peers import is_own_server
from fedtide_proto.wire.tls import Identity, check_speaks_for, clients_of
from fedtide_proto.wire.versions import PROTOCOL_1_METHOD, describe_release, release

log = logging.getLogger("fedtide")

_SERVICE = DESCRIPTOR.services_by_name["Fleet"].full_name
_RETRY_SECONDS = 0.5
_CLOCK_SECONDS = 0.2
_DOUBT_SECONDS = 3.0
_ENDING_SECONDS = 2.0


class Connection:
    def __init__(
        self,
        app: ClientApp,
        server: Address,
        clients: Sequence[str],
        *,
        hours: OnlineHours | None = None,
        node_configs: Mapping[str, Mapping[str, bool | float | int | str]] | None = None,
        run_config: Mapping[str, bool | float | int | str] | None = None,
        certs: Path | None = None,
        insecure: bool = False,
        proxy: Proxy | None = None,
        proxy_option: str = "--proxy",
        give_up_after: float = inf,
        doubt: InputError | None = None,
    ) -> None:
        """`certs` is this process's folder from `fedtide certs`.

        Without them, it works only for a server of this same user, unless it is `insecure`.
        `doubt` is a likely mistake in the arguments, raised if no server answers in the first seconds.
        `proxy_option` is how the user names a proxy.
        """
        self._doubt = doubt
        self._identity = Identity.load(certs, "client") if certs else None
        credentials = None
        if self._identity:
            self._identity.warn_of_expiry()
            check_speaks_for(clients_of(self._identity.certificate), clients)
            credentials = grpc.ssl_channel_credentials(*self._identity.pems())
        remote = [hop for hop in (server, proxy and proxy.address) if hop and not hop.is_loopback]
        if remote and not (credentials or insecure):
            raise InputError(
                f"{remote[0]} is not a loopback address, so the client requires TLS. Add --certs with this "
                "client's folder from `fedtide certs`, or add --insecure on a network you trust."
            )
        flower_internals.allow_messages()
        self.online = False
        """Whether the server has this process's clients right now."""
        self.connected = False
        """Whether it has a stream to the server, which it keeps outside its online hours too."""
        self._give_up_after = give_up_after
        self._last_contact = time.monotonic()
        self._app = app
        self._server = server
        self._clients = clients
        self._credentials = credentials
        self._own_user_only = not (credentials or insecure)
        self._hours = hours
        self._instance = secrets.token_hex(16)
        self._contexts = {
            id: Context(
                flower_internals.RUN_ID,
                0,
                {**(node_configs or {}).get(id, {}), CLIENT_ID: id},
                RecordDict(),
                dict(run_config or {}),
            )
            for id in clients
        }
        self._last_status = ""
        self._method = "Connect"
        self._proxy = proxy
        self._proxy_trouble: str | None = None
        self._ignored_proxy = None
        if not proxy and (variable := proxy_variable()):
            self._ignored_proxy = (
                f"{variable} is set, but Fedtide does not use it. If this machine reaches the server only "
                f"through that proxy, name it with {proxy_option}."
            )

    def run(self) -> None:
        """Return when the server finishes the run. Raise if it fails the run or refuses this process."""
        worker, self._last_contact = Worker(self._app), time.monotonic()
        try:
            while True:
                idle = self._idle()
                if closing := self._connect_once(worker, idle):
                    break
                if self._doubt and time.monotonic() - self._last_contact > _DOUBT_SECONDS:
                    raise self._doubt
                if time.monotonic() - self._last_contact > self._give_up_after:
                    raise FedtideError(
                        f"No server has answered at {self._server} for {self._give_up_after:g} s "
                        f"(--give-up-after). Start the server, then this client again.{self._hint()}"
                    )
                if idle == self._idle():
                    # The jitter keeps a fleet from coming back in one wave.
                    time.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))
        finally:
            worker.close()
        if closing.cause != Close.FINISHED:
            raise (InputError if closing.cause == Close.REFUSED else FedtideError)(closing.reason)
        log.info("%s", closing.reason or "The server finished the run.")
        worker.outcomes.check()

    def _idle(self) -> bool:
        return self._hours is not None and not self._hours.now()

    def _connect_once(self, worker: Worker, idle: bool) -> Close | None:
        """One stream, on a channel of its own: a reused one would back off for minutes."""
        hello = Hello(
            version=limits.VERSION,
            release=release(),
            clients=self._clients,
            instance=self._instance,
            idle=idle,
            hours=self._hours.counted_from(time.time()) if self._hours else None,
        )
        stream, over = Stream(hello, worker, self._contexts), threading.Event()
        with self._channel() as channel:
            # No stub is generated, because one would copy every chunk in and out of a protobuf message.
            connect: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(
                f"/{_SERVICE}/{self._method}"
            )
            call = connect(stream.outgoing())
            if self._hours:
                args = idle, call.cancel, over
                threading.Thread(target=self._watch_hours, args=args, daemon=True).start()
            try:
                for data in self._of_own_user(call) if self._own_user_only else call:
                    frame, chunks = read_frame(data, limits.FRAME_BYTES)
                    if frame.HasField("close") and frame.close.cause == Close.SUSPENDED:
                        self._log_status(f"{frame.close.reason} Trying again until it is resumed.")
                        return None
                    if frame.HasField("close"):
                        return frame.close
                    if frame.HasField("welcome"):
                        self._on_welcome(frame.welcome, idle)
                    stream.receive(frame, chunks)
                self._log_status(f"The server at {self._server} has gone. Trying again until it is back.")
            except grpc.RpcError as error:
                self._report_rpc_error(error)
            finally:
                if self.connected:
                    self._last_contact = time.monotonic()
                self.connected = self.online = False
                over.set()
                stream.close()
        return None

    def _of_own_user(self, call: "grpc._CallIterator[bytes]") -> Iterator[bytes]:
        """The stream's frames, but no request among them unless the server is this user's."""
        first = list(islice(call, 1))
        if not first or is_own_server((self._proxy.address if self._proxy else self._server).port):
            yield from chain(first, call)
            return
        # A socket that has just been closed has no owner either. Its stream then ends by itself.
        timer = threading.Timer(_ENDING_SECONDS, call.cancel)
        timer.start()
        try:
            greeting = []
            for data in chain(first, call):
                kind = read_frame(data, limits.FRAME_BYTES)[0].WhichOneof("kind")
                if kind == "welcome":
                    greeting = [data]
                elif kind == "close":
                    yield from (*greeting, data)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.CANCELLED or not timer.finished.wait(0.1):
                raise
            raise InputError(
                f"What listens at {self._server} is not a process of this user, and without certificates "
                "this client works for no other. Run both as one user, give both --certs, or add --insecure "
                "if you trust every user of this machine."
            ) from None
        finally:
            timer.cancel()

    def _on_welcome(self, welcome: Welcome, idle: bool) -> None:
        self.connected, self.online = True, not idle
        self._doubt = self._ignored_proxy = self._proxy_trouble = None
        state = "Idle outside the online hours" if idle else "Connected"
        route = f", through the proxy at {self._proxy.address}" if self._proxy else ""
        self._log_status(f"{state}: client {listing(self._clients)} of the server at {self._server}{route}.")
        if welcome.release not in ("", release()):
            log.warning(
                "The server runs %s, and this client %s. They share a protocol, but may not train alike.",
                describe_release(welcome.release),
                release(),
            )

    def _channel(self) -> grpc.Channel:
        options = [
            *limits.channel_options(),
            # Ignore proxies in the environment. Only one that the user gave to Fedtide is used.
            ("grpc.enable_http_proxy", 0),
            ("grpc.use_local_subchannel_pool", 1),
            *(self._proxy.channel_options(self._server) if self._proxy else ()),
        ]
        target = str(self._proxy.address if self._proxy else self._server)
        if self._credentials:
            return grpc.secure_channel(target, self._credentials, options)
        return grpc.insecure_channel(target, options)

    def _report_rpc_error(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            if self._method == PROTOCOL_1_METHOD:
                raise InputError(f"What listens at {self._server} is not a Fedtide server. Check --server.")
            # A protocol 1 server will refuse this client, and then both logs say to upgrade.
            self._method = PROTOCOL_1_METHOD
            return
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in str(error.details()):
            raise FedtideError(
                f"A message's records are over the limit of {limits.FRAME_BYTES:,} bytes. "
                "Send large values as arrays."
            )
        if error.code() == grpc.StatusCode.UNAVAILABLE and not self.connected:
            self._proxy_trouble = check_handshake(self._server, self._identity, self._proxy)
        if error.code() != grpc.StatusCode.CANCELLED:
            self._log_status(f"Waiting for the server at {self._server}.{self._hint()}")

    def _hint(self) -> str:
        hint = self._proxy_trouble or self._ignored_proxy
        return f" {hint}" if hint else ""

    def _watch_hours(self, idle: bool, hang_up: Callable[[], object], over: threading.Event) -> None:
        # The clock is read again and again because a device sleeps, and its time zone can change.
        while not over.wait(_CLOCK_SECONDS):
            if self._idle() != idle:
                hang_up()

    def _log_status(self, text: str) -> None:
        if text != self._last_status:
            self._last_status = text
            log.info("%s", text)
