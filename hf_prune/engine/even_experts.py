"""One shape for all layers of experts: of the counts and widths that meet the goal, the pair that does least harm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ..allocation.selection import select_fewer_and_narrower
from ..config import Goal
from ..layouts.portable import undescribable
from ..record.history import Record
from ..structures.structure import STRUCTURES
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .budget import Scorer, SparsityBudget, Tokens

#: A shape competes if its sparsity is no more than this further from the request than the nearest one's.
_TOLERANCE = 0.015
#: Shapes that may grow in GGUF are left out, unless all others are so much further from the request.
_GGUF_TOLERANCE = 0.03


@dataclass
class _Shape:
    #: How many experts go from each layer.
    dropped: int
    widths: dict[UnitTarget, int]

    @property
    def atoms(self) -> int:
        return sum((len(target.widths) - self.dropped) * width for target, width in self.widths.items())


class EvenExpertsBudget:
    """`wholes` gives, for the atoms of each layer, the target of its whole experts."""

    def __init__(self, model: nn.Module, wholes: Mapping[UnitTarget, UnitTarget], goal: Goal, record: Record) -> None:
        self.wholes, self.goal, self.notes = wholes, goal, []
        self.present = sum(target.size for target in wholes)
        drops, widths = self._possible_drops(model), {target: self._possible_widths(target) for target in wholes}
        first = next(iter(wholes))
        if STRUCTURES[first.kind].config_changes(model, {t: options[-1] for t, options in widths.items()}) is None:
            if len(drops) == 1:
                raise undescribable(model)
            widths = {target: options[:1] for target, options in widths.items()}
            self.notes.append("Only whole experts went: the config has no key for the routed experts' width alone.")
        elif len(drops) == 1:
            self.notes.append("No whole expert went: the config or the routers cannot do with fewer.")
        share, original = 1 - goal.sparsity, sum(target.original_size(record) for target in wholes)
        fewest = _Shape(drops[-1], {target: options[-1] for target, options in widths.items()}).atoms
        if fewest > round(share * original):
            raise PruningError(
                f'sparsity={goal.sparsity} is out of reach: with layout="portable" the highest possible sparsity is '
                f"{math.floor((1 - fewest / original) * 1e4) / 1e4:g}."
            )
        so_far = SparsityBudget(list(wholes), goal, record, clamp=True)
        if goal.sparsity < so_far.lowest - 0.5 / len(first.widths):  # whole experts may have overshot the same request
            raise so_far.refusal()

        def nearest_width(target: UnitTarget, dropped: int) -> int:
            wanted = share * target.original_size(record) / (len(target.widths) - dropped)
            return min(widths[target], key=lambda width: abs(width - wanted))

        def error(shape: _Shape) -> float:
            return abs(shape.atoms / original - share)

        shapes = [_Shape(dropped, {target: nearest_width(target, dropped) for target in wholes}) for dropped in drops]
        safe = [shape for shape in shapes if not any(t.may_grow_in_gguf(w) for t, w in shape.widths.items())]
        if safe and not goal.grouping.group_size and min(map(error, safe)) <= min(map(error, shapes)) + _GGUF_TOLERANCE:
            shapes = safe
        best = min(shapes, key=error)
        self.shapes = [s for s in shapes if error(s) <= error(best) + _TOLERANCE and s.atoms < self.present]
        self.miss = error(best)
        self.is_empty = best.atoms >= self.present

    def _possible_drops(self, model: nn.Module) -> range:
        """How many experts may go from each layer, if the config can say so."""
        wholes = list(self.wholes.values())
        try:
            changes = STRUCTURES[wholes[0].kind].config_changes(model, dict.fromkeys(wholes, 0))
        except PruningError:  # these experts cannot go whole
            changes = None
        if changes is None or len({whole.size for whole in wholes}) > 1:
            return range(1)
        most = min(sum(whole.groups(self.goal.grouping)[0]) for whole in wholes)
        return range(0, most + 1, math.lcm(*(whole.lanes for whole in wholes)))

    def _possible_widths(self, target: UnitTarget) -> list[int]:
        groups = target.groups(self.goal.grouping)[0]
        return [target.widths[0] - sum(groups[:length]) for length in range(len(groups) + 1)]

    def fixed_widths(self) -> dict[UnitTarget, int]:
        """Nothing to check: only shapes that the config can describe were kept."""
        return {}

    def select(self, scorer: Scorer, tokens: Tokens) -> dict[str, Tensor]:
        """The shape that does least harm for each atom that it removes."""
        scores = {target: scorer(target).cpu().view(whole.size, -1) for target, whole in self.wholes.items()}

        def choose(shape: _Shape, target: UnitTarget) -> tuple[Tensor, float]:
            lanes = self.wholes[target].lanes
            return select_fewer_and_narrower(scores[target], shape.dropped, shape.widths[target], lanes)

        best = min(self.shapes, key=lambda s: sum(choose(s, target)[1] for target in scores) / (self.present - s.atoms))
        return {target.name: choose(best, target)[0] for target in scores}
