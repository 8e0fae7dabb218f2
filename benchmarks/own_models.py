"""Whether each site is given a model that serves it, and whether the intervals of its results hold.

python benchmarks/own_models.py images [RUN]... [--set KEY=VALUE]...
python benchmarks/own_models.py tables [--seeds N] [--set KEY=VALUE]...
python benchmarks/own_models.py intervals [--seeds N]

`images` is PFLlib's setting: FashionMNIST on 20 clients, Dirichlet(0.1), each with a quarter held out.
`tables` deals scikit-learn's bundled sets to five sites with different base rates, of which the second has
its labels inverted. Fedtide sees 60% of a site's rows, and the rest judge what that site was given.
`intervals` compares each site's intervals with the value on 20,000 further rows of a known distribution.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn import functional
from torch.utils.data import TensorDataset

import fedtide
from fedtide.experiment.loading import parse_settings

PFLLIB = {
    "rounds": 100,
    "task": {
        "name": "fashion-mnist",
        "model": "cnn",
        "partition": "dirichlet",
        "alpha": 0.1,
        "holdout": 0.25,
    },
    "clients": {"count": 20},
    "local": {"steps": 10, "batch_size": 16, "lr": 0.05},
    "evaluation": {"every": 1000},
}
SHIFTS = {"availability.kind": "cycle", "availability.groups": 4, "availability.rounds_online": 5}
HEAD, ALONE = {"local.personal": "head"}, {"evaluation.alone": True}
FEW = {"task.examples_per_client": 100, "rounds": 200, "local.steps": 5, "local.lr": 0.02}
RUNS = {
    "shared": {},
    "head": HEAD | ALONE,
    "shifts": HEAD | SHIFTS,
    "few": FEW | ALONE,
}
SHARES = np.array([0.3, 0.25, 0.2, 0.15, 0.1])


def images(folder, arguments, changes):
    head = {"cnn": "9", "mlp": "3"}[changes.get("task.model", "cnn")]
    for name in arguments.runs or RUNS:
        own = RUNS[name] | ({"local.personal": [head]} if "local.personal" in RUNS[name] else {})
        out = folder / name
        sites = fedtide.simulate(
            PFLLIB, overrides=own | changes, out=out, resume=out.exists(), workers=1
        ).sites
        sites = sites.dropna(subset="accuracy")
        figures = [
            f"{column} {100 * np.average(sites[column], weights=sites.examples):.2f} "
            f"({100 * sites[column].mean():.2f})"
            for column in sites.filter(like="accuracy")
        ]
        print(name, *figures, dict(sites.model.value_counts().items()), sep="  ", flush=True)
    print("Over all held-out examples, and in brackets the mean of the clients.")


def dealt(name, draw):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    target = frame.target
    groups = pd.qcut(target.rank(method="first"), 4, labels=False) if name == "diabetes" else target
    mixes = 0.7 * draw.dirichlet(5 * SHARES, groups.max() + 1) + 0.3 * SHARES
    frame["site"] = [f"site{draw.choice(len(SHARES), p=mixes[group])}" for group in groups]
    frame.loc[frame.site == "site1", "target"] = target.max() + target.min() - target
    seen = draw.random(len(frame)) < 0.6
    return frame[seen], frame[~seen]


def losses(predicted, target, variance):
    """In the units of the table task's loss."""
    if variance:
        return (predicted.prediction - target) ** 2 / variance
    chances = [predicted.get(f"probability_{label}", 0 * target).iloc[n] for n, label in enumerate(target)]
    return -np.log(np.clip(chances, 1e-3, 1))


def by_itself(seen, unseen, regression):
    """What the site gets from scikit-learn."""
    x, new = (rows.drop(columns=["site", "target"]) for rows in (seen, unseen))
    if seen.target.nunique() == 1:
        return pd.DataFrame({f"probability_{seen.target.iloc[0]}": 1.0}, unseen.index)
    model = make_pipeline(StandardScaler(), Ridge() if regression else LogisticRegression(max_iter=1000))
    model.fit(x, seen.target)
    if regression:
        return pd.DataFrame({"prediction": model.predict(new)}, unseen.index)
    return pd.DataFrame(model.predict_proba(new), unseen.index, [f"probability_{c}" for c in model.classes_])


def table_sites(run, name, seed, changes):
    seen, unseen = dealt(name, np.random.default_rng(seed))
    seen.to_csv(data := run.with_suffix(".csv"), index=False)
    task = {"name": "table", "data": str(data), "target": "target", "client_column": "site"}
    experiment = {"rounds": 60, "seed": seed, "task": task, "clients": {"names": sorted(set(seen.site))}}
    fedtide.simulate(experiment, overrides=changes, out=run, workers=1)
    scale = json.loads((run / "agreement.json").read_bytes())["target_scale"]
    for site, entry in json.loads((run / "sites.json").read_bytes()).items():
        rows = unseen[unseen.site == site]
        models = {
            "delivered": fedtide.predict(run, rows, client=site),
            "shared": fedtide.predict(run, rows),
            "own": by_itself(seen[seen.site == site], rows, scale),
        }
        found = {
            m: losses(p, rows.target, scale and scale["deviation"] ** 2).mean() for m, p in models.items()
        }
        low, high = entry.get("intervals", {}).get("loss", (np.nan, np.nan))
        yield {
            "data": name,
            "seed": seed,
            "site": site,
            "model": entry["model"],
            "half": (high - low) / 2,
        } | found


def tables(folder, arguments, changes):
    sites = pd.DataFrame(
        site
        for name in ("iris", "wine", "breast_cancer", "digits", "diabetes")
        for seed in range(arguments.seeds)
        for site in table_sites(folder / f"{name}-{seed}", name, seed, changes)
    )
    sites["harmed"], sites["by_shared"] = (sites[m] - sites.own > sites.half for m in ("delivered", "shared"))
    means = sites.groupby("data", sort=False)[["shared", "own", "delivered"]].mean().round(3)
    print(
        means.join(
            sites.groupby("data")[["half", "by_shared", "harmed"]].agg(
                {"half": "count", "by_shared": "sum", "harmed": "sum"}
            )
        )
    )
    print(sites.groupby("site").model.value_counts().unstack(fill_value=0), sites[sites.harmed], sep="\n")


def drawn(seed, site, part, count):
    """Each site has its own base rate, and its own strength of the signal."""
    own, draw = np.random.default_rng([seed, site]), np.random.default_rng([seed, site, part])
    x = draw.normal(size=(count, 4)).astype(np.float32)
    y = draw.logistic(size=count) < own.uniform(0.3, 2) * x.sum(1) + own.normal()
    return TensorDataset(torch.from_numpy(x), torch.from_numpy(y).long())


def brier(output, target):
    return (output.softmax(1)[:, 1] - target).square().mean()


def covered(run, seed, count):
    task = fedtide.Task(
        model=lambda: torch.nn.Linear(4, 2),
        loss=functional.cross_entropy,
        client_data=lambda site: drawn(seed, int(site), 1, 60),
        client_test_data=lambda site: drawn(seed, int(site), 1 + count, count),
        metrics={"brier": brier},
    )
    experiment = {"rounds": 8, "seed": seed, "clients": {"count": 100}, "local": {"lr": 0.2}}
    result = fedtide.simulate(experiment, overrides={"evaluation.every": 8}, task=task, out=run, workers=1)
    for site, entry in json.loads((run / "sites.json").read_bytes()).items():
        x, y = drawn(seed, int(site), 0, 20_000).tensors
        output = result.model(client=site)(x).detach()
        right = (output.argmax(1) == y).float()
        true = {
            "loss": functional.cross_entropy(output, y),
            "accuracy": right.mean(),
            "brier": brier(output, y),
        }
        true |= {"auc": roc_auc_score(y, output.diff()), "sensitivity": right[y == 1].mean()}
        true |= {"specificity": right[y == 0].mean()}
        bounds = {name: entry["intervals"][name] for name in true if name in entry["intervals"]}
        yield {"rows": count} | {
            name: 100.0 * (low <= true[name] <= high) for name, (low, high) in bounds.items()
        }


def intervals(folder, arguments, changes):
    runs = [(seed, count) for seed in range(arguments.seeds) for count in (25, 60, 250)]
    sites = pd.DataFrame(site for run in runs for site in covered(folder / str(run), *run))
    print(sites.groupby("rows").mean().round(1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("which", choices=["images", "tables", "intervals"])
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--out", help="a folder in which to keep the runs, and to resume those of `images`")
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    pd.set_option("display.width", 200, "display.max_columns", 20)
    with tempfile.TemporaryDirectory() as scratch:
        globals()[given.which](Path(given.out or scratch), given, parse_settings(given.set))
