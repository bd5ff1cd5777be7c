"""Gradual magnitude pruning (Zhu and Gupta, arXiv 1710.01878)."""

from dataclasses import dataclass

from ..config import register_method
from ..support.checks import check_fraction, check_integer
from ..support.errors import PruningError
from . import magnitude
from .during_training import TrainingConfig


@dataclass(kw_only=True)
class GradualConfig(TrainingConfig):
    """Sparsity follows a cubic curve, steep at first, from 0 to `sparsity`.

    Args:
        start: The share of training before the curve begins.
        end: The share of training at which it reaches `sparsity`.
        updates: How many times the mask grows on the way.
    """

    start: float = 0.05
    end: float = 0.7
    updates: int = 30

    def __post_init__(self) -> None:
        super().__post_init__()
        self.start, self.end = check_fraction("start", self.start), check_fraction("end", self.end)
        self.updates = check_integer("updates", self.updates, 1)
        if self.start >= self.end:
            raise PruningError(f"start ({self.start}) must come before end ({self.end}).")


register_method("gradual", GradualConfig)(magnitude.score)
