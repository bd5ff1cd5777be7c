"""Magnitude: small weights go first."""

from dataclasses import dataclass

from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums


@dataclass(kw_only=True)
class MagnitudeConfig(PruningConfig):
    """Scores a weight by its absolute value, and a unit or expert by the absolute sum of its incoming weights."""

    structures = ("weight", "N:M", "unit", "expert")

    def default_scope(self) -> str:
        return "layer" if self.has_groups else "global"


@register_method("magnitude", MagnitudeConfig)
def score(target: Target, statistics: TargetSums, config: PruningConfig) -> Tensor:
    return target.magnitudes()
