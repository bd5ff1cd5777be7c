"""HEAPr (Li et al., arXiv 2509.22299).

The paper's score is mean(a^2) * w'Gw, with G the covariance of the gradient at the expert's output. As w'Gw is
mean((dL/da)^2), one forward and one backward pass give it, with no matrix per expert.
"""

from dataclasses import dataclass

from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums


@dataclass(kw_only=True)
class HeaprConfig(PruningConfig):
    """Scores a unit by mean(a^2) * mean((dL/da)^2), over the tokens that reach its expert."""

    structures = ("unit",)
    statistics = ("activation", "gradient")
    default_structure = "unit"


@register_method("heapr", HeaprConfig)
def score(target: Target, statistics: TargetSums, config: HeaprConfig) -> Tensor:
    tokens = statistics["tokens"].clamp(min=1)
    return (statistics["activation"] / tokens) * (statistics["gradient"] / tokens)
