"""Training messages in about a sixth of their bytes. Both codes are unbiased, and neither keeps any state.

A model is rounded at random to 255 levels between the least and the greatest value of each short block.
An update is rounded at random to multiples of half its root mean square, or finer in a block of much smaller
values, and then Huffman-coded to about three bits a value. A value that is far larger than most of its block
does not count toward the block's scale, so it cannot swamp its neighbours. It travels exactly if need be.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median_low
from typing import Any, NamedTuple

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from numpy.typing import NDArray
from torch import Tensor

from fedtide_proto.errors import MalformedError
from fedtide_proto.messages import training
from fedtide_proto.messages.training import DeferredUpdate, LocalWork, NativeFormat, Update
from fedtide_proto.model_layout import Layout, ModelState
from fedtide_proto.randomness import generator

BLOCK = 256
SHORTEST_BLOCK = 8
"""Fewer values travel exactly. They have no typical size, and their scale would cost about as much."""
OUTLIER_RATIO = 16
"""Times the block's median magnitude. For normally distributed values, that is 11 standard deviations."""
COARSEST_STEP = 2
"""Times the block's root mean square. The rounding then has less variance than the block's own values."""
_PIECE = 2**20
"""Values that are worked on at once, which bounds the temporary memory."""
_LEVELS = 254
_EXACT = 255
"""The code of a value that is listed exactly."""
_ZERO = 127
"""The code of 0 in an update."""

Vector = NDArray[Any]


class _Piece(NamedTuple):
    """A run of blocks, and the run of values that it covers."""

    blocks: slice
    values: slice
    lengths: Vector

    def spread(self, each_block: Vector) -> Vector:
        return each_block.repeat(self.lengths)

    def reduce(self, function: np.ufunc, values: Vector) -> Vector:
        return np.asarray(function.reduceat(values, np.cumsum(self.lengths) - self.lengths))

    def ordinary(self, values: Vector) -> Vector:
        """Which values set the scale of their block. Zeros do not count toward its median."""
        magnitudes, rows = np.abs(values), np.zeros((len(self.lengths), BLOCK), values.dtype)
        rows[np.arange(BLOCK) < self.lengths[:, None]] = magnitudes
        rows.sort()
        medians = rows[np.arange(len(rows)), BLOCK - 1 - np.count_nonzero(rows, axis=1) // 2]
        limits = np.where(self.lengths < SHORTEST_BLOCK, -1, medians)
        return np.asarray(magnitudes / OUTLIER_RATIO <= self.spread(limits))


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
        levels, lows, steps, exact = (
            training.to_tensor(arrays[name]).numpy() for name in ("levels", "lows", "steps", "exact")
        )
        parameters = np.empty(self._size, lows.dtype)
        for piece in self._pieces():
            step, low = piece.spread(steps[piece.blocks]), piece.spread(lows[piece.blocks])
            parameters[piece.values] = levels[piece.values] * step + low
        parameters[levels == _EXACT] = exact
        return ModelState(torch.from_numpy(parameters), *self.read_buffers(arrays))

    def write_update(self, update: Update, round: int, client: str) -> RecordDict:
        reply = super().write_update(update, round, client)
        if math.isfinite(update.norm):  # Otherwise it is for the server to reject.
            coded = self._encode(update.delta.numpy(), generator(self._seed, "upload", round, client))
            buffers = _buffers(ModelState(update.delta, update.float_buffers, update.int_buffers))
            reply["arrays"] = training.write_tensors(coded | buffers)
        return reply

    def read_update(self, reply: RecordDict, sent: ArrayRecord) -> Update:
        arrays = reply.get("arrays")
        if not (isinstance(arrays, ArrayRecord) and "codes" in arrays):
            return super().read_update(reply, sent)
        rest = *self.read_buffers(arrays), *training.read_report(reply)
        decode = partial(self._decode, arrays)
        # A large update stays compressed until it is used.
        return Update(decode(), *rest) if self._size <= _PIECE else DeferredUpdate(decode, *rest)

    def _round_model(self, parameters: Vector, random: np.random.Generator) -> dict[str, Tensor]:
        levels = np.empty(self._size, np.uint8)
        lows, steps = np.empty((2, len(self._starts)), parameters.dtype)
        for piece in self._pieces():
            values = parameters[piece.values]
            ordinary = piece.ordinary(values)
            kept = np.where(ordinary, values, np.nan)
            low, high = (np.nan_to_num(piece.reduce(extreme, kept)) for extreme in (np.fmin, np.fmax))
            step = high / _LEVELS - low / _LEVELS
            scaled = (kept - piece.spread(low)) / piece.spread(np.where(step, step, 1))
            rounded = (scaled + random.random(len(values), np.float32)).clip(0, _LEVELS)
            levels[piece.values] = np.where(ordinary, rounded, _EXACT)
            lows[piece.blocks], steps[piece.blocks] = low, step
        vectors = {"levels": levels, "lows": lows, "steps": steps, "exact": parameters[levels == _EXACT]}
        return {name: torch.from_numpy(vector) for name, vector in vectors.items()}

    def _update_steps(self, delta: Vector) -> Tensor:
        """For each block. Large blocks are to the others what large values are within a block."""
        scales = np.empty(len(self._starts))
        for piece in self._pieces():
            values = delta[piece.values]
            squares = np.square(np.where(piece.ordinary(values), values, 0), dtype=np.float64)
            scales[piece.blocks] = np.sqrt(piece.reduce(np.add, squares) / piece.lengths)
        ordinary = scales <= OUTLIER_RATIO * median_low(scales[scales > 0].tolist() or [0])
        overall = math.sqrt(np.average(scales[ordinary] ** 2, weights=self._lengths[ordinary]))
        return torch.from_numpy(np.minimum(COARSEST_STEP * scales, overall / 2)).bfloat16()

    def _encode(self, delta: Vector, random: np.random.Generator) -> dict[str, Tensor]:
        coder, parts, exact = zlib.compressobj(1, strategy=zlib.Z_HUFFMAN_ONLY), [], []
        steps = self._update_steps(delta)
        for piece in self._pieces():
            values = delta[piece.values]
            with np.errstate(all="ignore"):  # Where the step is 0, only 0 has a code.
                scaled = np.where(values, values / piece.spread(steps[piece.blocks].float().numpy()), 0)
            rounded = np.floor(scaled + random.random(len(values), np.float32))
            fits = np.abs(rounded) <= _ZERO
            exact.append(values[~fits])
            parts.append(coder.compress(np.where(fits, rounded + _ZERO, _EXACT).astype(np.uint8).data))
        codes = np.frombuffer(bytearray().join([*parts, coder.flush()]), np.uint8)
        return {
            "codes": torch.from_numpy(codes),
            "steps": steps,
            "exact": torch.from_numpy(np.concatenate(exact)),
        }

    def _decode(self, arrays: ArrayRecord) -> Tensor:
        """Decode an update. Whatever the codes are, decompression stops just after the model's size."""
        try:
            codes, steps, exact = (training.to_tensor(arrays[name]) for name in ("codes", "steps", "exact"))
            decoder = zlib.decompressobj()
            rounded = np.frombuffer(decoder.decompress(codes.numpy().data, self._size + 1), np.uint8)
            escapes = np.flatnonzero(rounded == _EXACT)
            shapes = rounded.shape, steps.shape, exact.shape
            if not decoder.eof or shapes != ((self._size,), self._starts.shape, escapes.shape):
                raise ValueError("it has the wrong length")
            delta = torch.empty(self._size, dtype=self._dtype)
            delta.numpy()[:] = rounded
            delta -= _ZERO
            for piece in self._pieces():
                delta[piece.values] *= torch.from_numpy(piece.spread(steps[piece.blocks].float().numpy()))
            delta[escapes] = exact.to(self._dtype)
        except (KeyError, RuntimeError, TypeError, ValueError, zlib.error) as error:
            raise MalformedError(f"its compressed update cannot be decoded: {error!s:.100}") from None
        return delta

    def _pieces(self) -> Iterator[_Piece]:
        for first in range(0, len(self._starts), _PIECE // BLOCK):
            blocks = slice(first, first + _PIECE // BLOCK)
            lengths = self._lengths[blocks]
            yield _Piece(blocks, slice(self._starts[first], self._starts[first] + lengths.sum()), lengths)


def _buffers(model: ModelState) -> dict[str, Tensor]:
    return {
        role: vector for role, vector in model._asdict().items() if role != "parameters" and vector.numel()
    }
