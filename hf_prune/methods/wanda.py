"""Wanda (Sun et al., arXiv 2306.11695): a weight's size times the size of its input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums


@dataclass(kw_only=True)
class WandaConfig(PruningConfig):
    """Scores a weight by |w| * ||x||. With scope "layer", the default, every output row loses the same share."""

    statistics = ("activation",)

    def default_scope(self) -> str:
        return "layer"


@register_method("wanda", WandaConfig)
def score(target: Target, statistics: TargetSums, config: WandaConfig) -> Tensor:
    norms = statistics["activation"].sqrt()
    has_rows = len(target.shape) > 1
    scores = target.output_norms() * (norms[:, None] if has_rows else norms)
    if not has_rows or config.scope == "global" or config.pattern:
        return scores
    # One threshold on each weight's rank in its row takes the same share of every row.
    ranks = torch.arange(scores.shape[-1], dtype=scores.dtype, device=scores.device).expand_as(scores)
    return torch.empty_like(scores).scatter_(-1, scores.argsort(stable=True), ranks)
