"""Run directories written without training, for whatever reads them."""

import json

import numpy as np
import tomli_w

from fedtide.analysis.diagnosis import diagnose_run
from fedtide.analysis.diagnosis.terminal import as_text
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun


def shifts(rounds, clients, groups, rounds_online):
    """Who is online in each round, when blocks of the roster take turns."""
    return np.arange(clients) * groups // clients == (np.arange(rounds) // rounds_online % groups)[:, None]


def write_run(folder, online, per_round=None, seed=0, tables=(), fields=lambda record: {}, metadata=()):
    """FedAvg with uniform selection on these rows of who is online.

    `fields` changes each round's record, and takes out the keys that it sets to None.
    """
    rounds, count = np.shape(online)
    tables = dict(tables)
    clients = {"count": count, "per_round": per_round or count} | tables.pop("clients", {})
    ids = np.array(clients.get("names") or [str(n) for n in range(count)], object)
    experiment = {"rounds": rounds, "seed": seed, "task": {"name": "gone.py:make_task"}, "clients": clients}
    experiment |= {"strategy": {"name": "fedavg"}} | tables
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "experiment.toml").write_text(tomli_w.dumps(experiment), encoding="utf-8")
    (folder / "run.json").write_text(json.dumps({"format": 1, "remembers_clients": False, **dict(metadata)}))
    random, before = np.random.default_rng(seed), np.zeros(count, bool)
    with (folder / "rounds.jsonl").open("w") as ledger:
        for number, now in enumerate(np.asarray(online, bool), 1):
            asked = ids[random.permutation(np.flatnonzero(now))[:per_round]].tolist()
            record = {
                "round": number,
                "asked": asked,
                "weights": {id: 1 / len(asked) for id in asked},
                "missed": {},
                "reachable": int(now.sum()),
                "online": ids[now & ~before].tolist(),
                "offline": ids[before & ~now].tolist(),
                "lr": 0.1,
                "steps": 5,
                "time": number / 2,
                "seconds": {"train": 0.4, "stragglers": 0.1},
            }
            record |= fields(record)
            record.setdefault("influence", {id: q / 2 for id, q in record["weights"].items()})
            ledger.write(json.dumps({key: own for key, own in record.items() if own is not None}) + "\n")
            before = now
    return folder


def read_ledger(folder):
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


def diagnosed(folder):
    return diagnose_run(RunLog(StoredRun.open(folder))).to_json()


def problems(diagnosis):
    return [problem["kind"] for problem in diagnosis["problems"]]


def advised(diagnosis):
    return [setting for advice in diagnosis["recommendations"] for setting in advice["set"]]


def printed(folder):
    """The text of the diagnosis, on one line."""
    return " ".join(as_text(diagnose_run(RunLog(StoredRun.open(folder))), "run").split())


def learning_well(record):
    """The fields of a round in a run whose loss falls and then settles."""
    loss = 0.2 + 2 / record["round"]
    return {"train_loss": loss, "metrics": {"loss": loss, "averaged_loss": loss}}


def site(gain, shared_gain=None, model="shared", margin=0.05):
    """An entry of sites.json, for a site whose loss alone is 0.5."""
    gains = {"gain": gain, "shared_gain": gain if shared_gain is None else shared_gain}
    losses = {"loss": 0.5 - gain, "shared_loss": 0.5 - gains["shared_gain"], "alone_loss": 0.5}
    intervals = {name: [own - margin, own + margin] for name, own in (gains | losses).items()}
    bins = [{"score": 0.2, "rate": 0.1, "rows": 30}, {"score": 0.7, "rate": 0.8, "rows": 20}]
    more = {"intervals": intervals, "calibration": {"delivered": bins}}
    return {"model": model, "examples": 50, **losses, **gains, **more}


def with_files(folder, **contents):
    """The run, with a JSON file of each of these names."""
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
