"""Small experiments under [privacy]."""

import json

from support import bowls

CLIENT = {"unit": "client", "epsilon": 8, "delta": 1e-5, "clip": 0.5}
EXAMPLE = {"unit": "example", "epsilon": 4, "delta": 1e-5, "clip": 1.0}
SECURE = {"secure_aggregation": True}


def experiment(privacy, count=6, rounds=6, dimensions=2, per_round=None, **tables):
    """With no strategy named, unless `tables` has one."""
    centres = [[float((n * 7 + k * 3) % 5) for k in range(dimensions)] for n in range(count)]
    if per_round:
        tables["clients"] = {"per_round": per_round}
    tables = {"strategy": {}, "evaluation": {"every": 1000}, **tables}
    return bowls.experiment(centres, rounds, **tables, **({"privacy": privacy} if privacy else {}))


def metadata(run):
    return json.loads((run / "run.json").read_text())
