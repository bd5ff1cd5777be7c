"""How closely an exported model's outputs follow those of the model."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Agreement:
    """Sums for one output, over the batches so far."""

    predictions: int = 0
    same_choices: int = 0
    #: The probability that moved between classes. It is as good a guide as the choices, and near ties do not upset it.
    moved_probability: float = 0
    squared_error: float = 0
    squares: float = 0

    def add(self, expected: Tensor, found: Tensor, is_logits: bool) -> None:
        same = expected == found  # infinities too
        self.squared_error += float(torch.where(same, 0, found - expected).square().sum())
        self.squares += float(expected.nan_to_num(posinf=0, neginf=0).square().sum())
        if is_logits:
            self.predictions += expected[..., 0].numel()
            self.same_choices += int((expected.argmax(-1) == found.argmax(-1)).sum())
            self.moved_probability += float((expected.softmax(-1) - found.softmax(-1)).abs().sum()) / 2

    @property
    def relative_error(self) -> float:
        return (self.squared_error / (self.squares or 1)) ** 0.5

    def is_within(self, moved_probability: float, relative_error: float) -> bool:
        """Logits are held to the first bound, and any other output to the second. NaN is within neither."""
        if self.predictions:
            return self.moved_probability / self.predictions <= moved_probability
        return self.relative_error <= relative_error

    def __str__(self) -> str:
        if not self.predictions:
            return f"a relative error of {self.relative_error:.2g}"
        return (
            f"the same top choice in {self.same_choices / self.predictions:.1%} of {self.predictions:,} predictions, "
            f"and {self.moved_probability / self.predictions:.1%} of the probability moved"
        )


def describe(agreements: Mapping[str, Agreement]) -> str:
    return "; ".join(f"for {name}, {agreement}" for name, agreement in agreements.items())
