"""Whether the model learnt at all, judged from its curves, and whether those blame the step size."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedtide.analysis.formatting import format_metric
from fedtide.analysis.run_log import RunLog
from fedtide.analysis.stored_run import StoredRun
from fedtide_server.storage.file_names import AGREEMENT
from fedtide_strategies.round import Floats

StepChange = Literal["smaller", "larger"]
Status = Literal["learnt", "slow", "overfits", "worse", "not-learnt", "diverged", "too-short", "unknown"]

FEWEST_ROUNDS = 10
"""With fewer rounds that had an update, only divergence can be told."""
ROUNDS_TO_FAIL = 20
"""The fewest rounds with an update after which a model can be said not to have learnt."""
FLAT = 0.02
"""A loss that falls by less than this share has not fallen."""
WORSE = 0.1
MOVED = 0.25
"""A relative change in the clients' own losses that is too large to be minibatch noise."""
FAR_WORSE = 3
"""A loss of this many times the untrained model's means that the model got worse."""
CLEAR_GAIN = 0.05
"""A gain in accuracy that shows learning, even if the loss has not fallen."""
CLEAR_AUC = 0.55
"""Above it the model has learnt to rank, even if its accuracy is that of a guess."""
STEADY, STEADY_WITH_NOISE = 0.9, 0.5
"""The least share of a curve's movement that must be a fall: of the running average, and the last model."""
OVERSHOOT = 1.15
"""A loss of this many times the starting model's shows that steps went too far."""
FULL_COVERAGE = 0.95
PARTS = 10
BUILT_IN_CLASSES = 10
USUAL_LR = {"sgd": (0.01, 0.1), "adam": (1e-4, 1e-3), "adamw": (1e-4, 1e-3)}


@dataclass(frozen=True)
class Learning:
    status: Status
    text: str
    step: StepChange | None = None
    """The change of the step size, if the curves give evidence for one."""
    still_falling: bool = False
    """Whether the second half of the run brought a large part of all progress."""

    @property
    def failed(self) -> bool:
        return self.status in ("worse", "not-learnt", "diverged")


def judge_learning(log: RunLog) -> Learning:
    train, test = _values(log, "train_loss"), _values(log, "averaged_loss", "loss")
    if log.run.stopped_as_diverged:
        text = f"Training diverged after round {log.rounds:,}."
        if log.run.culprit:
            return Learning(
                "diverged", f"{text} The likely cause is client {log.run.culprit}. Check its data."
            )
        return Learning("diverged", text, "smaller")
    if log.updates.has_norms and not (log.updates.norms.summary()["largest"] > 0).any():
        text = "The model did not learn: every update was 0. Check that the training takes steps."
        return Learning("not-learnt", text, "larger" if _has_tiny_step(log) else None)
    if _grows_without_bound(train) or _grows_without_bound(test):
        return Learning("diverged", "Training diverges: the loss keeps growing.", "smaller")
    if not log.updated_rounds:
        status: Status = "not-learnt" if log.finished else "too-short"
        return Learning(status, "No update has been counted, so the model is untrained.")
    rounds = f"{log.updated_rounds} round{'s' * (log.updated_rounds > 1)}"
    too_short = Learning(
        "too-short", f"Too short to tell whether the model learns: only {rounds} of updates."
    )
    if log.updated_rounds < FEWEST_ROUNDS:
        return too_short
    learning = _from_curves(log, 0)
    if learning.status != "learnt" and (since := _same_clients_since(log)):
        learning = _from_curves(log, since)
        if learning.status in ("not-learnt", "unknown") and not learning.step:
            text = (
                f"The losses before round {since:,} are over other clients, and show no clear change since."
            )
            learning = Learning("unknown", text)
    warming_up = log.rounds <= (log.run.experiment.local.lr_warmup or 0) and not log.finished
    return too_short if learning.failed and (log.updated_rounds < ROUNDS_TO_FAIL or warming_up) else learning


def _same_clients_since(log: RunLog) -> int:
    """The round from which the clients' losses can be compared, or 0 if all can."""
    coverage = log.curves.get("coverage")
    if coverage is None and log.metrics:  # The server's test data stays the same.
        return 0
    changes = [round for round, own in log.run.roster.changes.items() if "added" in own or "removed" in own]
    if coverage is not None and (first := np.argmax(coverage[:, 3] >= FULL_COVERAGE * coverage[-1, 3])):
        changes.append(int(coverage[first, 0]))
    return max(changes, default=0)


def _from_curves(log: RunLog, since: int) -> Learning:
    train, test = _values(log, "train_loss", since=since), _values(log, "averaged_loss", "loss", since=since)
    if len(test) > 1:
        return _from_evaluations(log, test, train, since)
    if len(train) >= FEWEST_ROUNDS:
        return _from_training_loss(log, train)
    return Learning("unknown", "The ledger has no losses, so it cannot tell whether the model learnt.")


def _from_evaluations(log: RunLog, test: Floats, train: Floats, since: int) -> Learning:
    late, accuracies = log.late_metrics, _values(log, "averaged_accuracy", "accuracy", since=since)
    start, end = float(test[0]), min(late.get(name, test[-1]) for name in ("loss", "averaged_loss"))
    fell, change = _fall(start, end), f"the test loss went from {start:.3g} to {end:.3g}"
    has_start = "first_metrics" in log.run.metadata
    creeps, step = _creeps(log, test, since), _step_to_blame(log, test, train, since)
    gained = lost = 0.0
    if len(accuracies):
        accuracy = max(late.get(name, accuracies[-1]) for name in ("accuracy", "averaged_accuracy"))
        gained, lost = accuracy - accuracies[0], _parts(accuracies).max() - accuracy
        shown = format_metric("accuracy", accuracy)
        ranks = any(value > CLEAR_AUC for name, value in late.items() if name.endswith("auc"))
        if not ranks and _is_chance(accuracy, end, _classes(log.run)):
            return Learning(
                "not-learnt", f"The model did not learn: its accuracy of {shown} is chance.", step
            )
        # Only a model that is wrong with great confidence loses so much loss and gains no accuracy.
        confident = fell > 0.25 or end > 3 - 3 * math.log(max(accuracy, 1e-9))
        if not ranks and accuracy < 0.6 and gained < 0.02 and confident:
            return Learning(
                "not-learnt", f"The model did not learn: its accuracy stayed at {shown}.", "smaller"
            )
        change += f", and the accuracy from {format_metric('accuracy', accuracies[0])} to {shown}"

    untrained = has_start and not log.run.experiment.start_from
    if untrained and end > FAR_WORSE * start > 0:  # Noise can do this and still leave a gain in accuracy.
        return Learning("worse", f"The model got worse: {change}.", "smaller")
    if worse := _worsening(log, test, train, end, lost if len(accuracies) else None):
        return worse
    if fell >= FLAT or gained >= CLEAR_GAIN:
        if creeps and fell < 0.2:
            return Learning(
                "slow", f"The model learns slowly, and is far from done: {change}.", "larger", True
            )
        return Learning(
            "learnt", f"The model learnt: {change}.", None, _keeps_falling(test, STEADY_WITH_NOISE)
        )
    if log.run.experiment.start_from:
        return Learning("not-learnt", f"The model is no better than the one it started from: {change}.")
    fits = len(train) >= FEWEST_ROUNDS and _fell_clearly(log, train) and not _has_spike(train)
    if fits and fell < -WORSE and not has_start:
        return Learning("overfits", f"The model overfits: {change}, while the training loss fell.")
    if has_start or step:
        return Learning("not-learnt", f"The model did not learn: {change}.", step)
    if fits or _settled_early(log, train):
        return Learning("learnt", f"The model learnt before its first evaluation, and then {change}.")
    text = f"From the first evaluation on, {change}. The model may have learnt all that it can before then."
    return Learning("unknown", text)


def _step_to_blame(log: RunLog, test: Floats, train: Floats, since: int) -> StepChange | None:
    """A flat loss alone is no evidence, since a model that has learnt all that it can has one too."""
    overshot = "first_metrics" in log.run.metadata and test.max() > OVERSHOOT * test[0] > 0
    if _has_spike(train) or overshot:
        return "smaller"
    fell = len(train) >= FEWEST_ROUNDS and _fell_clearly(log, train)
    return "larger" if _creeps(log, test, since) or (_has_tiny_step(log) and not fell) else None


def _creeps(log: RunLog, test: Floats, since: int) -> bool:
    """Whether the loss falls steadily to the end. Where noise moves it too, a larger step adds more noise."""
    last = _values(log, "loss", since=since)
    quiet = bool(log.cycle or log.declared_cycle) or _steadiness(last) >= STEADY_WITH_NOISE
    return quiet and len(test) >= 4 and _keeps_falling(test, STEADY)


def _keeps_falling(values: Floats, steadiness: float) -> bool:
    """Whether the second half brought a large part of a steady fall."""
    middle = values[len(values) * 2 // 5 : math.ceil(len(values) * 3 / 5)].mean()
    return (
        bool(middle - values[-1] > 0.3 * (values[0] - values[-1]) > 0) and _steadiness(values) >= steadiness
    )


def _steadiness(values: Floats) -> float:
    """The net fall, as a share of all movement."""
    changes = np.diff(values)
    return float(-changes.sum() / (np.abs(changes).sum() or 1.0))


def _has_tiny_step(log: RunLog) -> bool:
    local = log.run.experiment.local
    return local.lr < USUAL_LR[local.optimizer][0] / 10


def _worsening(log: RunLog, test: Floats, train: Floats, end: float, lost: float | None) -> Learning | None:
    """The verdict if the test loss has risen from its best. `lost` is the accuracy's fall."""
    parts = _parts(test)
    best = min(float(parts.min()), float(test[0]))
    noise = float(np.median(np.abs(np.diff(test[len(test) // 2 :])))) if len(test) > 3 else 0.0
    if _fall(end, best) < WORSE or end - best < max(3 * noise, FLAT * abs(test[0])):
        return None
    if lost is not None and lost < 0.02:
        return None
    rise = f"its test loss rose from {best:.3g} to {end:.3g}"
    if len(train) >= PARTS and not _has_spike(train):
        then = _parts(train)[int(parts.argmin()) * PARTS // len(parts)]
        if _fall(then, _parts(train)[-1]) > 0.2 and end < 2 * abs(test[0]):
            return Learning("overfits", f"The model overfits: {rise} while the training loss fell.")
    # While the training loss keeps falling, the steps do what they should.
    stable = (
        len(train) >= PARTS and not _has_spike(train) and _keeps_falling(_parts(train), STEADY_WITH_NOISE)
    )
    return Learning("worse", f"The model got worse: {rise}.", None if stable else "smaller")


def _from_training_loss(log: RunLog, train: Floats) -> Learning:
    parts = _parts(train, log.cycle or log.declared_cycle)
    start, end, error = float(parts[0]), float(parts[-1]), float(np.abs(np.diff(parts)).mean())
    fell_at_once = train[0] > 100 * np.median(abs(train)) and train[0] > 100 * abs(train[1])
    if fell_at_once and _parts(train)[1] < 1.1 * end:
        text = f"The training loss fell from {train[0]:.3g} to {end:.3g} at once, and has stayed there."
        return Learning("unknown", f"{text} Only test data can tell whether the model is good.")
    if _fell_clearly(log, train):
        change = f"from {max(start, train[0]):.3g} to {end:.3g}"
        return Learning("learnt", f"The training loss fell {change}. There is no evaluation to confirm that.")
    if _fall(end, start) > 0.5 and end - start > 3 * error:
        return Learning("worse", f"The training loss rose from {start:.3g} to {end:.3g}.", "smaller")
    if log.run.experiment.start_from or not _is_flat(log, parts):
        text = "The training loss shows no clear fall, and there is no evaluation."
        return Learning("unknown", f"{text} Give the task test data to see whether the model learns.")
    text = f"The model did not learn: the training loss stayed at {end:.3g}."
    too_small = _has_tiny_step(log) or _keeps_falling(parts, STEADY)
    return Learning("not-learnt", text, "larger" if too_small else None)


def _fell_clearly(log: RunLog, train: Floats) -> bool:
    """Whether the first round or the first part is above the second half by more than that half varies."""
    for values in train, _parts(train, log.cycle or log.declared_cycle):
        later = values[len(values) // 2 :]
        end = float(later.mean())
        if len(later) > 2 and _fall(values[0], end) > FLAT and values[0] - end > 4 * later.std(ddof=1):
            return True
    change = _change_for_each_client(log)
    return change is not None and change[0] - 4 * change[1] > FLAT


def _settled_early(log: RunLog, train: Floats) -> bool:
    """Whether the training loss fell, and mostly before the first evaluation."""
    if len(train) < FEWEST_ROUNDS or not _fell_clearly(log, train):
        return False
    first = min(log.run.experiment.evaluation.every or 1, len(train) - 1)
    then, end = _parts(train[first:])[[0, -1]]
    return bool(train[0] - then > (train[0] - end) / 2)


def _is_flat(log: RunLog, parts: Floats) -> bool:
    change = _change_for_each_client(log)
    if change is not None and abs(change[0]) + 2 * change[1] < FLAT:
        return True
    if change is not None and max(abs(change[0]), change[1]) > MOVED:  # It settled within the first part.
        return False
    return len(parts) > 1 and _fall(parts.max(), parts.min()) < 2 * FLAT


def _change_for_each_client(log: RunLog) -> tuple[float, float] | None:
    """The relative fall from each client's first loss to its latest, and its standard error.

    Unlike the mean of a round, this does not vary with who was asked.
    """
    losses = log.updates.losses.summary()
    first, latest = (losses[key][losses["count"] > 1] for key in ("first", "latest"))
    if len(first) < 4 or not (scale := np.abs(first).mean()):
        return None
    falls = ((first - latest) / scale).clip(-1e100, 1e100)
    return float(falls.mean()), float(falls.std(ddof=1) / math.sqrt(len(falls)))


def _has_spike(train: Floats) -> bool:
    """Whether the training loss was once far above the level of the run's first half."""
    return bool(len(train) > 1 and train.max() > 50 * np.median(np.abs(train[: len(train) // 2])))


def was_unstable(log: RunLog, round: int) -> bool:
    """Whether the step size was too large for the whole fleet, already before this round."""
    local, train = log.run.experiment.local, log.curves.get("train_loss", np.zeros((0, 4)))
    before = train[train[:, 0] < round, 3]
    loss_jumped = bool(len(before) and before.max() > 10 * abs(before[0]))
    return loss_jumped or local.lr > 10 * USUAL_LR[local.optimizer][1]


def _is_chance(accuracy: float, loss: float, classes: int | None) -> bool:
    """A model that guesses among K classes has the accuracy 1/K, and at best the cross-entropy ln K."""
    guesses = [1 / classes] if classes else []
    if loss > 0.95 * math.log(2):
        guesses.append(math.exp(-loss))
    return any(accuracy < chance + min(CLEAR_GAIN, chance) for chance in guesses)


def _classes(run: StoredRun) -> int | None:
    if run.experiment.task.is_partitioned:
        return BUILT_IN_CLASSES
    with suppress(OSError, ValueError, KeyError, TypeError):
        if run.experiment.task.name == "table":
            return len(json.loads((run.path / AGREEMENT).read_bytes())["classes"]) or None
    return None


def _grows_without_bound(values: Floats) -> bool:
    """Whether the loss grows faster than a change of clients or overfitting can explain."""
    losses = np.abs(values)
    if len(losses) < 2:
        return False
    if losses[-1] > 1e6 * max(losses[0], 1):
        return True
    early, middle, late = (third.max(initial=0) for third in np.array_split(losses, 3))
    return bool(late > 10 * middle > 100 * early > 0)


def _values(log: RunLog, *names: str, since: int = 0) -> Floats:
    """The first of these curves that the run has, beginning at the untrained model if that was recorded."""
    curves = log.curves
    points = next((curves[name] for name in names if name in curves), np.zeros((0, 4)))
    values = points[np.searchsorted(points[:, 0], since) :, 3]
    first = log.run.metadata.get("first_metrics", {}).get(names[-1])
    return (values if first is None or not len(values) else np.append(first, values)).clip(-1e100, 1e100)


def _parts(values: Floats, cycle: int | None = None) -> Floats:
    """The means of up to ten equal parts, each of whole cycles if there are any."""
    unit = cycle if cycle and len(values) >= 2 * cycle else 1
    units = values[len(values) % unit :].reshape(-1, unit).mean(1)
    return np.array([part.mean() for part in np.array_split(units, min(PARTS, len(units)))])


def _fall(before: float, after: float) -> float:
    return float((before - after) / (max(abs(before), abs(after)) or 1))
