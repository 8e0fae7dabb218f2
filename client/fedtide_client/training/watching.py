"""Watches the torch calls that a model or a loss makes."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode


def uncompiled() -> AbstractContextManager[Any]:
    """A context in which `torch.compile` does nothing. It would compile anew for each size of a sample."""
    # The compiler takes seconds to import, and nothing is compiled until it has been.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class Watcher(TorchFunctionMode):
    """A context that passes each call to `__torch_function__`, also those of a compiled model."""

    def __enter__(self) -> Self:
        self._uncompiled = uncompiled()
        self._uncompiled.__enter__()
        TorchFunctionMode.__enter__(self)
        return self

    def __exit__(self, *error: Any) -> None:
        TorchFunctionMode.__exit__(self, *error)
        self._uncompiled.__exit__(*error)
