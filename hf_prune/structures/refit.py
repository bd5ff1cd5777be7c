"""Least squares: letting the units that stay stand in for those that go."""

import torch
from torch import Tensor

from ..support.errors import PruningError

_DAMPING = 0.01
#: A fit is held back as if this many further tokens for each unit had shown no unit to say anything of another.
_PRIOR_TOKENS = 12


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


def fit_rows(rows: Tensor, covariance: Tensor, kept: Tensor, tokens: int, has_outliers: bool) -> None:
    """Replace each removed input by its best linear guess from the kept ones, whose rows of weights change in place.

    Zeros stay. With `has_outliers`, a few inputs may be huge, as in a transformer, so the median sets the scale.
    """
    energies = covariance.diagonal()[kept]
    if kept.all() or not energies.any():
        return
    among_kept, old = covariance[kept], rows[kept].float()
    shortage = len(rows) / tokens  # with few tokens for each input, the fit is mostly noise
    if has_outliers:
        damping = max(_PRIOR_TOKENS * shortage, _DAMPING) * float(energies[energies > 0].median() / energies.mean())
    else:
        damping = _DAMPING * max(10 * shortage, 1)
    factor = damped_cholesky(among_kept[:, kept], damping)
    guess = torch.cholesky_solve(among_kept[:, ~kept], factor)
    rows[kept] = (old + (guess @ rows[~kept].float()) * old.ne(0)).to(rows.dtype)
