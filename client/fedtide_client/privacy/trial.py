"""Before a site joins: whether DP-SGD, which takes one example at a time, would train the task as written."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedtide_client.privacy.dp_sgd import single_gradient
from fedtide_client.training.batches import BatchSampler
from fedtide_client.training.local_model import LocalModel
from fedtide_client.training.seeding import seeded
from fedtide_proto.errors import InputError
from fedtide_proto.model_layout import ModelState, leaves

_TRIED_EXAMPLES = 8
_COMPARED_EXAMPLES = 32


def try_single_examples(model: LocalModel, state: ModelState, sampler: BatchSampler) -> None:
    """DP-SGD skips examples that raise, so without this a broken task would train on noise alone."""
    tried = min(sampler.examples.count, _TRIED_EXAMPLES)
    for row in range(tried):
        try:
            with seeded(sampler.seed_for("trial"), model.device):
                single_gradient(model, state, sampler.read(np.array([row]), "trial"))
            return
        except Exception as error:
            if row == tried - 1:
                raise InputError(
                    f"DP-SGD needs the model and the loss to take a batch of one example, and got: {error}"
                ) from error


@torch.no_grad()
def check_objective(model: LocalModel, state: ModelState, sampler: BatchSampler) -> None:
    """Refuse a task whose objective is not the mean of its examples' own losses."""
    if hasattr(getattr(sampler.examples.data, "sampler", None), "weights"):
        raise InputError(
            "DP-SGD draws every example at the same rate, and would ignore the weights of the DataLoader's "
            "sampler. Remove the sampler, and multiply each example's loss by its weight."
        )
    count = sampler.examples.count
    rows = np.random.default_rng(0).choice(count, min(count, _COMPARED_EXAMPLES), replace=False)
    model.load(state, training=False)
    try:
        with seeded(sampler.seed_for("trial"), model.device):
            reader = replace(sampler, augment=None)
            batches = [model.to_device(batch) for batch in reader.read_all([rows, *rows[:, None]], "trial")]
            losses = np.array([float(model.objective(*batch)) for batch in batches])
            again = float(model.objective(*model.to_device(reader.read(rows, "again"))))
    except Exception:
        return  # DP-SGD skips an example that raises, and a model need not work in eval mode.
    whole, singles = losses[0], losses[1:][np.isfinite(losses[1:])]
    if not len(singles) or whole != again:  # A loss that is random in eval mode too cannot be compared.
        return
    slack = 10 * model.tolerance * np.abs(singles).max()
    if any(abs(whole - expected) <= slack for expected in (singles.mean(), singles.sum())):
        return
    # A mean over tokens becomes a mean over sequences, as usual for DP-SGD.
    has_tokens = any(isinstance(t, Tensor) and t.numel() > len(rows) for _, t in leaves(batches[0][1]))
    if not (has_tokens and singles.min() <= whole <= singles.max()):
        raise InputError(
            "DP-SGD takes each example's loss on its own, and this loss is not the mean of those, as with "
            "class weights or a loss over pairs. To weigh classes, write "
            '(weights[target] * F.cross_entropy(output, target, reduction="none")).mean().'
        )
