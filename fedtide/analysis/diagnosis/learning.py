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

PARTS = 10  # A curve is smoothed to so many means. With fewer updates, only divergence can be told.
ROUNDS_TO_FAIL = 20  # A model may start slowly, so it gets this many updates before it is said to fail.
STANDARD_ERRORS = 4  # A fall must be this far outside the noise, since a run is tested in several ways.
FULL_COVERAGE = 0.95  # Of the final one. Losses over fewer clients cannot be compared with the last.

# Relative changes of a loss.
FLAT = 0.02  # Less is no change.
WORSE = 0.1  # A rise above the best that is worth acting on.
CLEAR = 0.2  # A model that is still creeping after less than this is far from done.
MOVED = 0.25  # Too much for the noise of minibatches.
LATE_PROGRESS = 0.3  # If this share of the fall came in the second half, the curve has not levelled off.

# Ratios of losses.
OVERSHOOT = 1.15  # To the starting model's. Small steps never raise it so much.
FAR_WORSE = 3  # To the starting model's, or to what a calibrated model with that accuracy would have.
JUMP, SPIKE, EXPLOSION = 10, 50, 1e6  # More than a change of clients, a hard batch, or anything explains.

# Accuracy and AUC.
FLAT_ACCURACY, CLEAR_GAIN = 0.02, 0.05
POOR_ACCURACY = 0.6  # Above it, a model whose accuracy has not moved may simply have begun well.
CLEAR_AUC = 0.55  # Above it the model has learnt to rank, even if its accuracy is that of a guess.

STEADY, STEADY_WITH_NOISE = 0.9, 0.5
"""The least share of a curve's movement that must be a fall: of the running average, and the last model."""
BUILT_IN_CLASSES = 10
USUAL_LR = {"sgd": (0.01, 0.1), "adam": (1e-4, 1e-3), "adamw": (1e-4, 1e-3)}


@dataclass(frozen=True)
class Learning:
    status: Status
    text: str
    step: StepChange | None = None
    """The change of the step size, if the curves give evidence for one."""
    still_falling: bool = False

    @property
    def failed(self) -> bool:
        return self.status in ("worse", "not-learnt", "diverged")


def judge_learning(log: RunLog) -> Learning:
    curves = _Curves(log)
    if log.run.stopped_as_diverged:
        text, culprit = f"Training diverged after round {log.rounds:,}.", log.run.culprit
        text += f" The likely cause is client {culprit}. Check its data." if culprit else ""
        return Learning("diverged", text, None if culprit else "smaller")
    if log.updates.has_norms and not (log.updates.norms.summary()["largest"] > 0).any():
        text = "The model did not learn: every update was 0. Check that the training takes steps."
        return Learning("not-learnt", text, "larger" if curves.has_tiny_step else None)
    if _grows_without_bound(curves.train) or _grows_without_bound(curves.test):
        return Learning("diverged", "Training diverges: the loss keeps growing.", "smaller")
    if not log.updated_rounds:
        status: Status = "not-learnt" if log.finished else "too-short"
        return Learning(status, "No update has been counted, so the model is untrained.")
    rounds = f"{log.updated_rounds} round{'s' * (log.updated_rounds > 1)} of updates"
    too_short = Learning("too-short", f"Too short to tell whether the model learns: only {rounds}.")
    if log.updated_rounds < PARTS:
        return too_short
    learning = curves.judge()
    if learning.status != "learnt" and (since := _same_clients_since(log)):
        learning = _Curves(log, since).judge()
        if learning.status in ("not-learnt", "unknown") and not learning.step:
            text = f"The losses before round {since:,} are over other clients, and show no change since."
            learning = Learning("unknown", text)
    warming_up = log.rounds <= (log.run.experiment.local.lr_warmup or 0) and not log.finished
    return too_short if learning.failed and (log.updated_rounds < ROUNDS_TO_FAIL or warming_up) else learning


def was_unstable(log: RunLog, round: int) -> bool:
    """Whether the step size was too large for the whole fleet, already before this round."""
    local, train = log.run.experiment.local, log.curves.get("train_loss", np.zeros((0, 4)))
    before = train[train[:, 0] < round, 3]
    loss_jumped = bool(len(before) and before.max() > JUMP * abs(before[0]))
    return loss_jumped or local.lr > JUMP * USUAL_LR[local.optimizer][1]


def _same_clients_since(log: RunLog) -> int:
    """The round from which the clients' losses can be compared, or 0 if all can."""
    coverage = log.curves.get("coverage")
    if coverage is None and log.metrics:  # The server's test data stays the same.
        return 0
    changes = [round for round, own in log.run.roster.changes.items() if "added" in own or "removed" in own]
    if coverage is not None and (first := np.argmax(coverage[:, 3] >= FULL_COVERAGE * coverage[-1, 3])):
        changes.append(int(coverage[first, 0]))
    return max(changes, default=0)


class _Curves:
    """A run's losses from a round on."""

    def __init__(self, log: RunLog, since: int = 0) -> None:
        self.log, self.since, self.cycle = log, since, log.cycle or log.declared_cycle
        self.train, self.test = self._values("train_loss"), self._values("averaged_loss", "loss")
        local, first_half = log.run.experiment.local, np.abs(self.train[: len(self.train) // 2])
        self.has_tiny_step = local.lr < USUAL_LR[local.optimizer][0] / JUMP
        self.has_spike = bool(len(first_half) and self.train.max() > SPIKE * np.median(first_half))
        self.has_start = "first_metrics" in log.run.metadata
        self.starts_trained = bool(log.run.experiment.start_from)

    def _values(self, *names: str) -> Floats:
        """The first of these curves that the run has, from the untrained model if that was recorded."""
        curves = self.log.curves
        points = next((curves[name] for name in names if name in curves), np.zeros((0, 4)))
        values = points[np.searchsorted(points[:, 0], self.since) :, 3]
        first = self.log.run.metadata.get("first_metrics", {}).get(names[-1])
        return (values if first is None or not len(values) else np.append(first, values)).clip(-1e100, 1e100)

    def judge(self) -> Learning:
        if len(self.test) > 1:
            return self._from_evaluations()
        if len(self.train) >= PARTS:
            return self._from_training_loss()
        return Learning("unknown", "The ledger has no losses, so it cannot tell whether the model learnt.")

    def _from_evaluations(self) -> Learning:
        test, late, step = self.test, self.log.late_metrics, self._step_to_blame()
        start, end = float(test[0]), min(late.get(name, test[-1]) for name in ("loss", "averaged_loss"))
        fell, change = _fall(start, end), f"the test loss went from {start:.3g} to {end:.3g}"
        gained, lost = 0.0, math.inf
        if len(accuracies := self._values("averaged_accuracy", "accuracy")):
            accuracy = max(late.get(name, accuracies[-1]) for name in ("accuracy", "averaged_accuracy"))
            gained, lost = accuracy - accuracies[0], _parts(accuracies).max() - accuracy
            shown, failure = format_metric("accuracy", accuracy), "The model did not learn: its accuracy"
            ranks = any(value > CLEAR_AUC for name, value in late.items() if name.endswith("auc"))
            if not ranks and _is_chance(accuracy, end, _classes(self.log.run)):
                return Learning("not-learnt", f"{failure} of {shown} is chance.", step)
            # Only a model that is wrong with great confidence loses so much loss and gains no accuracy.
            confident = fell > MOVED or end > FAR_WORSE * (1 - math.log(max(accuracy, 1e-9)))
            if not ranks and accuracy < POOR_ACCURACY and gained < FLAT_ACCURACY and confident:
                return Learning("not-learnt", f"{failure} stayed at {shown}.", "smaller")
            change += f", and the accuracy from {format_metric('accuracy', accuracies[0])} to {shown}"
        # Noise can raise the loss this much and still leave a gain in accuracy.
        if self.has_start and not self.starts_trained and end > FAR_WORSE * start > 0:
            return Learning("worse", f"The model got worse: {change}.", "smaller")
        if lost >= FLAT_ACCURACY and (worse := self._worsening(end)):
            return worse
        if fell >= FLAT or gained >= CLEAR_GAIN:
            if self._creeps() and fell < CLEAR:
                return Learning("slow", f"The model learns slowly, and is far from done: {change}.", "larger")
            return Learning("learnt", f"The model learnt: {change}.", None, _keeps_falling(test))
        if self.starts_trained:
            return Learning("not-learnt", f"The model is no better than the one it started from: {change}.")
        fits = self._training_fell()
        if fits and not self.has_spike and fell < -WORSE and not self.has_start:
            return Learning("overfits", f"The model overfits: {change}, while the training loss fell.")
        if self.has_start or step:
            return Learning("not-learnt", f"The model did not learn: {change}.", step)
        if fits:
            return Learning("learnt", f"The model learnt before its first evaluation, and then {change}.")
        text = f"From the first evaluation on, {change}. The model may have learnt all it can before then."
        return Learning("unknown", text)

    def _step_to_blame(self) -> StepChange | None:
        """A flat loss alone is no evidence, since a model that has learnt all that it can has one too."""
        if self.has_spike or (self.has_start and self.test.max() > OVERSHOOT * self.test[0] > 0):
            return "smaller"
        return "larger" if self._creeps() or (self.has_tiny_step and not self._training_fell()) else None

    def _creeps(self) -> bool:
        """Whether the loss falls steadily to the end. Where noise moves it too, a larger step adds more."""
        quiet = bool(self.cycle) or _steadiness(self._values("loss")) >= STEADY_WITH_NOISE
        return quiet and len(self.test) > 3 and _keeps_falling(self.test, STEADY)

    def _worsening(self, end: float) -> Learning | None:
        """The verdict if the test loss has risen from its best."""
        test, parts = self.test, _parts(self.test)
        best = min(float(parts.min()), float(test[0]))
        noise = float(np.median(np.abs(np.diff(test[len(test) // 2 :])))) if len(test) > 3 else 0.0
        if _fall(end, best) < WORSE or end - best < max(3 * noise, FLAT * abs(test[0])):
            return None
        rise, stable = f"its test loss rose from {best:.3g} to {end:.3g}", False
        if len(self.train) >= PARTS and not self.has_spike:
            train = _parts(self.train)
            if _fall(train[parts.argmin() * PARTS // len(parts)], train[-1]) > CLEAR and end < 2 * abs(
                test[0]
            ):
                return Learning("overfits", f"The model overfits: {rise} while the training loss fell.")
            stable = _keeps_falling(train)  # The steps then do what they should.
        return Learning("worse", f"The model got worse: {rise}.", None if stable else "smaller")

    def _from_training_loss(self) -> Learning:
        train, parts = self.train, _parts(self.train, self.cycle)
        start, end, error = float(parts[0]), float(parts[-1]), float(np.abs(np.diff(parts)).mean())
        fell_at_once = train[0] > 2 * SPIKE * max(float(np.median(abs(train))), abs(train[1]))
        if fell_at_once and _parts(train)[1] < (1 + WORSE) * end:
            text = f"The training loss fell from {train[0]:.3g} to {end:.3g} at once, and has stayed there."
            return Learning("unknown", f"{text} Only test data can tell whether the model is good.")
        if self._training_fell():
            text = f"The training loss fell from {max(start, train[0]):.3g} to {end:.3g}."
            return Learning("learnt", f"{text} There is no evaluation to confirm that.")
        if _fall(end, start) > 2 * MOVED and end - start > 3 * error:
            return Learning("worse", f"The training loss rose from {start:.3g} to {end:.3g}.", "smaller")
        if self.starts_trained or not self._is_flat(parts):
            text = "The training loss shows no clear fall, and there is no evaluation."
            return Learning("unknown", f"{text} Give the task test data to see whether the model learns.")
        step: StepChange | None = "larger" if self.has_tiny_step or _keeps_falling(parts, STEADY) else None
        return Learning(
            "not-learnt", f"The model did not learn: the training loss stayed at {end:.3g}.", step
        )

    def _training_fell(self) -> bool:
        """Whether the first round or part is above the second half by more than that half varies."""
        if len(self.train) < PARTS:
            return False
        for values in self.train, _parts(self.train, self.cycle):
            later = values[len(values) // 2 :]
            noise = STANDARD_ERRORS * later.std(ddof=1) if len(later) > 2 else math.inf
            if _fall(values[0], later.mean()) > FLAT and values[0] - later.mean() > noise:
                return True
        fall, error = self._fall_for_each_client()
        return fall - STANDARD_ERRORS * error > FLAT

    def _is_flat(self, parts: Floats) -> bool:
        fall, error = self._fall_for_each_client()
        if abs(fall) + 2 * error < FLAT:
            return True
        settled_in_first_part = max(abs(fall), error) > MOVED
        return not settled_in_first_part and len(parts) > 1 and _fall(parts.max(), parts.min()) < 2 * FLAT

    def _fall_for_each_client(self) -> tuple[float, float]:
        """The relative fall from each client's first loss to its latest, and its standard error, or NaN.

        Unlike the mean of a round, this does not vary with who was asked.
        """
        losses = self.log.updates.losses.summary()
        first, latest = (losses[key][losses["count"] > 1] for key in ("first", "latest"))
        if len(first) <= 3 or not (scale := np.abs(first).mean()):
            return math.nan, math.nan
        falls = ((first - latest) / scale).clip(-1e100, 1e100)
        return float(falls.mean()), float(falls.std(ddof=1) / math.sqrt(len(falls)))


def _keeps_falling(values: Floats, steadiness: float = STEADY_WITH_NOISE) -> bool:
    middle = values[len(values) * 2 // 5 : math.ceil(len(values) * 3 / 5)].mean()
    late = middle - values[-1] > LATE_PROGRESS * (values[0] - values[-1]) > 0
    return bool(late) and _steadiness(values) >= steadiness


def _steadiness(values: Floats) -> float:
    """The net fall, as a share of all movement."""
    changes = np.diff(values)
    return float(-changes.sum() / (np.abs(changes).sum() or 1.0))


def _is_chance(accuracy: float, loss: float, classes: int | None) -> bool:
    """A model that guesses among K classes has the accuracy 1/K, and at best the cross-entropy ln K."""
    guesses = [1 / classes] if classes else []
    if loss > (1 - CLEAR_GAIN) * math.log(2):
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
    losses = np.abs(values)
    if len(losses) < 2:
        return False
    early, middle, late = (third.max(initial=0) for third in np.array_split(losses, 3))
    return bool(losses[-1] > EXPLOSION * max(losses[0], 1) or late > JUMP * middle > JUMP**2 * early > 0)


def _parts(values: Floats, cycle: int | None = None) -> Floats:
    """The means of up to ten equal parts, each of whole cycles if there are any."""
    unit = cycle if cycle and len(values) >= 2 * cycle else 1
    units = values[len(values) % unit :].reshape(-1, unit).mean(1)
    return np.array([part.mean() for part in np.array_split(units, min(PARTS, len(units)))])


def _fall(before: float, after: float) -> float:
    return float((before - after) / (max(abs(before), abs(after)) or 1))
