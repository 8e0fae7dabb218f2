"""A convolution by the Fourier transform, written as real matrix products.

For kernels of 5×5 and more it takes a few times fewer operations than the direct one. Tensors are laid out
as (row, column, batch, channel), so that each transform is one product with a fixed matrix.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]

MOST_VALUES = 2**23
"""Larger spectra would leave the cache, and take far more memory than the direct convolution does."""


class _Transform(NamedTuple):
    """Takes an image to (frequency, real and imaginary part × batch, channel). `back` is its transpose."""

    rows: Tensor
    columns: Tensor

    def forth(self, images: Tensor) -> Tensor:
        batch, channels, height, width = images.shape
        halves = self.rows @ images.permute(2, 3, 0, 1).reshape(height, -1)
        halves = halves.view(-1, 2 * width, batch * channels)
        return self.columns.expand(len(halves), -1, -1).bmm(halves).view(-1, 2 * batch, channels)

    def back(self, spectrum: Tensor) -> Tensor:
        batch, channels, count = spectrum.shape[1] // 2, spectrum.shape[2], len(self.rows) // 2
        halves = self.columns.T.expand(count, -1, -1).bmm(spectrum.view(count, -1, batch * channels))
        images = self.rows.T @ halves.view(2 * count, -1)
        return images.view(len(images), -1, batch, channels).permute(2, 3, 0, 1)


def saving(images: torch.Size, kernel: torch.Size, padding: Pair) -> float:
    """How many times fewer multiplications it takes than the direct convolution, or 0 where it never pays."""
    (batch, inputs, height, width), (outputs, _, *side) = images, kernel
    rows, columns = height + padding[0], width + padding[1]
    places, taps = (rows + padding[0] - side[0] + 1) * (columns + padding[1] - side[1] + 1), side[0] * side[1]
    if taps <= 9 or (rows + 2) * columns * (inputs * outputs + batch * (inputs + outputs)) > MOST_VALUES:
        return 0.0
    transforms = 2 * batch * (inputs + outputs) * width * (height / columns + 2)
    mixing = inputs * outputs * (2 * taps + 6 * batch)
    return 3 * batch * inputs * outputs * places * taps / ((rows + 2) * columns * (transforms + mixing))


class Convolution(torch.autograd.Function):
    """`conv2d` with no stride, dilation, groups or bias. The result is channels-last."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, padding: Pair) -> Tensor:
        into, out_of, taps = context.plan = _plan(images.shape[2:], weight.shape[2:], padding)
        spectrum = into.forth(images)
        kernel = taps @ weight.reshape(-1, taps.shape[1]).T
        real, imaginary = kernel.view(2, -1, *weight.shape[:2])
        context.save_for_backward(spectrum, real, imaginary)
        context.shape = weight.shape
        mixed = spectrum.bmm(real.mT).baddbmm_(_times_i(spectrum), imaginary.mT)
        return out_of.back(mixed).clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError("This convolution has no second derivative.")
        (into, out_of, taps), (spectrum, real, imaginary) = context.plan, context.saved_tensors
        mixed = out_of.forth(gradient)
        turned, of_images, of_weight = _times_i(mixed), None, None
        if context.needs_input_grad[0]:
            of_images = into.back(mixed.bmm(real).baddbmm_(turned, imaginary, alpha=-1))
            of_images = of_images.contiguous(memory_format=torch.channels_last)
        if context.needs_input_grad[1]:
            kernel = real.new_empty(2, *real.shape)
            torch.bmm(mixed.mT, spectrum, out=kernel[0])
            kernel[1].baddbmm_(turned.mT, spectrum, beta=0, alpha=-1)
            of_weight = (kernel.view(len(taps), -1).T @ taps).view(context.shape)
        return of_images, of_weight, None


def _times_i(spectrum: Tensor) -> Tensor:
    real, imaginary = spectrum.chunk(2, 1)
    return torch.cat([-imaginary, real], 1)


@lru_cache(maxsize=32)
def _plan(size: Pair, kernel: Pair, padding: Pair) -> tuple[_Transform, _Transform, Tensor]:
    """The transforms of the images and of the result, and the matrix that transforms the kernel."""
    # Both borders share one padding, since the transform wraps around.
    height, width = size[0] + padding[0], size[1] + padding[1]
    half = height // 2 + 1

    def waves(frequencies: int, length: int, places: int, first: int = 0) -> Tensor:
        turns = torch.arange(frequencies).outer(torch.arange(places, dtype=torch.float64) + first) / length
        return torch.exp(-2j * torch.pi * turns)

    def transform(rows: Tensor, columns: Tensor) -> _Transform:
        pairs = [torch.cat([columns.real, -columns.imag], 1), torch.cat([columns.imag, columns.real], 1)]
        parts = [rows.real, rows.imag], pairs
        return _Transform(*(torch.stack(part, 1).flatten(0, 1).float() for part in parts))

    into = transform(waves(half, height, size[0]), waves(width, width, size[1]))
    result = [side + 2 * pad - taps + 1 for side, pad, taps in zip(size, padding, kernel, strict=True)]
    # A row of the half spectrum also stands for its mirror image, unless it is its own.
    counts = 1 + (2 * torch.arange(half) % height > 0).double()
    rows = waves(half, height, result[0]) * counts[:, None] / (height * width)
    out_of = transform(rows, waves(width, width, result[1]))
    shifted = waves(half, height, kernel[0], -padding[0]), waves(width, width, kernel[1], -padding[1])
    taps = torch.kron(*shifted)
    return into, out_of, torch.cat([taps.real, -taps.imag]).float()
