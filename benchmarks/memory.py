"""The server's peak memory with a 100 MB model, for a small and a large cohort.

python benchmarks/memory.py [STRATEGY ...]
"""

import sys

from empty import time_rounds

PARAMETERS = 25_000_000
ROUNDS = 24
"""Past round 20, after which the running average is a second model."""

if __name__ == "__main__":
    for strategy in sys.argv[1:] or ("fedavg", "auto"):
        for cohort in 4, 32:
            _, peak = time_rounds(PARAMETERS, 4, ROUNDS, clients=cohort, strategy=strategy, deadline=600)
            copies = (peak - 0.4e9) / (4 * PARAMETERS)
            print(
                f"{strategy:<8}cohort {cohort:<4}{peak / 1e9:5.2f} GB = 0.4 GB + {copies:.1f} × model",
                flush=True,
            )
