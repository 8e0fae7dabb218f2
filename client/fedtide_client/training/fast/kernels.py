"""Runs a model's own code on a CPU, with faster equivalents of its convolutions.

Which equivalent is used follows from the shapes alone, so that runs repeat.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fedtide_client.training.fast import fourier
from fedtide_client.training.fast.tracer import Untraceable

FOURIER_SAVING = 2.1
"""The transform's small products run at half the direct convolution's rate, so it must save more."""

_RESHAPES = {Tensor.view, Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten, Tensor.contiguous}
_NOISES = {torch.rand_like, torch.randn_like, torch.bernoulli, Tensor.bernoulli}
_BY_MEMORY = {
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "stride", "storage_offset"),
    *("storage", "untyped_storage", "data_ptr", "resize_", "resize_as_", "set_"),
    *("dropout", "dropout_", "native_dropout", "alpha_dropout", "alpha_dropout_", "rrelu", "rrelu_"),
    *("normal", "normal_", "uniform_", "bernoulli_", "random_", "randint_like", "poisson", "gumbel_softmax"),
    *("exponential_", "geometric_", "cauchy_", "log_normal_", "trunc_normal_"),
}
"""Calls that read a tensor's layout, or draw random numbers in its order, and have no replacement."""


class Kernels(TorchFunctionMode):
    """A context that raises if the results might differ by more than rounding. Use it for one batch."""

    def __init__(self) -> None:
        super().__init__()
        self._changed_layout = False
        self._refusal = ""
        self._reshaped: list[tuple[Tensor, int]] = []
        # A checkpoint would compute its part again outside this context, and so save other tensors.
        self._no_checkpoints = disable_saved_tensors_hooks("it checkpoints or offloads its activations")

    def __enter__(self) -> Self:
        self._no_checkpoints.__enter__()
        self._trains = torch.is_grad_enabled()
        TorchFunctionMode.__enter__(self)
        return self

    def __exit__(self, *error: Any) -> None:
        TorchFunctionMode.__exit__(self, *error)
        self._no_checkpoints.__exit__(*error)
        if not error[0] and self._refusal:  # The model has caught it.
            raise Untraceable(self._refusal)
        if not error[0] and any(tensor._version != version for tensor, version in self._reshaped):
            raise Untraceable("it writes to a tensor that is a view in one layout and a copy in another")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._changed_layout and func not in _REPLACED and getattr(func, "__name__", "") in _BY_MEMORY:
            self._refusal = f"its {func.__name__} depends on the layout of a convolution's result"
            raise Untraceable(self._refusal)
        if func not in _REPLACED or not args or type(args[0]) not in (Tensor, nn.Parameter):
            return func(*args, **kwargs)
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
            return func(*args, **kwargs)
        result = _REPLACED[func](self, func, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def convolve(self, func: Any, images: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        names = "weight", "bias", "stride", "padding", "dilation", "groups"
        given = dict(zip(names, args, strict=False)) | kwargs
        weight, bias, padding = given.pop("weight"), given.pop("bias", None), given.get("padding", 0)
        if images.ndim != 4 or not _are_plain(images, weight):
            return None
        self._changed_layout = True
        if padding == "same" and all(side % 2 for side in weight.shape[2:]):
            padding = [side // 2 for side in weight.shape[2:]]
        is_simple = all(
            given.get(name, 1) in (1, (1, 1), [1, 1]) for name in ("stride", "dilation", "groups")
        )
        if is_simple and self._trains and not isinstance(padding, str):
            pair = (padding, padding) if isinstance(padding, int) else (padding[0], padding[-1])
            if fourier.saving(images.shape, weight.shape, pair) > FOURIER_SAVING:
                convolve: Callable[..., Tensor] = fourier.Convolution.apply
                result = convolve(images, weight, pair)
                return result if bias is None else result.add_(bias[:, None, None])
        # oneDNN then needs no copy in a layout of its own, and pooling is several times faster.
        images, weight = (tensor.to(memory_format=torch.channels_last) for tensor in (images, weight))
        return torch.conv2d(images, weight, bias, **given)

    def reshape(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if not self._changed_layout or tensor.ndim < 3:
            return None
        if func is Tensor.view and not kwargs and not isinstance(args[0], torch.dtype):
            func = Tensor.reshape  # Unlike `view`, it takes any layout.
        # Whatever follows then has the layout that it would have had.
        is_changed = func is not Tensor.contiguous and tensor.is_contiguous(memory_format=torch.channels_last)
        result: Tensor = func(tensor.contiguous() if is_changed else tensor, *args, **kwargs)
        self._reshaped += [(tensor, tensor._version), (result, result._version)]
        return result

    def draw(self, func: Any, like: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        """Torch draws in the order of memory, so draw as if the layout had not changed."""
        if not self._changed_layout or like.ndim != 4 or like.is_contiguous():
            return None
        if self._trains and not torch.is_grad_enabled():
            raise Untraceable("it draws without gradients, and may do so again in the backward pass")
        if func in _NOISES:
            return func(like.contiguous(), *args, **kwargs)  # type: ignore[no-any-return]
        if not kwargs["training"]:
            return None
        mask = func(like.new_ones(like.shape), **kwargs)
        return like.mul_(mask) if kwargs["inplace"] else like * mask


_REPLACED: dict[Any, Callable[..., Any]] = {torch.conv2d: Kernels.convolve}
_REPLACED |= dict.fromkeys(_RESHAPES, Kernels.reshape)
_REPLACED |= dict.fromkeys((F.dropout, *_NOISES), Kernels.draw)


def _are_plain(*tensors: Tensor) -> bool:
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.layout, tensor.is_cpu, tensor.is_nested)
        == (torch.float32, torch.strided, True, False)
        for tensor in tensors
    )
