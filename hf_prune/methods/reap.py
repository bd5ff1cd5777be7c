"""REAP (Lasby et al., arXiv 2510.13999): router-weighted expert activation pruning."""

from dataclasses import dataclass

from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums


@dataclass(kw_only=True)
class ReapConfig(PruningConfig):
    """Scores an expert by the mean, over the tokens routed to it, of the router's weight times its output's norm."""

    structures = ("expert",)
    statistics = ("routed_norm",)
    default_structure = "expert"


@register_method("reap", ReapConfig)
def score(target: Target, statistics: TargetSums, config: ReapConfig) -> Tensor:
    return statistics["routed_norm"] / statistics["tokens"].clamp(min=1)
