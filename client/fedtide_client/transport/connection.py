"""Keeps a ClientApp connected to a server until the run ends, however often either end is cut off."""

import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice

import grpc
from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp

from fedtide_client.transport.handshake import check_handshake
from fedtide_client.transport.options import ClientOptions
from fedtide_client.transport.stream import Stream
from fedtide_client.transport.worker import Worker
from fedtide_proto import flower_internals
from fedtide_proto.errors import FedtideError, InputError, listing
from fedtide_proto.messages.setup import CLIENT_ID
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import DESCRIPTOR, Close, Hello, Welcome
from fedtide_proto.wire.framing import read_frame
from fedtide_proto.wire.local_peers import is_own_server
from fedtide_proto.wire.tls import check_speaks_for, clients_of
from fedtide_proto.wire.versions import describe_release, release

log = logging.getLogger("fedtide")

_METHOD = f"/{DESCRIPTOR.services_by_name['Fleet'].full_name}/Connect"
_RETRY_SECONDS = 0.5
_CLOCK_SECONDS = 0.2
_UNKNOWN_IDS_SECONDS = 3.0
_ENDING_SECONDS = 2.0


class NoServerError(FedtideError):
    """A client has given up waiting."""


class Connection:
    def __init__(
        self, app: ClientApp, options: ClientOptions, on_study: Callable[[str], None] = lambda study: None
    ) -> None:
        """`on_study` is given the hash of the server's study, before any request of each stream."""
        self._app, self._options, self._server, self._proxy = app, options, options.server, options.proxy
        self._on_study = on_study
        remote = [hop for hop in (options.tunnel or self._server, options.first_hop) if not hop.is_loopback]
        if identity := options.identity:
            identity.warn_of_expiry()
            check_speaks_for(clients_of(identity.certificate), options.clients)
        elif remote and not options.insecure:
            raise InputError(
                f"{remote[0]} is not a loopback address, so the client requires TLS. Add --certs with this "
                "client's folder from `fedtide certs`, or add --insecure on a network you trust. In Python, "
                "those are `certs` and insecure=True."
            )
        flower_internals.allow_messages()
        self.online = False
        """Whether the server has this process's clients right now."""
        self.connected = False
        """Whether it has a stream to the server, which it keeps outside its online hours too."""
        self._last_contact = time.monotonic()
        self._instance = secrets.token_hex(16)
        configs = {id: {**options.node_configs.get(id, {}), CLIENT_ID: id} for id in options.clients}
        self._contexts = {
            id: Context(flower_internals.RUN_ID, 0, config, RecordDict(), dict(options.run_config))
            for id, config in configs.items()
        }
        self._unknown_ids, self._last_status = options.unknown_ids, ""
        self._proxy_trouble: str | None = None
        self._ignored_proxy = options.ignored_proxy

    def run(self) -> None:
        """Return when the server finishes the run. Raise if it fails the run or refuses this process."""
        worker, self._last_contact = Worker(self._app), time.monotonic()
        try:
            while True:
                idle = self._idle()
                if closing := self._connect_once(worker, idle):
                    break
                self._check_patience()
                if idle == self._idle():
                    # The jitter keeps a fleet from coming back in one wave.
                    time.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))
        finally:
            worker.close()
        if closing.cause != Close.FINISHED:
            raise (InputError if closing.cause == Close.REFUSED else FedtideError)(closing.reason)
        log.info("%s", closing.reason or "The server finished the run.")
        worker.check_outcomes()

    def _check_patience(self) -> None:
        options, waited = self._options, time.monotonic() - self._last_contact
        if self._unknown_ids and waited > _UNKNOWN_IDS_SECONDS:
            raise self._unknown_ids
        if waited > options.give_up_after:
            raise NoServerError(
                f"No server has answered at {self._server} for {options.give_up_after:g} s, so this client "
                f"gives up. Start the server, then this client again.{self._hint()}"
            )

    def _idle(self) -> bool:
        return self._options.hours is not None and not self._options.hours.now()

    def _connect_once(self, worker: Worker, idle: bool) -> Close | None:
        """One stream, on a channel of its own: a reused one would back off for minutes."""
        options = self._options
        hello = Hello(
            version=limits.VERSION,
            release=release(),
            clients=options.clients,
            instance=self._instance,
            idle=idle,
            hours=options.hours.counted_from(time.time()) if options.hours else None,
        )
        stream, over = Stream(hello, worker, self._contexts), threading.Event()
        with options.open_channel() as channel:
            # No stub is generated, because one would copy every chunk in and out of a protobuf message.
            connect: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
            call = connect(stream.outgoing())
            if options.hours:
                args = idle, call.cancel, over
                threading.Thread(target=self._watch_hours, args=args, daemon=True).start()
            try:
                for data in call if options.certs or options.insecure else self._of_own_user(call):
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
        if not first or is_own_server(self._options.first_hop.port):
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
                "this client works for no other. Run both as one user, give both certificates, or add "
                "--insecure (insecure=True in Python) if you trust every user of this machine."
            ) from None
        finally:
            timer.cancel()

    def _on_welcome(self, welcome: Welcome, idle: bool) -> None:
        self._on_study(welcome.study)
        self.connected, self.online = True, not idle
        self._unknown_ids = self._ignored_proxy = self._proxy_trouble = None
        state = "Idle outside the online hours" if idle else "Connected"
        route = f", through the proxy at {self._proxy.address}" if self._proxy else ""
        self._log_status(
            f"{state}: client {listing(self._options.clients)} of the server at {self._server}{route}."
        )
        if welcome.release not in ("", release()):
            log.warning(
                "The server runs %s, and this client %s. They share a protocol, but may not train alike.",
                describe_release(welcome.release),
                release(),
            )

    def _report_rpc_error(self, error: grpc.RpcError) -> None:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise InputError(f"What listens at {self._server} is not a Fedtide server. Check the address.")
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in str(error.details()):
            raise FedtideError(
                f"A message's records are over the limit of {limits.FRAME_BYTES:,} bytes. "
                "Send large values as arrays."
            )
        if error.code() == grpc.StatusCode.UNAVAILABLE and not (self.connected or self._options.tunnel):
            self._proxy_trouble = check_handshake(self._options)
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
