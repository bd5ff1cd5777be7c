"""Iterative magnitude pruning: the search for lottery tickets (Frankle and Carbin, arXiv 1803.03635)."""

import math
from dataclasses import dataclass

from ..config import register_method
from ..support.checks import check_choice, check_fraction, check_integer, check_number
from ..support.errors import PruningError
from . import magnitude
from .during_training import TrainingConfig

_CLASSIC_RATE = 0.2


@dataclass(kw_only=True)
class IMPConfig(TrainingConfig):
    """Train, prune, rewind, and again. The dense round and the `rounds` sparse ones share the Trainer's steps evenly.

    Give any two of `sparsity`, `rounds` and `rate`, or one of the first two with the classic rate of 20%.

    Args:
        rounds: How many times to prune.
        rate: The share of what is left that each round removes.
        rewind: Where the survivors go back to: "init", a step number, "threshold" (the weights that first met
            `rewind_threshold`), or "lr" (the weights stay, and only the learning rate starts over).
            Default: "threshold" if there is a `rewind_threshold`, else "init".
        metric: The evaluation metric that thresholds and `max_drop` refer to.
        greater_is_better: Default: true unless the metric's name ends in "loss" or "error".
        rewind_threshold: Keep the weights of the first evaluation that is this good.
        prune_threshold: End each round at the first evaluation that is this good. Missing it stops the search.
        max_drop: Stop the search at a round that ends this much worse than the dense one.
        save_rounds: Save each round's trained model as `_rounds/round-N` in the Trainer's output folder.
    """

    rounds: int | None = None
    rate: float | None = None
    rewind: str | int | None = None
    metric: str = "loss"
    greater_is_better: bool | None = None
    rewind_threshold: float | None = None
    prune_threshold: float | None = None
    max_drop: float | None = None
    save_rounds: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_rounds()
        for name in ("rewind_threshold", "prune_threshold"):
            if getattr(self, name) is not None:
                setattr(self, name, check_number(name, getattr(self, name)))
        if self.max_drop is not None:
            self.max_drop = check_number("max_drop", self.max_drop, 0)
        self.fill_default("rewind", "init" if self.rewind_threshold is None else "threshold")
        if isinstance(self.rewind, str):
            check_choice("rewind, unless it is a step number,", self.rewind, ("init", "threshold", "lr"))
        else:
            self.rewind = check_integer("rewind", self.rewind, 0)
        if (self.rewind == "threshold") != (self.rewind_threshold is not None):
            raise PruningError('rewind="threshold" and rewind_threshold go together.')
        if not isinstance(self.metric, str):
            raise PruningError(f"metric must be the name of an evaluation metric, not {self.metric!r}.")

    @property
    def higher_is_better(self) -> bool:
        is_error = self.metric.endswith(("loss", "error"))
        return not is_error if self.greater_is_better is None else self.greater_is_better

    def _settle_rounds(self) -> None:
        if self.rounds is not None:
            self.rounds = check_integer("rounds", self.rounds, 1)
        rate = _CLASSIC_RATE if self.rate is None else check_fraction("rate", self.rate)
        if rate == 0 or (self.sparsity is None and self.rounds is None):
            raise PruningError("IMPConfig needs a final sparsity or a number of rounds, and a rate above 0.")
        self.fill_default("sparsity", min(1 - (1 - rate) ** (self.rounds or 0), math.nextafter(1, 0)))
        needed = max(math.ceil(math.log1p(-(self.sparsity or 0)) / math.log1p(-rate) - 1e-6), 1)
        self.fill_default("rounds", needed)
        if self.rate is not None and self.rounds != needed:
            raise PruningError(f"At rate={rate}, sparsity={self.sparsity} takes {needed} rounds, not {self.rounds}.")

    def needs_sparsity(self) -> bool:
        return False

    def sparsity_at(self, round_number: int) -> float:
        """The sparsity that a round trains at. Round 0 is dense."""
        assert self.sparsity is not None and self.rounds is not None
        if round_number == self.rounds:
            return self.sparsity
        return (
            1 - (1 - self.rate) ** round_number
            if self.rate
            else 1 - (1 - self.sparsity) ** (round_number / self.rounds)
        )


register_method("imp", IMPConfig)(magnitude.score)
