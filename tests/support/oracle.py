"""Runs a drawn experiment, and holds its verdict against its distance from the optimum."""

import json
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import fedtide
from fedtide.trace import write_trace
from fedtide_server.storage.control import changing_roster
from support.liars import lying
from support.oracle_draws import DIAMETER
from support.oracle_task import make_task, own_target
from support.processes import ledger

TOLERANCE = 0.1 * DIAMETER
"""Leaving out 5% of the objective can move the optimum by 5% of the diameter. As much again is for noise."""


class Outcome(NamedTuple):
    error: float
    tolerance: float
    result: fedtide.Result
    cause: str | None
    """Why the run may be incomplete, from what was drawn and who was online."""

    @property
    def is_right(self):
        return self.error <= self.tolerance

    @property
    def fault(self):
        complete = self.result.verdict == "complete"
        if not self.is_right and (complete or not self.cause):
            return "complete and wrong" if complete else "wrong without cause"
        return None if complete or self.cause else "incomplete without cause"


class _Stop(Exception):
    pass


def outcome(draw, folder):
    """None if too few clients were ever online together for a secure sum, and the run said so."""
    keys, out = dict(draw.keys), folder / "run"
    if draw.trace is not None:
        keys |= {"availability.file": str(_write_trace(draw, folder)), "availability.round_seconds": 60}

    def simulate(**more):
        with lying(list(map(str, draw.liars)), *draw.lies):
            return fedtide.simulate(
                {}, overrides=keys, task=make_task(draw), out=out, workers=draw.workers, **more
            )

    def stop(record):
        if record.round > draw.resume_at:
            raise _Stop

    if draw.resume_at:
        keys["server.checkpoint_every"] = draw.resume_at
        with suppress(_Stop):
            simulate(on_round=stop)
        with changing_roster(out) as file:
            for action, clients in ("add", draw.added), ("remove", draw.removed):
                if clients:
                    file.write(json.dumps({action: list(map(str, clients))}).encode() + b"\n")
    try:
        result = simulate(resume=bool(draw.resume_at))
    except fedtide.FedtideError:
        records = ledger(out)
        if any(r["weights"] for r in records) or not any("too-few" in r["missed"].values() for r in records):
            raise
        return None
    model = result.state_dict(averaged=True)
    error = float(np.linalg.norm(model["w"].numpy() - draw.optimum()))
    if draw.has_buffer:
        # Where only sums are known, the latest cohort's buffers represent all who were reachable then.
        sampled = draw.sums_only and draw.cohort < len(draw.centres)
        allowed = sampled * DIAMETER / 4 / np.sqrt(draw.cohort)
        error = max(error, abs(float(model["level"]) - draw.target() @ draw.centres[:, 0]) - allowed)
    records = ledger(out)
    for client in _drawn(records)[: 5 * draw.has_personal]:
        assert 0 < result.model(client=str(client)).own.item() * own_target(client) < 1.2
    # Attackers can move their own share across the diameter, and have as much taken from honest clients.
    tolerance = TOLERANCE + _sampling_error(draw, records) + 2 * draw.attackers_share * DIAMETER
    return Outcome(error, tolerance, result, _cause(draw, records))


def _write_trace(draw, folder):
    ids, before = np.arange(draw.count).astype(str), np.vstack([np.zeros(draw.count, bool), draw.trace[:-1]])
    changes = [
        (round, ids[now & ~then].tolist(), ids[then & ~now].tolist())
        for round, (now, then) in enumerate(zip(draw.trace, before, strict=True), 1)
    ]
    write_trace(folder / "trace.csv", ids.tolist(), changes, draw.rounds, 60)
    return folder / "trace.csv"


def _drawn(records):
    return list({int(id) for record in records for id in record["weights"]})


def _sampling_error(draw, records):
    """Twice the standard error of letting the clients that were drawn represent those that were not."""
    drawn = _drawn(records)
    return (1 - draw.target()[drawn].sum()) * DIAMETER / np.sqrt(len(drawn))


def _cause(draw, records):
    online, now = np.zeros((len(records), len(draw.centres)), bool), np.zeros(len(draw.centres), bool)
    for row, record in zip(online, records, strict=True):
        now[list(map(int, record["online"]))], now[list(map(int, record["offline"]))] = True, False
        row[:] = now
    target, unit = draw.target(), draw.keys.get("privacy.unit")
    progress = np.cumsum([record["lr"] * bool(record["weights"]) for record in records])
    progress /= progress[-1]
    first = np.where(online.any(0), progress[online.argmax(0)], 1)
    last = np.where(online.any(0), progress[len(online) - 1 - online[::-1].argmax(0)], 0)
    predictable = draw.is_round and not (draw.large or draw.sums_only or draw.attackers_share)
    uneven_steps = np.ptp(draw.sizes) and ("local.epochs" in draw.keys)
    hidden = unit and "privacy.disclose" not in draw.keys
    seldom = online[len(online) // 2 :].mean(0) < 0.6
    drawn = np.isin(np.arange(len(target)), _drawn(records))
    causes = {
        "late or absent": target[first > 0.5].sum() > 0.04,
        "late removal": draw.removed and progress[draw.resume_at] > 0.5,
        "few rounds had updates": np.mean([bool(record["weights"]) for record in records]) < 0.4,
        "departed": target[last < (0.98 if draw.sums_only else 0.7)].sum() > 0.04 and not predictable,
        "departed undrawn": target[(last < 0.7) & ~drawn].sum() > 0.04,
        "hidden steps": hidden and (draw.own_loop or "local.epochs" in draw.keys),
        "own loop": draw.own_loop == "pass" and uneven_steps and (draw.has_buffer or not predictable),
        "no stand-ins": unit == "client" and target[seldom].sum() > 0.04,
        "long, unequal absences in sums": draw.sums_only and draw.trace is not None,
        "void sums": any("too-few" in record["missed"].values() for record in records[len(records) // 2 :]),
    }
    return next((name for name, holds in causes.items() if holds), None)
