"""Every random draw derives from (seed, purpose, round, client), so none depends on an earlier one."""

from hashlib import blake2b

import numpy as np


def derive_seed(seed: int, purpose: str, round: int = 0, client: str = "") -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    digest = blake2b(f"{seed}/{purpose}/{round}/{client}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(seed: int, purpose: str, round: int = 0, client: str = "") -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, purpose, round, client))
