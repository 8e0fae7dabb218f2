"""How often a table run names a site that is honest, and how often one whose labels are inverted.

python benchmarks/site_checks.py [--seeds N]

Each data set that scikit-learn ships is dealt to four sites in two ways: with a different mix of the labels
at each, and by a random column, so that their populations differ. Then a random site's labels are reversed.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets

from fedtide.tasks.table import make_task

SITES = 4


def by_labels(rows, draw):
    kinds = rows.target if rows.target.nunique() <= 10 else pd.qcut(rows.target, 4, labels=False)
    mixes = draw.dirichlet(np.full(SITES, 2.0), kinds.nunique())
    return np.array([draw.choice(SITES, p=mixes[kind]) for kind in kinds])


def by_population(rows, draw):
    column = rows[draw.choice(rows.columns[rows.nunique() > 10].drop("target", errors="ignore"))]
    return pd.qcut(column + draw.normal(0, column.std() / 2, len(rows)), SITES, labels=False).to_numpy()


def named(rows, sites, folder):
    """The sites that are named for anything, and those that are named for their labels."""
    rows.assign(site=sites).to_csv(folder / "rows.csv", index=False)
    ids = list(map(str, np.unique(sites)))
    task = make_task(clients=ids, seed=0, data=folder / "rows.csv", client_column="site", target="target")
    warnings = task.review({id: task.describe_in(id, "profile") for id in ids}).warnings
    labels = {id for own in warnings if own["kind"] == "labels" for id in own["sites"]}
    return {id for own in warnings for id in own["sites"]}, labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = parser.parse_args().seeds
    logging.disable(logging.WARNING)
    print(f"Of {seeds} runs: honest ones that name a site, inverted ones that name it, and also another")
    for name in "breast_cancer", "wine", "iris", "diabetes", "digits":
        rows = getattr(datasets, f"load_{name}")(as_frame=True).frame
        for deal in by_labels, by_population:
            counts = np.zeros(3, int)
            for seed in range(seeds):
                draw = np.random.default_rng(seed)
                sites, culprit = deal(rows, draw), draw.integers(SITES)
                mirrored = rows.target.max() + rows.target.min() - rows.target
                inverted = rows.assign(target=rows.target.where(sites != culprit, mirrored))
                with tempfile.TemporaryDirectory() as folder:
                    honest, (_, found) = (named(own, sites, Path(folder)) for own in (rows, inverted))
                counts += bool(honest[0]), str(culprit) in found, bool(found - {str(culprit)})
            print(f"{name:<14}{deal.__name__:<14}", *(f"{count:3}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
