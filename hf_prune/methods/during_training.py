"""What the methods that prune during training have in common."""

from dataclasses import dataclass

from ..config import PruningConfig
from ..layouts import layout_for
from ..support.errors import PruningError


@dataclass(kw_only=True)
class TrainingConfig(PruningConfig):
    """`apply_pruning` prepares the model, and `PruningCallback` prunes it as it trains."""

    structures = ("weight", "unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        structure, *others = self.chosen_structures()
        if self.measure != "sparsity" or others or structure.needs_probe:
            raise PruningError(f"{type(self).__name__} takes a sparsity of weights or of units. Prune in one shot.")
        if self.refit:
            raise PruningError(f"{type(self).__name__} trains the weights, so it has no use for refit.")
        if layout_for(self.layout, self.routing).needs_scores:
            raise PruningError(f'{type(self).__name__} has no routing="child". Prune in one shot, then train.')

    def prunes_whole_experts(self) -> bool:
        return False

    def default_scope(self) -> str:
        return "layer" if self.has_groups else "global"


def check_one_shot(config: PruningConfig) -> None:
    if isinstance(config, TrainingConfig):
        raise PruningError(f"{config.method} prunes during training. Use `hf-prune run` with a recipe that trains.")
