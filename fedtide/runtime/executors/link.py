"""Calls to a worker and its answers, in the wire's own encoding. Nothing that arrives is run as code."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from flwr.app import Array, RecordDict

from fedtide.runtime.executors import Reply, WorkerLostError
from fedtide_proto import flower_internals
from fedtide_proto.messages.setup import read_json, write_json
from fedtide_proto.messages.training import LocalReply, write_update
from fedtide_proto.wire.fleet_pb2 import Batch
from fedtide_proto.wire.serialization import read_message, write_message


class Link(ABC):
    """One end of a connection between the process that runs the loop and a worker."""

    def send(self, head: Mapping[str, Any], bodies: Sequence[Reply] = ()) -> None:
        """`head` is JSON. A tensor that several bodies share is sent once."""
        batch = Batch()
        tensors: dict[int, tuple[int, Any]] = {}

        def index_of(array: Array) -> int:
            if id(array.data) not in tensors:
                tensors[id(array.data)] = len(tensors), array.data
                batch.tensors.add(
                    dtype=array.dtype, shape=array.shape, stype=array.stype, size=len(array.data)
                )
            return tensors[id(array.data)][0]

        for body in (write_json(head), *bodies):
            if isinstance(body, LocalReply):
                body = RecordDict({**write_update(body.held), **body})
            message = flower_internals.rebuild(body, id="", reply_to="", node=0, type="query", group="")
            write_message(batch.messages.add(), message, index_of)
        header = batch.SerializeToString()
        for part in (len(header).to_bytes(8), header, *(data for _, data in tensors.values())):
            if len(part):
                self.write(memoryview(part))

    def receive(self) -> tuple[dict[str, Any], list[Any]]:
        batch = Batch.FromString(bytes(self.read(int.from_bytes(self.read(8)))))
        arrays = []
        for tensor in batch.tensors:
            data = self.read(tensor.size)
            own = data if tensor.stype == flower_internals.RAW else bytes(data)
            arrays.append(flower_internals.array(tensor.dtype, tuple(tensor.shape), tensor.stype, own))
        head, *messages = (read_message(wire, arrays) for wire in batch.messages)
        return read_json(head.content), [own.error if own.has_error() else own.content for own in messages]

    def read(self, size: int) -> memoryview:
        # Aligned as torch aligns its own tensors, since the bits of a sum can depend on that.
        data = torch.empty(size, dtype=torch.uint8, device="cpu").numpy().data
        if size:
            self._fill(data)
        return data

    @abstractmethod
    def write(self, data: memoryview) -> None:
        """It raises WorkerLostError if the other end has gone, as `read` does."""

    @abstractmethod
    def _fill(self, data: memoryview) -> None: ...


class SocketLink(Link):
    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        end.settimeout(None)
        with suppress(OSError):  # A worker can then hand over its replies while this process still trains.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)

    def write(self, data: memoryview) -> None:
        try:
            self._socket.sendall(data)
        except OSError:
            raise self._lost() from None

    def _fill(self, data: memoryview) -> None:
        while data:
            try:
                count = self._socket.recv_into(data)
            except OSError:
                count = 0
            if not count:
                raise self._lost()
            data = data[count:]

    def _lost(self) -> WorkerLostError:
        return WorkerLostError("The simulation has ended.")
