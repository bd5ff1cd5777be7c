"""The compact layout: each layer keeps its own widths, and sparse tensors are stored as a bitmask and values."""

from collections.abc import Sequence

from torch import nn

from ..allocation.plan import Plan
from ..structures.base import Target
from ..structures.units import Grouping
from .base import Layout
from .stored import update_stored_shapes


class Compact(Layout):
    name = "compact"
    follows_routing = True

    def commit(self, model: nn.Module, targets: Sequence[Target], plan: Plan, grouping: Grouping) -> None:
        super().commit(model, targets, plan, grouping)
        sparse = [t.slots()[-1] for t in targets if not self.cuts(t) and _bitmask_saves_bytes(t, plan)]
        update_stored_shapes(model, bitmasks=sparse)

    def notes(self, changes_shapes: bool, has_bitmasks: bool) -> list[str]:
        if changes_shapes:
            return []
        if has_bitmasks:
            return ["Bitmasks shrink the file. In memory the tensors are dense, and only very sparse ones are faster."]
        return ["At this sparsity a bitmask would save nothing, so the tensors are stored dense."]


def _bitmask_saves_bytes(target: Target, plan: Plan) -> bool:
    removed = target.size - int(plan.keep[target.name].count_nonzero())
    return removed * target.slots()[-1].tensor.itemsize > target.size / 8
