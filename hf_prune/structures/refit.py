"""Least squares: letting the units that stay stand in for those that go."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.errors import PruningError
from .base import Target, UnitTarget
from .dense import DenseUnits
from .experts import ExpertAtoms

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


def refit_input(target: Target) -> Target | None:
    """The target whose "covariance" the units' refit needs, if they can be refitted."""
    if isinstance(target, ExpertAtoms):
        # The covariances of wider experts outweigh the experts, and take more tokens than calibration gives them.
        return target if max(target.widths) <= target.slots()[-1].tensor.numel() // target.size else None
    return target.consumer if isinstance(target, DenseUnits) else None


def refitted_weights(target: Any, statistics: Mapping[str, Tensor], keep: Tensor) -> Tensor:
    """The tensor that reads the units, with each removed one replaced by its best linear guess from the kept ones."""
    old = target.slots()[-1].tensor
    covariance, keep = statistics["covariance"].to(old.device), keep.to(old.device)
    if isinstance(target, DenseUnits):
        rows = target.consumer.weight[0].T.clone()
        _fit(rows, covariance[0], keep.repeat_interleave(len(rows) // len(keep)), statistics["tokens"], target)
        return old.new_empty(old.shape).copy_(target.consumer.from_matrices(rows.T[None]))
    rows = target.outgoing().clone()
    experts = (tensor.split(target.widths) for tensor in (rows, covariance, keep, statistics["tokens"]))
    for part, gram, kept, tokens in zip(*experts, strict=True):
        _fit(part, gram[:, : len(part)], kept, tokens, target)
    return target.with_outgoing(rows)


def _fit(rows: Tensor, covariance: Tensor, kept: Tensor, tokens: Tensor, target: UnitTarget) -> None:
    """Add to the kept inputs' rows of weights, in place, what stands in for the others. Zeros stay."""
    energies = covariance.diagonal()[kept]
    if kept.all() or not energies.any():
        return
    among_kept, old = covariance[kept], rows[kept].float()
    shortage = len(rows) / int(tokens[0])  # with few tokens for each input, the fit is mostly noise
    if target.in_transformer:  # a few units have huge activations, so the median sets the scale
        damping = max(_PRIOR_TOKENS * shortage, _DAMPING) * float(energies[energies > 0].median() / energies.mean())
    else:
        damping = _DAMPING * max(10 * shortage, 1)
    factor = damped_cholesky(among_kept[:, kept], damping)
    guess = torch.cholesky_solve(among_kept[:, ~kept], factor)
    rows[kept] = (old + (guess @ rows[~kept].float()) * old.ne(0)).to(rows.dtype)
