"""Measures a site's models on its held-out examples, with intervals."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedtide_client.data.batches import BatchSampler
from fedtide_client.errors import Attempt
from fedtide_client.model.local_model import LocalModel
from fedtide_client.personal.rows import PARTS, Outcome, deal, groups_of, run_parts
from fedtide_proto import intervals
from fedtide_proto.intervals import Floats, Interval
from fedtide_proto.messages.results import Choice, Model, SiteResult, column
from fedtide_proto.model_layout import ModelState
from fedtide_proto.score_counts import ScoreCounts, exact_auc

Estimates = dict[str, tuple[float, Interval | None]]


class Scorer:
    def __init__(
        self,
        model: LocalModel,
        sampler: BatchSampler,
        evaluate: Callable[[ModelState], Mapping[str, float]],
        batch_size: int,
        threshold: float,
        is_described: bool,
    ) -> None:
        """`evaluate` gives the exact metrics on the examples of `sampler`."""
        self._model, self._sampler, self._evaluate = model, sampler, evaluate
        self._batch_size, self._threshold, self._is_described = (
            batch_size,
            threshold,
            is_described,
        )
        self._count = sampler.examples.count
        self._parts = deal(sampler.examples, np.arange(self._count), PARTS)
        self._groups = groups_of(sampler.examples)[np.concatenate(self._parts)]
        self._independent = (int(self._groups.max()) + 1) / self._count

    def score(self, chosen: Choice, states: Mapping[Choice, ModelState]) -> SiteResult:
        result = SiteResult(model=chosen, examples=self._count)
        scored = {name: self._measure(state) for name, state in states.items()}
        models: dict[Model, Choice] = {"delivered": chosen, **{name: name for name in states}}
        for model, name in models.items():
            estimates, counts, outcome = scored[name]
            if "alone" in scored and model in ("delivered", "shared"):
                alone, _, other = scored["alone"]
                gain = intervals.of_mean(other.losses - outcome.losses, outcome.weights)
                estimates = estimates | {"gain": (alone["loss"][0] - estimates["loss"][0], gain)}
            for metric, (value, interval) in estimates.items():
                if math.isfinite(value):
                    result.add(column(model, metric), value, interval)
            if counts and counts.bins.any():
                result.counts[model] = counts.to_list()
        return result

    def _measure(self, state: ModelState) -> tuple[Estimates, ScoreCounts | None, Outcome]:
        metrics = self._evaluate(state)
        outcome = run_parts(self._model, state, self._sampler, self._parts, self._batch_size)
        # A loss that is no mean over examples, such as a contrastive one, is another thing on a small part.
        total, weight = outcome.losses @ outcome.weights, outcome.weights.sum()
        if not math.isclose(total, metrics["loss"] * weight, rel_tol=0.02, abs_tol=1e-6):
            outcome = outcome._replace(losses=outcome.losses * math.nan)
        loss = intervals.of_mean(outcome.losses, outcome.weights)
        known: Estimates = {"loss": (metrics["loss"], _within(loss, outcome.losses))}
        counts, hides_auc = None, False
        if (accuracy := metrics.get("accuracy", math.nan)) <= 1:
            lowest, _ = share = intervals.of_share(accuracy, self._count * self._independent)
            known["accuracy"] = accuracy, share
            if loss := known["loss"][1]:  # A few easy rows show no error, and each would cost at least ln 2.
                unseen = metrics["loss"] + (accuracy - lowest) * math.log(2)
                known["loss"] = metrics["loss"], (loss[0], max(loss[1], unseen))
            if outcome.scores and (found := _probabilities(*outcome.scores, metrics["loss"])):
                counts = self._count_scores(*found, known)
                hides_auc = counts is None
        estimates: Estimates = {}
        for name, value in metrics.items():
            if hides_auc and "auc" in name.lower():
                continue
            same = known.get("auc" if "auc" in name.lower() else name)
            is_known = same is not None and math.isclose(same[0], value, abs_tol=1e-4)
            estimates[name] = value, same[1] if same and is_known else self._jackknife(name, value, outcome)
        return estimates | {name: own for name, own in known.items() if name not in metrics}, counts, outcome

    def _count_scores(
        self, scores: Floats, positive: NDArray[np.bool_], binary: bool, estimates: Estimates
    ) -> ScoreCounts | None:
        labelled = ~np.isnan(scores)
        scores, positive, groups = scores[labelled], positive[labelled], self._groups[labelled]
        least = self._model.task.min_rows
        counts = ScoreCounts.of(scores, positive, groups, self._threshold if binary else None, least)
        found = counts.metrics(self._independent)
        if binary and 0 < (positives := int(positive.sum())) < len(positive):
            area, sizes = exact_auc(scores, positive), np.array([positives, len(positive) - positives])
            found["auc"] = area, intervals.of_auc(area, *(sizes * self._independent))
        sides = {"sensitivity": positive, "specificity": ~positive} if binary else {}
        if rare := [name for name, side in sides.items() if 0 < len(set(groups[side])) < least]:
            # These would tell how the model did on a few people, and the intervals how many they are.
            kept = () if self._is_described else ("auc", *sides.keys() - rare)
            found = {name: (found[name][0], None) for name in kept if name in found}
        estimates |= found
        return None if rare and self._is_described else counts

    @torch.no_grad()
    def _jackknife(self, name: str, value: float, outcome: Outcome) -> Interval | None:
        """Any metric's interval, from how it changes when each part is left out."""
        metric: Any = self._model.task.metrics.get(name)
        if metric is None or outcome.scores is None or len(self._parts) < 2 or not math.isfinite(value):
            return None
        sizes, (outputs, targets) = np.array(list(map(len, self._parts))), outcome.scores
        part_of = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(outputs.device)
        with Attempt():
            metric = deepcopy(metric).to(outputs.device) if isinstance(metric, nn.Module) else metric
            without = [float(metric(outputs[part_of != n], targets[part_of != n])) for n in range(len(sizes))]
            parts = (self._count * value - (self._count - sizes) * np.array(without)) / sizes
            shift = value - np.average(parts, weights=sizes)
            return _within(intervals.of_mean(parts + shift, sizes.astype(float)), parts)
        return None


def _within(interval: Interval | None, parts: Floats) -> Interval | None:
    """What is never negative has no negative mean."""
    return (max(0.0, interval[0]), interval[1]) if interval and parts.min() >= 0 else interval


def _probabilities(
    outputs: Tensor, targets: Tensor, loss: float
) -> tuple[Floats, NDArray[np.bool_], bool] | None:
    """A classifier's scores, NaN without a label, which rows are positive, and whether it has two classes."""
    outputs = outputs.cpu().double().reshape(len(outputs), -1)
    labels = targets.cpu().reshape(len(targets), -1)
    labels = labels[:, 0].long() if labels.shape[1] == 1 else labels.argmax(1)
    if labels.max() < 0 or not outputs.isfinite().all() or labels.max() >= max(2, outputs.shape[1]):
        return None
    if outputs.shape[1] == 1:  # A probability or its log odds, whichever gives a loss nearer to the task's.
        readings = [outputs.sigmoid(), *([outputs] if ((outputs >= 0) & (outputs <= 1)).all() else [])]
        target = labels[:, None].double().clamp(0)
        score = min(readings, key=lambda own: abs(nn.functional.binary_cross_entropy(own, target) - loss))
        outputs = torch.cat([1 - score, score], 1)
    elif not ((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all()):
        outputs = outputs.softmax(1)
    outputs = outputs.masked_fill(labels[:, None] < 0, math.nan)
    if outputs.shape[1] == 2:
        return outputs[:, 1].numpy(), (labels == 1).numpy(), True
    confidence, predicted = outputs.max(1)
    return confidence.numpy(), (predicted == labels).numpy(), False
