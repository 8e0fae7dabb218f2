"""Flower messages as a run of frames, and back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from flwr.app import Array, Message
from google.protobuf.message import DecodeError

from fedtide_proto import flower_internals
from fedtide_proto.errors import MalformedError
from fedtide_proto.flower_internals import RAW, Spooled
from fedtide_proto.wire import limits
from fedtide_proto.wire.fleet_pb2 import Batch, Frame
from fedtide_proto.wire.serialization import read_message, write_message

_CHUNK_TAG = Frame.CHUNKS_FIELD_NUMBER << 3 | 2


def pack(messages: Iterable[Message], held_seconds: float = 0.0) -> Iterator[bytes]:
    """The encoded frames of one batch, made as they are needed. An Array that messages share goes once."""
    frame = Frame()
    arrays: list[Array] = []
    positions: dict[object, int] = {}

    def index_of(array: Array) -> int:
        # An ArrayRecord copies the Arrays that it is given, but not their bytes.
        key = id(array.data), array.dtype, tuple(array.shape), array.stype
        if key not in positions:
            positions[key] = len(arrays)
            arrays.append(array)
            frame.batch.tensors.add(
                dtype=array.dtype, shape=array.shape, stype=array.stype, size=len(array.data)
            )
        return positions[key]

    for message in messages:
        write_message(frame.batch.messages.add(held_seconds=held_seconds), message, index_of)

    if arrays:
        frame.batch.padding = bytes(8)
        start = frame.ByteSize() + len(_chunk_head(min(len(arrays[0].data), limits.CHUNK_BYTES)))
        frame.batch.padding = bytes(8 - start % 8)

    # The chunks field is written by hand, because protobuf would copy each chunk three times.
    pieces: list[bytes | memoryview] = [frame.SerializeToString()]
    filled = 0
    for array in arrays:
        for start in range(0, len(array.data), limits.CHUNK_BYTES):
            chunk = memoryview(array.data)[start : start + limits.CHUNK_BYTES]
            if filled + len(chunk) > limits.CHUNK_BYTES:
                yield b"".join(pieces)
                pieces, filled = [], 0
            pieces += _chunk_head(len(chunk)), chunk
            filled += len(chunk)
    yield b"".join(pieces)


def read_frame(data: bytes, most_header_bytes: int = limits.HEADER_BYTES) -> tuple[Frame, list[memoryview]]:
    """A frame without its chunks, and views of those. The rest is parsed only if it is small enough."""
    # Protobuf writes fields in order of number, so at most one comes before the chunks.
    position = head = _field(data, 0)[1] if data and data[0] != _CHUNK_TAG else 0
    chunks: list[memoryview] = []
    while position < len(data) and data[position] == _CHUNK_TAG:
        if len(chunks) == limits.TENSORS:
            raise MalformedError(f"a frame has over {limits.TENSORS:,} chunks")
        start, position = _field(data, position)
        chunks.append(memoryview(data)[start:position])
    if (header_bytes := head + len(data) - position) > most_header_bytes:
        raise MalformedError(
            f"{header_bytes:,} bytes beside a frame's tensors are over the limit of {most_header_bytes:,}"
        )
    try:
        frame = Frame.FromString(data[:head] + data[position:])
    except DecodeError:
        raise MalformedError("a frame is damaged") from None
    return frame, [*chunks, *(memoryview(chunk) for chunk in frame.chunks)]


def _chunk_head(length: int) -> bytes:
    head = [_CHUNK_TAG]
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*head, length])


def _field(data: bytes, start: int) -> tuple[int, int]:
    """Where a field's content starts and ends. It follows a one-byte tag and its length as a varint."""
    length = 0
    for place, byte in enumerate(data[start + 1 : start + 6]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            if data[start] & 0x87 == 2 and (end := start + place + 2 + length) <= len(data):
                return end - length, end
            break
    raise MalformedError("a frame is damaged")


class Unpacker:
    """Reassembles one batch. Limits are checked first, and memory is taken only as bytes arrive."""

    def __init__(
        self,
        batch: Batch,
        most_bytes: int,
        *,
        keep: bool = True,
        spool: Callable[[int], Spooled | None] | None = None,
        setting: str = "",
    ) -> None:
        """With `keep` false the bytes are checked and thrown away. `setting` names `most_bytes`.

        `spool` gives the place for a tensor of a given size, or None if it may stay in memory.
        """
        if len(batch.tensors) > limits.TENSORS:
            raise MalformedError(f"{len(batch.tensors):,} tensors are over the limit of {limits.TENSORS:,}")
        if any(len(tensor.shape) > limits.DIMENSIONS for tensor in batch.tensors):
            raise MalformedError(f"a tensor has over {limits.DIMENSIONS} dimensions")
        self._sizes = [tensor.size for tensor in batch.tensors]
        if sum(self._sizes) > most_bytes:
            raise MalformedError(
                f"{sum(self._sizes):,} bytes of tensors are over the limit of {most_bytes:,}"
                + (f" ({setting})" if setting else "")
            )
        self.batch = batch if keep else Batch()
        self.keep = keep
        self._spool = spool
        self._data: list[bytes | memoryview | Spooled] = [b""] * len(self._sizes)
        self._unfinished = deque(index for index, size in enumerate(self._sizes) if size)
        self._received = 0

    @property
    def complete(self) -> bool:
        return not self._unfinished

    def feed(self, chunks: Sequence[memoryview]) -> None:
        for chunk in chunks:
            size = self._sizes[self._unfinished[0]] if self._unfinished else 0
            # Fixing each chunk's length also fixes how many there can be.
            if not chunk or len(chunk) != min(size - self._received, limits.CHUNK_BYTES):
                raise MalformedError(f"a chunk of {len(chunk):,} bytes does not fit the batch's tensors")
            if self.keep:
                self._store(self._unfinished[0], chunk)
            self._received += len(chunk)
            if self._received == size:
                self._unfinished.popleft()
                self._received = 0

    def messages(self) -> list[Message]:
        arrays = [
            # Other people's code gets the `bytes` that Flower promises it.
            flower_internals.array(
                t.dtype,
                tuple(t.shape),
                t.stype,
                data if t.stype == RAW or isinstance(data, Spooled) else bytes(data),
            )
            for t, data in zip(self.batch.tensors, self._data, strict=True)
        ]
        return [read_message(wire, arrays) for wire in self.batch.messages]

    def _store(self, index: int, chunk: memoryview) -> None:
        if self._spool and not self._received and self.batch.tensors[index].stype == RAW:
            self._data[index] = self._spool(self._sizes[index]) or b""
        if isinstance(data := self._data[index], Spooled):
            data.write(self._received, chunk)
            return
        if len(chunk) == self._sizes[index]:
            aligned = np.frombuffer(chunk, np.uint8).__array_interface__["data"][0] % 8 == 0
            self._data[index] = chunk if aligned else bytes(chunk)
            return
        if not self._received:
            # The system gives it pages only as they are written to, and large ones, which are faster.
            self._data[index] = data = np.empty(self._sizes[index], np.uint8).data
        memoryview(data)[self._received : self._received + len(chunk)] = chunk
