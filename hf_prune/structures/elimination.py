"""Scoring a sublayer's heads or units by removing them one after another, each time with the rest refitted.

With H the covariance of the output projection's inputs, G that of the probe's gradient at its output, and W its
weights, removing the inputs J and refitting the others costs tr(W_J ([H^-1]_JJ)^-1 W_J' G) / 2.
"""

import numpy as np
import torch
from torch import Tensor

from .refit import damped_cholesky

#: Single units go in about so many rounds, and no more than so many in one.
_ROUNDS, _MOST_AT_ONCE = 48, 256


def elimination_scores(weights: Tensor, covariance: Tensor, sensitivity: Tensor, unit_width: int) -> Tensor:
    """The harm of removing each unit once all cheaper ones are gone. Lower scores went first.

    `weights` is [out, in], `covariance` is the damped H, and `sensitivity` is G. A unit has `unit_width` inputs.
    """
    inverse = torch.cholesky_inverse(damped_cholesky(covariance, 0)).contiguous()
    effects = weights.T @ damped_cholesky(sensitivity, 1e-4)  # a row for each input
    left, order, harms = torch.arange(len(inverse) // unit_width, device=inverse.device), [], []
    at_once = min(max(len(left) // _ROUNDS, 1), _MOST_AT_ONCE)
    while len(left):
        chosen = (
            _cheapest_head(inverse, effects, unit_width)
            if unit_width > 1
            else _cheapest_units(inverse, effects, at_once)
        )
        inputs = (chosen[:, None] * unit_width + torch.arange(unit_width, device=chosen.device)).flatten()
        stays = torch.ones_like(left, dtype=torch.bool).index_fill_(0, chosen, False)
        others = stays.repeat_interleave(unit_width).nonzero()[:, 0]
        factor = damped_cholesky(inverse[inputs][:, inputs], 0)
        coupling = torch.linalg.solve_triangular(factor, inverse[inputs][:, others], upper=False)
        errors = torch.linalg.solve_triangular(factor, effects[inputs], upper=False)
        harms.append(errors.square().reshape(len(chosen), -1).sum(1) / 2)
        order.append(left[chosen])
        inverse = inverse.index_select(0, others).index_select(1, others).addmm_(coupling.T, coupling, alpha=-1)
        effects, left = effects[others].addmm_(coupling.T, errors, alpha=-1), left[stays]
    return _rising(torch.cat(harms).cpu())[torch.cat(order).cpu().argsort()]


def reweighted(covariance: Tensor, mean: Tensor, weighted_moments: Tensor) -> Tensor:
    """The same correlations, with each input's variance taken mainly on the tokens that the predictions depend on.

    A unit that fires on names alone is then worth more to a tagger than one that fires as hard on commas.
    """
    total, first, second = weighted_moments
    if not total.any():
        return covariance
    weighted, plain = (second - 2 * mean * first) / total + mean.square(), covariance.diagonal()
    floor = 1e-3 * plain[plain > 0].median().nan_to_num(nan=1)  # for inputs that hardly vary
    scale = ((weighted.clamp(min=0) + floor) / (plain.clamp(min=0) + floor)).sqrt()
    return covariance * scale * scale[:, None]


def _cheapest_head(inverse: Tensor, effects: Tensor, width: int) -> Tensor:
    heads = len(inverse) // width
    blocks = inverse.view(heads, width, heads, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    errors = torch.linalg.solve_triangular(damped_cholesky(blocks, 0), effects.view(heads, width, -1), upper=False)
    return errors.square().sum((1, 2)).argmin()[None]


def _cheapest_units(inverse: Tensor, effects: Tensor, count: int) -> Tensor:
    """One at a time from a shortlist, so that two units that stand in for each other do not both look cheap."""
    shortlist = (effects.square().sum(1) / inverse.diagonal()).topk(min(2 * count, len(inverse)), largest=False).indices
    small = inverse[shortlist][:, shortlist].cpu().double().numpy()
    products = (effects[shortlist] @ effects[shortlist].T).cpu().double().numpy()
    chosen: list[int] = []
    for _ in range(min(count, len(shortlist))):
        harms = products.diagonal() / small.diagonal().clip(1e-300)
        harms[chosen] = np.inf
        chosen.append(best := int(harms.argmin()))
        shares = small[best] / max(small[best, best], 1e-300)
        change = np.outer(shares, products[best] - products[best, best] * shares / 2)
        products -= change + change.T
        small -= np.outer(shares, small[best])
    return shortlist[chosen]


def _rising(harms: Tensor) -> Tensor:
    """The nearest strictly rising sequence with the same total, so that sorting by it gives the order of removal."""
    from scipy.optimize import isotonic_regression

    levelled = torch.from_numpy(isotonic_regression(harms.double().numpy()).x)
    steps = torch.arange(1, len(harms) + 1, dtype=torch.float64)
    return levelled * (1 + 1e-9 * steps) + 1e-30 * steps
