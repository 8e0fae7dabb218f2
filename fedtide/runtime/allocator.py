"""Memory settings for the `fedtide` command. A program that imports Fedtide keeps its own."""

import ctypes
import gc
import os
import platform
from importlib import import_module

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # From glibc's malloc.h.


def reuse_memory() -> None:
    """Keep freed memory, as fresh pages for each copy of a model can cost more than sending it.

    Call it before torch is imported.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    _set(_MMAP_THRESHOLD, 32 * 2**20)
    _set(_TRIM_THRESHOLD, 128 * 2**20)


def expect_large_blocks() -> None:
    """Have glibc keep freed memory as `reuse_memory` does, but by its own rule and with no setting.

    It maps fresh pages for every block that is larger than any it has freed, up to 32 MB.
    """
    import numpy as np

    np.empty(31 * 2**20, np.uint8)


def release_memory() -> None:
    """Give freed memory back, for a process that is about to wait."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """For a server. Each of gRPC's threads would otherwise keep as much as it has ever had in use."""
    _set(_ARENA_MAX, 1)


def preload(*modules: str) -> None:
    """Import modules, and keep the garbage collector away from the many objects that they make.

    It would visit them all during the import, again at exit, and in a forked child copy their pages.
    """
    gc.disable()
    for module in modules:
        import_module(module)
    gc.freeze()
    gc.enable()


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
