"""Training messages in about a sixth of their bytes. Both codes are unbiased, and neither keeps any state.

A model is rounded at random to 256 levels between the least and the greatest value of each short block.
An update is rounded at random to multiples of half its root mean square, and then Huffman-coded to about
three bits a value.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from torch import Tensor

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import DeferredUpdate, LocalWork, NativeFormat, Update
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.randomness import generator

BLOCK = 256
_PIECE = 2**20
"""Values that are worked on at once, which bounds the temporary memory."""
_ESCAPE = -128
"""The code of a value that is too large for a byte, and is listed exactly."""


class CompressedFormat(NativeFormat):
    """Evaluation, probes, buffers and control variates stay exact."""

    def __init__(self, layout: Layout, seed: int) -> None:
        super().__init__(layout)
        self._seed, self._dtype, self._size = seed, layout.dtype, layout.size("parameters")
        # No block spans two tensors, whose scales may differ widely.
        sizes = np.array([spec.size for spec in layout.having("parameters")])
        firsts = np.cumsum(sizes) - sizes
        self._starts = np.concatenate(
            [np.arange(first, first + size, BLOCK) for first, size in zip(firsts, sizes, strict=True)]
        )
        self._lengths = np.diff(self._starts, append=self._size)

    def train_requests(
        self, arrays: ArrayRecord, config: ConfigRecord, work: LocalWork, shifts: Sequence[Tensor | None]
    ) -> Iterator[RecordDict]:
        if shifts:
            model = self.read_model(arrays)
            rounded = self._round_model(
                model.parameters.numpy(), generator(self._seed, "download", work.round)
            )
            arrays = training.write_tensors(rounded | _buffers(model))
        return super().train_requests(arrays, config, work, shifts)

    def read_model(self, arrays: object) -> ModelState:
        if not (isinstance(arrays, ArrayRecord) and "levels" in arrays):
            return super().read_model(arrays)
        levels, lows, steps = (
            training.to_tensor(arrays[name]).numpy() for name in ("levels", "lows", "steps")
        )
        parameters = np.empty(self._size, lows.dtype)
        for blocks, values in self._pieces():
            lengths = self._lengths[blocks]
            parameters[values] = levels[values] * steps[blocks].repeat(lengths) + lows[blocks].repeat(lengths)
        return ModelState(torch.from_numpy(parameters), *self.read_buffers(arrays))

    def write_update(self, update: Update, round: int, client: str) -> RecordDict:
        reply, step = super().write_update(update, round, client), update.norm / math.sqrt(self._size) / 2
        if not 1e-30 < step < 1e30:  # Zero, or something for the server to reject.
            step = 1.0 if update.norm == 0 and not update.delta.any() else math.nan
        if not math.isnan(step):
            coded = _encode(update.delta.numpy(), step, generator(self._seed, "upload", round, client))
            buffers = _buffers(ModelState(update.delta, update.float_buffers, update.int_buffers))
            reply["arrays"] = training.write_tensors(coded | buffers)
        return reply

    def read_update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        arrays = reply.get("arrays")
        if not (isinstance(arrays, ArrayRecord) and "codes" in arrays):
            return super().read_update(reply, sent)
        rest = *self.read_buffers(arrays), *training.read_report(reply)
        decode = partial(_decode, arrays, self._size, self._dtype)
        # A large update stays compressed until it is used.
        return Update(decode(), *rest) if self._size <= _PIECE else DeferredUpdate(decode, *rest)

    def _round_model(self, parameters: np.ndarray, random: np.random.Generator) -> dict[str, Tensor]:
        lows = np.minimum.reduceat(parameters, self._starts)
        steps = np.maximum.reduceat(parameters, self._starts) / 255 - lows / 255
        levels = np.empty(self._size, np.uint8)
        for blocks, values in self._pieces():
            lengths = self._lengths[blocks]
            divisors = np.where(steps[blocks], steps[blocks], 1)
            scaled = (parameters[values] - lows[blocks].repeat(lengths)) / divisors.repeat(lengths)
            levels[values] = (scaled + random.random(len(scaled), np.float32)).clip(0, 255)
        return {
            "levels": torch.from_numpy(levels),
            "lows": torch.from_numpy(lows),
            "steps": torch.from_numpy(steps),
        }

    def _pieces(self) -> Iterator[tuple[slice, slice]]:
        """Runs of blocks, each with the run of values that it covers."""
        for first in range(0, len(self._starts), _PIECE // BLOCK):
            blocks = slice(first, first + _PIECE // BLOCK)
            yield blocks, slice(self._starts[first], self._starts[first] + self._lengths[blocks].sum())


def _buffers(model: ModelState) -> dict[str, Tensor]:
    return {
        role: vector for role, vector in model._asdict().items() if role != "parameters" and vector.numel()
    }


def _encode(delta: np.ndarray, step: float, random: np.random.Generator) -> dict[str, Tensor]:
    coder, parts, outliers = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY), [], []
    for start in range(0, len(delta), _PIECE):
        piece = delta[start : start + _PIECE]
        rounded = np.floor(piece / step + random.random(len(piece), np.float32))
        large = np.abs(rounded) > 127
        rounded[large] = _ESCAPE
        outliers.append(piece[large])
        parts.append(coder.compress(rounded.astype(np.int8).data))
    codes = np.frombuffer(bytearray().join([*parts, coder.flush()]), np.uint8)
    return {
        "codes": torch.from_numpy(codes),
        "step": torch.tensor([step], dtype=torch.float64),
        "outliers": torch.from_numpy(np.concatenate(outliers)),
    }


def _decode(arrays: ArrayRecord, size: int, dtype: torch.dtype) -> Tensor:
    """Decode an update. Whatever the codes are, decompression stops just after `size` bytes."""
    try:
        codes, step, outliers = (training.to_tensor(arrays[name]) for name in ("codes", "step", "outliers"))
        decoder = zlib.decompressobj()
        rounded = np.frombuffer(decoder.decompress(codes.numpy().data, size + 1), np.int8)
        escapes = np.flatnonzero(rounded == _ESCAPE)
        if len(rounded) != size or not decoder.eof or outliers.shape != escapes.shape:
            raise ValueError("it has the wrong length")
        delta = torch.empty(size, dtype=dtype)
        delta.numpy()[:] = rounded
        delta *= step.item()
        delta[escapes] = outliers.to(dtype)
    except (KeyError, RuntimeError, TypeError, ValueError, zlib.error) as error:
        raise MalformedError(f"its compressed update cannot be decoded: {error!s:.100}") from None
    return delta
