"""Whose weight to lower, found from the inner products of the clients' vectors alone.

f clients can shift a mean only by adding variance along that shift. So, as in the spectral filter of
Diakonikolas et al. (2017, arXiv 1703.00893), weight is taken from the vectors that lie furthest out along the
directions of largest variance. All such directions count at once (Dong, Hopkins and Li, 2019, arXiv
1906.11366), which spreads the cost over the honest clients if nobody attacks.

A small but steady push hides among the honest clients' differences, and yet adds up. So the filter runs a
second time, with four more coordinates in which honest clients hardly differ. It still runs without them,
because a few honest clients that stand out in those would otherwise take all the blame.
"""

import numpy as np
import torch
from torch import Tensor

from fedtide_strategies.round import Floats
from fedtide_strategies.stages.robust.bounds import top_share

REMOVED = 1.15
"""Each run removes this many times the attackers' share, since some of that falls on honest clients."""
DRIFT, MODEL, GROUP, OPPOSITION = 0.1, 0.03, 0.03, 0.15
"""In each added coordinate, a usual client's squared offset is this share of a usual squared norm."""
RIDGE = 0.5
"""In the search for a group, directions of less variance than this share of a squared norm count less."""
_SEARCH_STEPS = 3
_MOST_OFFSETS = 1e3
_MOST_PASSES = 20
_MOST_REMOVED = 0.49
"""So that the two runs leave some weight in common."""


def kept_weights(recent: Floats, steady: Floats, traits: Floats, weights: Floats, attackers: int) -> Floats:
    """What is left of the `weights`, which sum to 1.

    `recent` has the inner products of the clients' last vectors, and `steady` those of their stand-ins. The
    rows of `traits` are the stand-ins' parts along the model's drift and the model, and the `opposition`.
    """
    # In torch, whose number of threads is fixed, so that runs repeat.
    plain, (drift, model, opposed) = _scaled(torch.tensor(recent)), map(_offsets, torch.tensor(traits))
    group = _offsets(_along_most_separate(_scaled(torch.tensor(steady)), attackers))
    added = (DRIFT, drift), (MODEL, model), (GROUP, group), (OPPOSITION, opposed.clip(0))
    extended = plain + sum(share * torch.outer(offsets, offsets) for share, offsets in added)
    removed = min(REMOVED * top_share(weights, attackers), _MOST_REMOVED)
    return np.asarray(
        torch.minimum(*(_filtered(own, torch.tensor(weights), removed) for own in (plain, extended)))
    )


def opposition(recent: Floats, attackers: int) -> Floats:
    """How hard most clients pull against each one's direction, as they do against an attack that works."""
    products, cut = _scaled(torch.tensor(recent)), min(attackers, (len(recent) - 1) // 2)
    usual = torch.from_numpy(np.sort(products.numpy())[:, cut : len(recent) - cut]).mean(1)
    return np.asarray(-usual / products.diagonal().clip(1e-12).sqrt())


def _filtered(products: Tensor, left: Tensor, removed: float) -> Tensor:
    for turn in range(_MOST_PASSES):
        scores = _outlier_scores(products, left / left.sum()) * (left > 0)
        if not scores.max() > 0:
            break
        # A pass takes all the weight of the worst client. Later ones take that of more, to end the search.
        whole = scores[scores > 0].quantile(1 - turn / _MOST_PASSES * removed)
        cuts = left * (scores / whole).clip(max=1)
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
