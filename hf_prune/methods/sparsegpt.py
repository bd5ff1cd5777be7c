"""SparseGPT (Frantar and Alistarh, arXiv 2301.00774): prune column by column, and let later columns make up for it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..allocation.selection import select_pattern, select_weights
from ..config import PruningConfig, register_method
from ..structures.refit import damped_cholesky
from ..structures.weights import WeightTarget
from ..support.checks import check_fraction, check_integer
from ..support.errors import PruningError


@dataclass(kw_only=True)
class SparseGPTConfig(PruningConfig):
    """Picks weights by w^2 / [H^-1]_jj, and updates the rest to keep each layer's outputs.

    Args:
        damping: Added to the Hessian's diagonal, as a share of its mean. It grows until the Hessian can be factored.
        block_size: The zeros of this many columns are chosen at once.
    """

    structures = ("weight", "N:M")
    statistics = ("covariance",)

    damping: float = 0.01
    block_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        self.damping = check_fraction("damping", self.damping)
        self.block_size = check_integer("block_size", self.block_size, 1)
        if self.scope != "layer":
            raise PruningError('SparseGPT solves one layer at a time, so its scope is "layer".')

    def default_scope(self) -> str:
        return "layer"


@register_method("sparsegpt", SparseGPTConfig, solves=True)
def solve(target: WeightTarget, statistics: Mapping[str, Tensor], config: SparseGPTConfig) -> Tensor:
    # The upper Cholesky factor of the inverse Hessian is the inverse of the Hessian's factor taken from the far end.
    hessian = statistics["covariance"].flip(1, 2)
    identity = torch.eye(hessian.shape[-1], device=hessian.device)
    factor = torch.linalg.solve_triangular(damped_cholesky(hessian, config.damping).flip(1, 2), identity, upper=True)
    columns = target.weight.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dead = columns == 0
    diagonal = factor.diagonal(dim1=1, dim2=2)[..., None]
    inputs, run = columns.shape[1], config.pattern[1] if config.pattern else 1
    step = max(config.block_size // run, 1) * run
    wanted, removed = round((config.sparsity or 0) * target.size), 0

    def saliency(first: int, last: int) -> Tensor:
        return (columns[:, first:last] / diagonal[:, first:last]).square().masked_fill_(dead[:, first:last], -1)

    for start in range(0, inputs, step):
        end = min(start + step, inputs)
        keep = torch.empty_like(columns[:, start:end], dtype=torch.bool)
        if not config.pattern:
            # Zeros from an earlier pruning stay, so this block's share leaves room for those still to come.
            due = min(round(wanted * end / inputs), wanted - int(dead[:, end:].sum())) - removed
            scores = saliency(start, end)
            [keep] = select_weights([scores.detach], min(max(due, int(dead[:, start:end].sum())), scores.numel()))
            removed += int((~keep).sum())
        errors = torch.empty_like(columns[:, start:end])
        for column in range(start, end):
            offset = column - start
            if config.pattern and offset % run == 0:
                keep[:, offset : offset + run] = select_pattern(saliency(column, column + run).mT, *config.pattern).mT
            lost = columns[:, column] * ~keep[:, offset]
            errors[:, offset] = lost / diagonal[:, column]
            columns[:, column] -= lost
            columns[:, column + 1 : end].addcmul_(
                factor[:, column, column + 1 : end, None], errors[:, offset, None], value=-1
            )
        columns[:, end:] -= factor[:, start:end, end:].mT @ errors
    return columns.mT
