"""Fisher: how far removing a unit or a weight moves the model's predictions, from one forward and backward pass.

`docs/quality.md` gives the reason for each term of a unit's score.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config import PruningConfig, register_method
from ..structures.base import Target, UnitTarget
from ..structures.weights import WeightTarget

_OF_UNITS = ("kl_fisher", "kl_gradient", "routed_activation", "routed_tokens")
#: The weights of a unit's own first-order effect, and of its expert's median, beside its output's energy.
_FIRST_ORDER, _UNSEEN = 0.2, 0.5
_FIRST_EXPERTS = 30


@dataclass(kw_only=True)
class FisherConfig(PruningConfig):
    """Scores a unit by the sum of (a * g)^2 over tokens, and a weight by that of (w * dL/dw)^2.

    For a whole expert, a is its output and the product is a dot product. A transformer's unit is scored mainly
    by the energy of its output, times how sensitive the predictions are to its layer.
    """

    structures = ("weight", "N:M", "unit", "expert")
    statistics = ("fisher",)

    structure: str = "unit"
    refit: bool = True

    def wanted_statistics(self) -> tuple[str, ...]:
        return _OF_UNITS if self.structure == "unit" else self.statistics

    def default_samples(self) -> int:
        return 768 if self.structure == "unit" else super().default_samples()


@register_method("fisher", FisherConfig)
def score(target: Target, statistics: Mapping[str, Tensor], config: FisherConfig) -> Tensor:
    if isinstance(target, WeightTarget):
        return target.weight.float().square() * statistics["fisher"]
    if isinstance(target, UnitTarget):
        return _unit_scores(target, statistics) if target.in_transformer else statistics["kl_fisher"]
    return statistics["fisher"]


def _unit_scores(target: UnitTarget, statistics: Mapping[str, Tensor]) -> Tensor:
    # A gradient vanishes where one unit decides a token's meaning, and its energy does not.
    squares = torch.cat([rows.float().square().sum(1) for rows in target.outgoing().split(target.widths)])
    sensitivity = statistics["kl_gradient"].sum() / (statistics["routed_tokens"] * squares).sum().clamp(min=1e-30)
    seen = statistics["routed_activation"] * squares * sensitivity + _FIRST_ORDER * statistics["kl_fisher"]
    # A unit that was silent here may fire on other text, about as often as the others of its expert.
    scores = torch.cat([expert + _UNSEEN * expert.median() for expert in seen.split(target.widths)])
    return scores * _depth_weight(target)


def _depth_weight(target: UnitTarget) -> float:
    """The first layers do things for single tokens, and most tokens are in no calibration text."""
    number = re.search(r"(?<![^.])\d+(?![^.])", target.name)
    if number is None:
        return 1
    # They assemble words from pieces. The very first experts also make a text's first token its attention sink, which
    # gradients do not show, and without which all later predictions fail.
    return _FIRST_EXPERTS if target.routed and number[0] == "0" else 1 + 2 * 0.5 ** int(number[0])
