"""A plan: what stays of each target, as plain data. It is whole before any weight changes."""

from dataclasses import dataclass, field

from torch import Tensor

from ..support.tables import format_table


@dataclass
class Plan:
    """All is by the target's name, and in the indices of the model before the change."""

    #: Which items stay.
    keep: dict[str, Tensor]
    #: The items' scores, for a layout that stores the best first.
    scores: dict[str, Tensor] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = [[name, f"{keep.numel():,}", f"{int(keep.sum()):,}"] for name, keep in self.keep.items()]
        return format_table(["target", "size", "kept"], rows)
