"""Whether the advice of `fedtide diagnose` on a FedAvg run gives a better model.

python benchmarks/recommendations.py [ROUNDS [SEEDS]]

FashionMNIST on 250 clients that each hold mostly one label, under a cycle and under uneven rates. Each seed
trains with FedAvg, is diagnosed, and trains again with the recommended settings and no other change.
Accuracies are means over the last 200 rounds. Exits with 1 unless every seed's last model gains a point.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import fedtide
from fedtide.analysis.diagnosis import diagnose_run
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide.experiment.loading import parse_settings

EXPERIMENT = {
    "task": {"name": "fashion-mnist", "model": "mlp", "partition": "majority-label"},
    "clients": {"count": 250, "per_round": 10},
    "local": {"steps": 5, "batch_size": 16, "lr": 0.01},
    "strategy": {"name": "fedavg"},
    # Coprime with the cycle, so that evaluations fall on every part of it.
    "evaluation": {"every": 11},
}
RATES = np.geomspace(0.2, 0.005, 10).tolist()
SETTINGS = {
    "cycle": {"availability": {"kind": "cycle", "groups": 5, "rounds_online": 20}},
    "uneven": {
        "availability": {"kind": "bernoulli", "groups": 10, "probability": RATES},
        "clients.per_round": 250,
    },
}


def trained(overrides, out):
    """The last and the averaged model's accuracy in %, and the advice on the run."""
    result = fedtide.simulate(EXPERIMENT, overrides=overrides, out=out, workers=1)
    late = result.history.query(f"round > {result.rounds - 200}")
    recommendations = diagnose_run(RunLog(StoredRun.open(out))).recommendations
    advice = [setting for recommendation in recommendations for setting in recommendation.settings]
    return 100 * late[["accuracy", "averaged_accuracy"]].mean().to_numpy(), advice


def main(folder, rounds=800, seeds=3):
    gains = []
    for name, setting in SETTINGS.items():
        scores = []
        for seed in range(seeds):
            overrides = {"rounds": rounds, "seed": seed, **setting}
            before, advice = trained(overrides, folder / f"{name}-{seed}-before")
            after, rest = trained(overrides | parse_settings(advice), folder / f"{name}-{seed}-after")
            print(f"{name}, seed {seed}: advised {advice}, and after that {rest}", flush=True)
            scores.append((before, after))
            gains.append(after[0] - before[0])
        for run, own in zip(("FedAvg", "as advised"), np.swapaxes(scores, 0, 1), strict=True):
            last, averaged = (
                f"{model.mean():.1f} ({model.min():.1f} to {model.max():.1f})" for model in own.T
            )
            print(f"  {run:<11} last model {last}, running average {averaged}", flush=True)
    return 0 if min(gains) >= 1 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), *map(int, sys.argv[1:])))
