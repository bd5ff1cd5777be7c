"""Least squares: letting the units that stay stand in for those that go."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..errors import PruningError
from .dense import DenseUnits

_DAMPING = 0.01


def damped_cholesky(covariance: Tensor, damping: float) -> Tensor:
    """The lower factors of a stack of matrices, after adding to their diagonals as much as they need."""
    scale = covariance.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)
    scale = torch.where(scale > 0, scale, 1)
    for attempt in (damping, *(10.0**power for power in range(-4, 2) if 10.0**power > damping)):
        damped = covariance.clone()
        damped.diagonal(dim1=-2, dim2=-1).add_(attempt * scale)
        factor, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any():
            return factor
    raise PruningError("The covariance of a layer's inputs cannot be factored. Its statistics are damaged.")


def refitted_weights(target: DenseUnits, statistics: Mapping[str, Tensor], keep: Tensor) -> Tensor:
    """The consumer's weights, with each removed input replaced by its best linear guess from the kept ones."""
    weight = target.consumer.weight[0].to(torch.float32, copy=True)
    covariance = statistics["covariance"][0].to(weight.device)
    kept = keep.repeat_interleave(len(covariance) // len(keep)).to(weight.device)
    # With fewer tokens than inputs the fit is mostly noise, so it is held back more.
    damping = _DAMPING * max(1.0, 10 * len(covariance) / max(float(statistics["tokens"][0]), 1.0))
    rows = covariance[kept]
    update = torch.cholesky_solve(rows[:, ~kept] @ weight[:, ~kept].T, damped_cholesky(rows[:, kept], damping))
    weight[:, kept] += update.T * weight[:, kept].ne(0)
    return weight[None]
