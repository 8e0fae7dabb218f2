"""Refuses a run that cannot fit in memory, before it has begun."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil
from torch import Tensor, nn

from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.algorithm import Algorithm

BASE_BYTES = 0.4e9
"""Python and its libraries."""
SERVER_COPIES = 10
"""Copies of the trained tensors: four for the model and its average in float64, the rest for a round."""
_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_module(model: nn.Module) -> None:
    """The part of the estimate that is known as soon as the model is built."""
    sizes = [
        (p.requires_grad, p.numel(), p.element_size())
        for p in model.parameters()
        if not nn.parameter.is_lazy(p)
    ]
    trained = sum(count * max(4, width) for trains, count, width in sizes if trains)
    frozen = sum(count * width for trains, count, width in sizes if not trains)
    needed = _estimate(trained, frozen)
    if needed > (limit := _memory_limit()):
        raise InputError(
            f"This run needs {needed / 1e9:.1f} GB of memory before the strategy's own is counted, and this "
            f"process may use {limit / 1e9:.1f} GB. The server holds up to {SERVER_COPIES} copies of the "
            f"{trained / 1e6:,.0f} MB that training changes. Train fewer parameters, as LoRA does, or use a "
            "larger machine."
        )


def check_run(
    algorithm: Algorithm, model: ModelState, frozen: Mapping[str, Tensor], *, simulated: bool
) -> None:
    """The whole estimate, with the strategy's copies."""
    recipe, members = algorithm.recipe, algorithm.clients - algorithm.excluded
    strategy = recipe.vectors(members) + recipe.working_vectors(members, algorithm.per_round)
    cohort = algorithm.per_round + algorithm.over_select if simulated else 0
    trained = sum(vector.nbytes for vector in model)
    needed = _estimate(trained, sum(tensor.nbytes for tensor in frozen.values()), strategy + cohort)
    if needed <= (limit := _memory_limit()):
        return
    copies = [f"{SERVER_COPIES} for the server"]
    if strategy:
        remedy = (
            "lower server.memory_budget_gb, or use fedavg"
            if recipe.remembers_clients
            else "fedavg needs none"
        )
        copies.append(f"{strategy} for the strategy ({remedy})")
    if cohort:
        copies.append(f"{cohort} for the simulated cohort (lower clients.per_round)")
    raise InputError(
        f"This run needs about {needed / 1e9:.1f} GB of memory, and this process may use "
        f"{limit / 1e9:.1f} GB. It holds copies of the {trained / 1e6:,.0f} MB that training changes: "
        f"{', '.join(copies)}. You can also train fewer parameters, as LoRA does, or use a larger machine."
    )


def free_bytes() -> float:
    """What further processes may take."""
    return float(min(psutil.virtual_memory().available, _memory_limit() - peak_bytes()))


def peak_bytes() -> int:
    """The most that this process has held or, on a system that does not say, what it holds."""
    with suppress(OSError):
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return int(psutil.Process().memory_info().rss)


def _estimate(trained: int, frozen: int, further_copies: int = 0) -> float:
    """The bytes that a run needs, from those of its trained and its frozen tensors."""
    return BASE_BYTES + (SERVER_COPIES + further_copies) * trained + 2 * frozen


def _memory_limit() -> float:
    limits: list[int] = [psutil.virtual_memory().total]
    if hasattr(own := psutil.Process(), "rlimit"):
        limits.append(own.rlimit(psutil.RLIMIT_DATA)[0])
        if (addresses := own.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            # `ulimit -v` also counts what libraries and threads have reserved but not touched.
            memory = own.memory_info()
            limits.append(max(1, addresses - (memory.vms - memory.rss)))
    for name in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)
