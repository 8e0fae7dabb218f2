"""Makes users' code repeatable although it draws from the global random generators."""

import random
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

CPU = torch.device("cpu")

# The global generators belong to the whole process, and evaluation runs in a thread beside training.
_lock = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of torch, NumPy and Python for a block, then restore them.

    It also makes `device` current, which is a setting of each thread.
    """
    gpus = torch.cuda.default_generators if device.type == "cuda" else ()  # A `device_map` may use any.
    generators = [torch.default_generator, *gpus]
    with _lock, torch.cuda.device(device) if gpus else nullcontext():
        mps_state = torch.mps.get_rng_state() if device.type == "mps" else None
        states = [generator.get_state() for generator in generators]
        numpy_state, python_state = np.random.get_state(), random.getstate()
        try:
            seed_all(seed, gpus)
            if mps_state is not None:
                torch.mps.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
            if mps_state is not None:
                torch.mps.set_rng_state(mps_state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def seed_all(seed: int, others: Sequence[torch.Generator] = ()) -> None:
    for generator in (torch.default_generator, *others):
        generator.manual_seed(seed)
    # Torch's CPU generator is the same Mersenne Twister as NumPy's, and takes the low bits.
    np.random.seed(seed >> 31)
    random.seed(seed)
