"""Small tables, taken through the table task's steps without a run."""

import json

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file

from fedtide.tasks.table import make_task


def site(label, shift=0, rows=20, **columns):
    base = {"dose": np.arange(rows) / 4 + shift, "ward": (["east", "west"] * rows)[:rows], "y": label}
    return pd.DataFrame(base | columns)


def survey(folder, frames, **options):
    """The surveyed task, the summaries and the agreement, each through JSON as on the wire."""
    task = _task(folder, frames, **{"holdout": 0} | options)
    summaries = {client: json.loads(json.dumps(task.describe(client), allow_nan=False)) for client in frames}
    return task, summaries, json.loads(json.dumps(task.agree(summaries), sort_keys=True))


def tensors(folder, frames, **options):
    task, _, agreement = survey(folder, frames, **options)
    return {client: task.build(agreement).client_data(client).tensors for client in frames}


def features_of(agreement):
    return {feature["name"]: feature for feature in agreement["features"]}


def saved_run(folder, frames, weight, **options):
    """A linear run whose averaged model has these weights, and whose last model their negatives."""
    _, _, agreement = survey(folder, frames, model="linear", regularisation=0, **options)
    (run := folder / "run").mkdir()
    (run / "agreement.json").write_text(json.dumps(agreement))
    for name, sign in ("averaged", 1.0), ("model", -1.0):
        state = {"0.weight": sign * torch.tensor(weight), "0.bias": torch.zeros(len(weight))}
        save_file(state, run / f"{name}.safetensors")
    return run


def _task(folder, frames, **options):
    for client, frame in frames.items():
        text = frame if isinstance(frame, str) else frame.to_csv(index=False)
        (folder / f"{client}.csv").write_text(text, "utf-8")
    return make_task(
        clients=list(frames), seed=0, **{"data": folder / "{client}.csv", "target": "y"} | options
    )


def sent(folder, frame, **options):
    """All that a site sends when it is asked for its description."""
    return _task(folder, {"a": frame}, **options).describe_in("a", "description")


def described(folder, frames, **options):
    task = _task(folder, frames, **options)
    return task.review({id: task.describe_in(id, "description") for id in frames}).description


def warned(folder, frames, **options):
    """The kind, the column and the sites of each warning."""
    task = _task(folder, frames, **options)
    warnings = task.review({id: task.describe_in(id, "profile") for id in frames}).warnings
    assert all(name in own["message"] for own in warnings for name in (own["column"], *own["sites"][:3]))
    return [(own["kind"], own["column"], own["sites"]) for own in warnings]
