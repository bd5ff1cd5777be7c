"""Fisher: the sum over tokens of the squared first-order change in the loss."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target
from ..structures.weights import WeightTarget


@dataclass(kw_only=True)
class FisherConfig(PruningConfig):
    """Scores a unit by the sum of (a * dL/da)^2 over tokens, and a weight by that of (w * dL/dw)^2.

    For a whole expert, a is its output and the product is a dot product.
    """

    structures = ("weight", "N:M", "unit", "expert")
    statistics = ("fisher",)

    structure: str = "unit"
    refit: bool = True


@register_method("fisher", FisherConfig)
def score(target: Target, statistics: Mapping[str, Tensor], config: FisherConfig) -> Tensor:
    if isinstance(target, WeightTarget):
        return target.weight.float().square() * statistics["fisher"]
    return statistics["fisher"]
