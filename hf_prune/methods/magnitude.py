"""Magnitude: small weights go first."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import UnitTarget
from ..structures.weights import WeightTarget


@dataclass(kw_only=True)
class MagnitudeConfig(PruningConfig):
    """Scores a weight by its absolute value, and a unit or expert by the absolute sum of its incoming weights."""

    structures = ("weight", "N:M", "unit", "expert")

    def default_scope(self) -> str:
        return "layer" if self.structure == "unit" else "global"


@register_method("magnitude", MagnitudeConfig)
def score(target: UnitTarget | WeightTarget, statistics: Mapping[str, Tensor], config: PruningConfig) -> Tensor:
    if isinstance(target, WeightTarget):
        return target.weight.abs()
    return target.incoming().abs().sum(1, dtype=torch.float32)
