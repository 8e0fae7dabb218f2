"""Whose weight to lower, found from the inner products of the clients' vectors alone.

f clients can shift a mean only by adding variance along that shift. So, as in the spectral filter of
Diakonikolas et al. (2017, arXiv 1703.00893), weight is taken from the vectors that lie furthest out along the
directions of largest variance. All such directions count at once (Dong, Hopkins and Li, 2019, arXiv
1906.11366), which spreads the cost over the honest clients if nobody attacks.

A small but steady push hides among the honest clients' differences, and yet adds up. So the filter runs a
second time, on the vectors' directions alone, with four more coordinates in which honest clients hardly
differ. Each run removes weight of its own, so honest clients that stand out in one cannot shield attackers.
"""

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats
from fedtide_strategies.stages.robust.bounds import top_share

REMOVED = 1.15
"""Each run removes this many times the attackers' share, since some of that falls on honest clients."""
CUT = 0.6
"""The share of its weight that the client which is furthest out loses in one pass."""
DRIFT, MODEL, GROUP, OPPOSITION = 0.1, 0.03, 0.03, 0.15
"""A usual client's squared offset in each added coordinate, beside directions of length 1."""
RIDGE = 0.5
"""In the search for a group, directions along which the squares sum to less than this count less."""
_SEARCH_STEPS = 3
_MOST_OFFSETS = 1e3
_MOST_PASSES = 60
_SHORTEST = 0.05
"""A vector under this share of the usual length counts as short, and not by its direction alone."""
_MOST_REMOVED = 0.49
"""So that the two runs leave some weight in common."""


def kept_weights(recent: Floats, steady: Floats, traits: Floats, weights: Floats, attackers: int) -> Floats:
    """What is left of the `weights`, which sum to 1.

    `recent` has the inner products of the clients' last vectors, and `steady` those of their stand-ins. The
    rows of `traits` are the stand-ins' parts along the model's drift and the model, and the `opposition`.
    """
    # In torch, whose number of threads is fixed, so that runs repeat.
    plain, (steady_cosines, lengths) = _scaled(torch.tensor(recent)), _cosines(torch.tensor(steady))
    drift, model, opposed = torch.tensor(traits)
    added = (
        (DRIFT, _offsets(drift / lengths)),
        (MODEL, _offsets(model / lengths)),
        (GROUP, _offsets(_along_most_separate(steady_cosines, attackers))),
        (OPPOSITION, _offsets(opposed).clip(0)),
    )
    extended = _cosines(plain)[0] + sum(share * torch.outer(offsets, offsets) for share, offsets in added)
    removed = min(REMOVED * top_share(weights, attackers), _MOST_REMOVED)
    return np.asarray(
        torch.minimum(*(_filtered(own, torch.tensor(weights), removed) for own in (plain, extended)))
    )


def opposition(recent: Floats, attackers: int) -> Floats:
    """How hard most clients pull against each one's direction, as they do against an attack that works."""
    products, cut = _scaled(torch.tensor(recent)), min(attackers, (len(recent) - 1) // 2)
    usual = torch.from_numpy(np.sort(products.numpy())[:, cut : len(recent) - cut]).mean(1)
    return np.asarray(-usual / products.diagonal().clip(1e-12).sqrt())


def _filtered(products: Tensor, weights: Tensor, removed: float) -> Tensor:
    """Each vector is seen shorter as its weight falls, so only one that is far out loses all.

    An honest client without weight would otherwise be served ever worse, and so stand out ever more.
    """
    left = weights
    for _ in range(_MOST_PASSES):
        shrunk = (left / weights).sqrt()
        scores = _outlier_scores(products * shrunk * shrunk[:, None], left / left.sum())
        if not scores.max() > 0:
            break
        cuts = left * scores * (CUT / scores.max())
        if (total := float(cuts.sum())) >= removed:
            return left - cuts * (removed / total)
        left, removed = left - cuts, removed - total
    return left


def _outlier_scores(products: Tensor, weights: Tensor) -> Tensor:
    """vᵀ C⁵ v for each centred vector v, where C is the weighted covariance."""
    centred = _centred(products, weights)
    weighted = centred * weights
    return (weighted @ (weighted @ centred)).square() @ weights


def _along_most_separate(products: Tensor, size: int) -> Tensor:
    """Each vector's part along the direction that best tells some group of `size` from the rest.

    That is the ridge regression of the group's indicator on the vectors. From each client in turn, the search
    takes the group that the last regression ranks highest.
    """
    count = len(products)
    centred = _centred(products, products.new_full((count,), 1 / count))
    fits = smoother = torch.linalg.solve(centred + RIDGE * torch.eye(count), centred)
    for _ in range(_SEARCH_STEPS):
        groups = torch.zeros_like(fits).scatter_(1, fits.topk(min(size, count)).indices, 1)
        fits = groups @ smoother
    return fits[(fits * groups).sum(1).argmax()]  # type: ignore[no-any-return]


def _cosines(products: Tensor) -> tuple[Tensor, Tensor]:
    """The products of the vectors over their lengths, and those lengths."""
    lengths = products.diagonal().clip(0).sqrt()
    lengths = lengths.clip(_SHORTEST * _usual(lengths))
    return products / lengths / lengths[:, None], lengths


def _offsets(values: Tensor) -> Tensor:
    """From the median, in units of the usual offset."""
    offsets = values - values.median()
    return offsets / _usual(offsets.abs())


def _usual(sizes: Tensor) -> float:
    return max(float(sizes.median()), float(sizes.max()) / _MOST_OFFSETS) or 1.0


def _centred(products: Tensor, weights: Tensor) -> Tensor:
    means = products @ weights
    return products - means - means[:, None] + means @ weights


def _scaled(products: Tensor) -> Tensor:
    """In units of the usual squared norm."""
    return products / _usual(products.diagonal())
