"""Fisher: how far removing an item moves the model's predictions, from one forward and backward pass.

Each structure has its own estimate, its targets' `harm`. `docs/quality.md` gives the formulas.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..calibration.batches import is_generative, reads_audio
from ..config import PruningConfig, register_method
from ..structures.base import Target, TargetSums

#: Above so many parameters an encoder gets half the text, to keep the wait on a CPU to a few minutes.
_LARGE_ENCODER = 100_000_000


@dataclass(kw_only=True)
class FisherConfig(PruningConfig):
    """Scores a unit by the sum of (a * g)^2 over tokens, and a weight by that of (w * dL/dw)^2.

    For a whole expert, a is its output and the product is a dot product. A transformer's unit is scored mainly
    by the energy of its output, times how sensitive the predictions are to its layer.
    """

    structures = ("weight", "N:M", "unit", "expert", "vocabulary")
    statistics = ("fisher",)
    default_structure = "unit"

    refit: bool = True

    def statistics_for(self, target: Target) -> tuple[str, ...]:
        return target.harm_statistics

    def default_samples(self) -> int:
        if self.trims_vocabulary and not self.has_other_structures:
            return 8192  # tokens are only counted
        return 768 if self.has_groups else super().default_samples()

    def samples_for(self, model: nn.Module, targets: Sequence[Target]) -> int:
        """An expert sees few of the tokens, and a sublayer all. A clip of sound has several times an image's tokens.

        An image shows few kinds of thing, and a unit that no image wakes looks useless, so images must be many.
        """
        if not all(target.is_sublayer for target in targets):
            return self.default_samples()
        if reads_audio(model):
            return 32
        inputs = getattr(model, "main_input_name", None)
        if is_generative(model) or inputs not in ("input_ids", "pixel_values"):
            return 128
        if inputs == "pixel_values":
            return 512
        return 32 if sum(parameter.numel() for parameter in model.parameters()) > _LARGE_ENCODER else 64


@register_method("fisher", FisherConfig)
def score(target: Target, statistics: TargetSums, config: FisherConfig) -> Tensor:
    return target.harm(statistics)
