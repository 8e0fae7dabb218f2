"""Flower messages as a run of frames, and back."""

import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Array, Message
from google.protobuf.message import DecodeError

from fedtide_proto import limits
from fedtide_proto.errors import MalformedError
from fedtide_proto.fleet_pb2 import Frame, Parcel
from fedtide_proto.letters import read_letter, write_letter

_CHUNK_TAG = Frame.CHUNKS_FIELD_NUMBER << 3 | 2


def pack(messages: Iterable[Message], held_seconds: float = 0.0) -> Iterator[Frame]:
    """The frames of one parcel, made as they are needed. An Array that messages share goes once."""
    frame = Frame()
    arrays: list[Array] = []
    positions: dict[object, int] = {}

    def index_of(array: Array) -> int:
        # An ArrayRecord copies the Arrays that it is given, but not their bytes.
        key = id(array.data), array.dtype, tuple(array.shape), array.stype
        if key not in positions:
            positions[key] = len(arrays)
            arrays.append(array)
            frame.parcel.tensors.add(
                dtype=array.dtype, shape=array.shape, stype=array.stype, size=len(array.data)
            )
        return positions[key]

    for message in messages:
        write_letter(frame.parcel.letters.add(held_seconds=held_seconds), message, index_of)

    filled = 0
    for array in arrays:
        for start in range(0, len(array.data), limits.CHUNK_BYTES):
            chunk = array.data[start : start + limits.CHUNK_BYTES]
            if filled + len(chunk) > limits.CHUNK_BYTES:
                yield frame
                frame, filled = Frame(), 0
            frame.chunks.append(chunk)
            filled += len(chunk)
    yield frame


def read_frame(data: bytes, most_letter_bytes: int = limits.LETTER_BYTES) -> Frame:
    """Parse a frame from a client, once a look at its outline has shown that this is affordable."""
    end, chunks, letter_bytes = len(data), 0, len(data)
    # Protobuf writes fields in order of number, so at most one comes before the chunks.
    position = _field_end(data, 0) if data and data[0] != _CHUNK_TAG else 0
    while position < end and data[position] == _CHUNK_TAG:
        if (chunks := chunks + 1) > limits.TENSORS:
            raise MalformedError(f"a frame has over {limits.TENSORS:,} chunks")
        start, position = position, _field_end(data, position)
        letter_bytes -= position - start
    if letter_bytes > most_letter_bytes:
        raise MalformedError(
            f"{letter_bytes:,} bytes beside a frame's tensors are over the limit of {most_letter_bytes:,}"
        )
    try:
        return Frame.FromString(data)
    except DecodeError:
        raise MalformedError("a frame is damaged") from None


def _field_end(data: bytes, start: int) -> int:
    """Every field of a Frame is a one-byte tag, a length as a varint, and that many bytes."""
    length = 0
    for place, byte in enumerate(data[start + 1 : start + 6]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            if data[start] & 0x87 == 2 and (end := start + place + 2 + length) <= len(data):
                return end
            break
    raise MalformedError("a frame is damaged")


class Unpacker:
    """Reassembles one parcel. Limits are checked first, and memory is taken only as bytes arrive."""

    def __init__(self, parcel: Parcel, most_bytes: int, *, keep: bool = True) -> None:
        """With `keep` false the bytes are checked and thrown away."""
        if len(parcel.tensors) > limits.TENSORS:
            raise MalformedError(f"{len(parcel.tensors):,} tensors are over the limit of {limits.TENSORS:,}")
        if any(len(tensor.shape) > limits.DIMENSIONS for tensor in parcel.tensors):
            raise MalformedError(f"a tensor has over {limits.DIMENSIONS} dimensions")
        self._sizes = [tensor.size for tensor in parcel.tensors]
        if sum(self._sizes) > most_bytes:
            raise MalformedError(
                f"{sum(self._sizes):,} bytes of tensors are over the limit of {most_bytes:,}"
            )
        # A copy, because a reference would keep the first frame's chunks in memory.
        self.parcel = Parcel()
        if keep:
            self.parcel.CopyFrom(parcel)
        self.keep = keep
        self._data = [b""] * len(self._sizes)
        self._unfinished = deque(index for index, size in enumerate(self._sizes) if size)
        self._buffer = io.BytesIO()
        self._received = 0

    @property
    def complete(self) -> bool:
        return not self._unfinished

    def feed(self, chunks: Sequence[bytes]) -> None:
        for chunk in chunks:
            size = self._sizes[self._unfinished[0]] if self._unfinished else 0
            # Fixing each chunk's length also fixes how many there can be.
            if not chunk or len(chunk) != min(size - self._received, limits.CHUNK_BYTES):
                raise MalformedError(f"a chunk of {len(chunk):,} bytes does not fit the parcel's tensors")
            self._received += len(chunk)
            whole = len(chunk) == size
            if self.keep and not whole:
                self._buffer.write(chunk)
            if self._received == size:
                index = self._unfinished.popleft()
                if self.keep:
                    self._data[index] = chunk if whole else self._buffer.getvalue()
                self._buffer, self._received = io.BytesIO(), 0

    def messages(self) -> list[Message]:
        arrays = [
            Array(tensor.dtype, tuple(tensor.shape), tensor.stype, data)
            for tensor, data in zip(self.parcel.tensors, self._data, strict=True)
        ]
        return [read_letter(letter, arrays) for letter in self.parcel.letters]
