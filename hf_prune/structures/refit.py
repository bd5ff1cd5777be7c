"""Least squares: letting the units that stay stand in for those that go."""

import torch
from torch import Tensor

from ..support.errors import PruningError

_GRAM_BLOCK = 256
_DAMPING = 0.01
#: A fit is held back as if this many further tokens for each unit had shown no unit to say anything of another.
_PRIOR_TOKENS = 12
#: The same for a sublayer, and how many more if its refit also corrects all the drift, which overfits sooner.
_SUBLAYER_PRIOR_TOKENS, _DRIFT_PRIOR_TOKENS = 1, 8


def add_lower_gram(total: Tensor, x: Tensor) -> None:
    """Add x'x on and below the diagonal, which is little more than half the work of all of it."""
    for start in range(0, x.shape[-1], _GRAM_BLOCK):
        end = start + _GRAM_BLOCK
        total[..., start:end, :end] += x[..., start:end].mT @ x[..., :end]


def mirror_lower(matrix: Tensor) -> Tensor:
    return matrix.tril_().add_(matrix.tril(-1).mT)


def damped_cholesky(covariance: Tensor, damping: float) -> Tensor:
    """The lower factors of a stack of matrices, after adding to their diagonals as much as they need."""
    scale = covariance.diagonal(dim1=-2, dim2=-1).abs().mean(-1, keepdim=True)  # rounding can make one negative
    scale = torch.where(scale > 0, scale, 1)
    for attempt in (damping, *(10.0**power for power in range(-4, 4) if 10.0**power > damping)):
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


def with_ridge(covariance: Tensor, tokens: float, drift_share: float = 0) -> Tensor:
    """A sublayer's covariance, held back as if further tokens had shown no input to say anything of another."""
    energies = covariance.diagonal()
    typical = energies[energies > 0].median().nan_to_num(nan=1)  # a few inputs may be huge
    prior_tokens = _SUBLAYER_PRIOR_TOKENS + drift_share * _DRIFT_PRIOR_TOKENS
    ridge = prior_tokens * len(energies) / tokens * typical + 3e-3 * energies.clamp(min=0)
    return covariance + torch.diag(ridge)


class Regression:
    """Sums for the change to a linear layer that best makes up for its errors."""

    def __init__(self, inputs: int, outputs: int, device: torch.device) -> None:
        shapes = {"xx": (inputs, inputs), "xe": (inputs, outputs), "x": (inputs,), "e": (outputs,), "tokens": ()}
        self.sums = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}

    def add(self, inputs: Tensor, errors: Tensor) -> None:
        x, errors = inputs.to(self.sums["x"]), errors.to(self.sums["x"])
        add_lower_gram(self.sums["xx"], x)
        self.sums["xe"].addmm_(x.T, errors)
        self.sums["x"] += x.sum(0)
        self.sums["e"] += errors.sum(0)
        self.sums["tokens"] += len(x)

    def solve(self, with_bias: bool, token_worth: float, drift_share: float) -> tuple[Tensor, Tensor]:
        """The changes to the weights, as [in, out], and to the bias."""
        tokens = max(int(self.sums["tokens"]), 1)
        mean_input, mean_error = (self.sums[name] / tokens * with_bias for name in ("x", "e"))
        covariance = mirror_lower(self.sums["xx"]) / tokens - mean_input.outer(mean_input)
        change = self.sums["xe"] / tokens - mean_input.outer(mean_error)
        if len(covariance):
            damped = with_ridge(covariance, tokens * token_worth, drift_share)
            change = torch.cholesky_solve(change, damped_cholesky(damped, 0))
        return change, mean_error - mean_input @ change
