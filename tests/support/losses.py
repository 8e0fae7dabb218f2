"""Losses of many kinds."""

import torch
from torch import nn
from torch.nn import functional as F


def ranking(output, target):
    score = output[:, 0]
    return F.softplus(score[:, None] - score)[target[:, None] < target].mean()


def cox(output, target):
    """Each label is a time of death."""
    risk = output[:, 0]
    return (risk.masked_fill(target[:, None] > target, -torch.inf).logsumexp(1) - risk).mean()


def masked_by_hand(output, target):
    mask = target != 1
    return (F.cross_entropy(output, target, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


def weighted(output, target):
    return F.cross_entropy(output, target, output.new_tensor([1.0, 2.0, 10.0]))


LOSSES = {
    "cross-entropy": F.cross_entropy,
    "squared error": lambda output, target: F.mse_loss(output[:, 0], target.to(output.dtype)),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "class weights": weighted,
    "ignored label": nn.CrossEntropyLoss(ignore_index=0),
    "masked by hand": masked_by_hand,
    "ranking": ranking,
    "survival": cox,
}
