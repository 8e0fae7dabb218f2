"""The table task's defaults against logistic or ridge regression on the pooled rows.

python benchmarks/tables.py [--seeds N] [--set KEY=VALUE]... [FILE.csv]...

Without files it uses the data sets that scikit-learn ships. A file's column to predict is named `target`.
Each seed keeps 30% of the rows for testing, and deals the rest to five sites of unequal size, each with its
own mix of the classes (or of the target's quartiles). The score is the accuracy or R² in percent, of the
averaged model after 60 and after 500 rounds. Exits with 1 if any mean is over a point below the baseline's.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import accuracy_score, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedtide
from fedtide.experiment.loading import parse_settings

BUNDLED = ["iris", "wine", "breast_cancer", "digits", "diabetes"]
SHARES = np.array([0.4, 0.25, 0.2, 0.1, 0.05])
ROUNDS = [60, 500]


def deal(target, regression, draw):
    """Each row's site. Every group of rows has its own Dirichlet draw around the sites' shares."""
    groups = pd.qcut(target.rank(method="first"), 4, labels=False) if regression else pd.factorize(target)[0]
    mixes = 0.9 * draw.dirichlet(5 * SHARES, groups.max() + 1) + 0.1 / len(SHARES)
    return [f"site{draw.choice(len(SHARES), p=mixes[group])}" for group in groups]


def baseline(frame, training, test, regression):
    inputs = pd.get_dummies(frame.drop(columns="target"), dtype=float)
    model = Ridge() if regression else LogisticRegression(max_iter=5000)
    pipeline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), model)
    pipeline.fit(inputs.loc[training.index], training.target)
    return pipeline.score(inputs.loc[test.index], test.target)


def trial(frame, seed, settings, folder):
    """The baseline's score, then Fedtide's after each number of rounds."""
    regression = frame.target.dtype == float
    test = frame.sample(frac=0.3, random_state=seed)
    training = frame.drop(test.index)
    sites = deal(training.target, regression, np.random.default_rng(seed))
    training.assign(site=sites).to_csv(folder / "rows.csv", index=False)
    task = {"name": "table", "data": str(folder / "rows.csv"), "client_column": "site", "target": "target"}
    experiment = {
        "seed": seed,
        # The baseline trains on every row too, and counts every row the same.
        "task": task | {"holdout": 0, "kind": "regression" if regression else "classification"},
        "clients": {"names": sorted(set(sites)), "target": "examples"},
    }
    scores = [baseline(frame, training, test, regression)]
    for rounds in ROUNDS:
        overrides, run = settings | {"rounds": rounds}, folder / "run"
        fedtide.simulate(experiment, overrides=overrides, out=run, resume=run.exists(), workers=1)
        predicted = fedtide.predict(run, test).prediction
        scores.append((r2_score if regression else accuracy_score)(test.target, predicted))
    return 100 * np.array(scores)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    frames = {path.stem: pd.read_csv(path) for path in arguments.files}
    frames = frames or {name: getattr(datasets, f"load_{name}")(as_frame=True).frame for name in BUNDLED}

    print("| Data | Rows | Pooled | " + " | ".join(f"{rounds} rounds" for rounds in ROUNDS) + " |")
    print("|---" * (3 + len(ROUNDS)) + "|")
    worst = 0
    for name, frame in frames.items():
        scores = []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                scores.append(trial(frame, seed, parse_settings(arguments.set), Path(folder)))
        pooled, *own = np.array(scores).T
        leads = [each - pooled for each in own]
        cells = [f"{lead.mean():+.1f} ± {lead.std() / max(len(lead) - 1, 1) ** 0.5:.1f}" for lead in leads]
        print(f"| {name} | {len(frame):,} | {pooled.mean():.1f} | {' | '.join(cells)} |", flush=True)
        worst = min(worst, *(lead.mean() for lead in leads))
    return int(worst < -1)


if __name__ == "__main__":
    sys.exit(main())
