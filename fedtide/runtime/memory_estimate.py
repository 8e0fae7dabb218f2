"""Refuses a run that cannot fit in memory, before it has begun."""

import os
import resource
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torch import Tensor, nn

from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState
from fedtide_strategies.algorithm import Algorithm

BASE_BYTES = 0.4e9
"""Python and its libraries."""
SERVER_COPIES = 10
"""Of what training changes: four for the model and its average in float64, the rest for a round's work."""
_LIMIT_FILES = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def check_run(
    algorithm: Algorithm, model: ModelState, frozen: Mapping[str, Tensor], *, simulated: bool
) -> None:
    recipe, members = algorithm.recipe, algorithm.clients - algorithm.excluded
    copies = recipe.vectors(members) + recipe.working_vectors(members, algorithm.per_round)
    cause = "the strategy"
    if recipe.remembers_clients:
        cause += ", whose memory server.memory_budget_gb limits"
    if simulated:
        copies, cause = copies + algorithm.per_round, f"the cohort's updates and {cause}"
    trained = sum(vector.nbytes for vector in model)
    _check(trained, sum(tensor.nbytes for tensor in frozen.values()), copies, cause)


def _check(trained: float, frozen: float, further_copies: float, cause: str = "") -> None:
    """`trained` and `frozen` are bytes. `cause` says what the further copies are for."""
    needed = BASE_BYTES + (SERVER_COPIES + further_copies) * trained + 2 * frozen
    if needed > (limit := _memory_limit()):
        more = f", and {further_copies:.0f} more for {cause}" if further_copies else ""
        raise InputError(
            f"This run needs about {needed / 1e9:.1f} GB of memory, and this process may use "
            f"{limit / 1e9:.1f} GB. The server holds up to {SERVER_COPIES} copies of the "
            f"{trained / 1e6:,.0f} MB that training changes{more}. Train fewer parameters, as LoRA does, "
            "or use a larger machine."
        )


def check_module(model: nn.Module) -> None:
    """The part of the estimate that is known as soon as the model is built."""
    sizes = [
        (p.requires_grad, p.numel(), p.element_size())
        for p in model.parameters()
        if not nn.parameter.is_lazy(p)
    ]
    trained = sum(count * max(4, width) for trains, count, width in sizes if trains)
    _check(trained, sum(count * width for trains, count, width in sizes if not trains), 0)


def _memory_limit() -> float:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for name in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limit for limit in limits if limit > 0)
