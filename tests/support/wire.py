"""Certificates, and bare streams to a server for saying what no real client would."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc

from fedtide.certs.groups import ClientGroup
from fedtide.certs.store import Store
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Frame, Hello
from fedtide_proto.wire.tls import Identity


def make_certs(root, *groups, server_days=365, client_days=365):
    """Each group is the ids of one certificate, such as "0" or "1,2"."""
    with Store.open(root, create=True) as store:
        store.issue_server([], server_days)
        store.add([ClientGroup(group, group.split(",")) for group in groups], client_days)
    return root


def channel(address, certs=None):
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    if certs is None:
        return grpc.insecure_channel(str(address), options)
    identity = certs if isinstance(certs, Identity) else Identity.load(certs, "client")
    return grpc.secure_channel(str(address), grpc.ssl_channel_credentials(*identity.pems()), options)


def hello(*ids, **fields):
    return Frame(hello=Hello(**{"version": limits.VERSION, "clients": ids, **fields}))


class BareStream:
    def __init__(self, channel, **options):
        self._outbox = SimpleQueue()
        connect = channel.stream_stream("/fedtide.v1.Fleet/Connect", response_deserializer=Frame.FromString)
        self.call = connect(iter(self._outbox.get, None), timeout=120, **options)

    def send(self, frame):
        self._outbox.put(frame if isinstance(frame, bytes) else frame.SerializeToString())
        return self

    def receive(self):
        return next(self.call)

    def close(self):
        self.call.cancel()
        self._outbox.put(None)


@contextmanager
def stream(address, certs=None, **options):
    with channel(address, certs) as line:
        bare = BareStream(line, **options)
        try:
            yield bare
        finally:
            bare.close()
