"""Random scores: the control that any method must beat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums


@dataclass(kw_only=True)
class RandomConfig(PruningConfig):
    """Removes as much as another method would, under the same rules, chosen by `seed`."""

    structures = ("weight", "N:M", "unit", "expert")


@register_method("random", RandomConfig)
def score(target: Target, statistics: TargetSums, config: RandomConfig) -> Tensor:
    """Where structures are mixed, a larger unit scores higher, so that each parameter is as likely to go."""
    return torch.rand(target.shape) * (target.unit_parameters() if len(config.chosen_structures()) > 1 else 1)
