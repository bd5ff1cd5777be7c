"""Routing other than "each token goes through the whole of its top k experts"."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def routes_of_scaled_rows(rows: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """An index and a weight for each row that Llama 4 gives its experts. Rows that it did not route are zero."""
    owners = torch.arange(experts, device=rows.device).repeat_interleave(len(rows) // experts)
    return torch.where(rows.any(1), owners, experts)[:, None], torch.ones_like(rows[:, :1])


@dataclass(frozen=True)
class ChildRouting:
    """Each group of atoms is a child of its expert, and a token takes as many children as it did before pruning.

    It takes them from its experts in the router's order. An expert's atoms are stored best first.
    """

    top_k: int
    group_size: int
    #: The width of every expert before pruning.
    full_width: int
    #: Whether the router's weights add up to 1 over the top k.
    normalises: bool

    @property
    def budget(self) -> int:
        return self.top_k * -(-self.full_width // self.group_size)

    def _children(self, widths: Sequence[int]) -> Tensor:
        return -(-torch.tensor(widths, device="cpu") // self.group_size)

    def candidates(self, widths: Sequence[int]) -> int:
        """How many experts the router must rank, so that even the narrowest ones fill the budget."""
        return min(int((self._children(widths).sort().values.cumsum(0) < self.budget).sum()) + 1, len(widths))

    def __call__(self, widths: Sequence[int], ranked: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the ranked candidates: the experts that run, their weights, and the most atoms that each may use."""
        children = self._children(widths).to(ranked.device)[ranked]
        left = self.budget - (children.cumsum(1) - children)
        if self.normalises and ranked.shape[1] > self.top_k:
            weights = weights.float() / weights[:, : self.top_k].float().sum(1, keepdim=True)
        return torch.where(left > 0, ranked, len(widths)), weights, left * self.group_size
