"""The portable layout for experts: of the counts and widths that meet the budget, the pair that costs least."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from .config import PruningConfig
from .errors import PruningError
from .planning import Budget, Plan, Scorer
from .selection import select_experts
from .structures.counts import ExpertCounts
from .structures.experts import ExpertAtoms
from .structures.portable import describe
from .structures.whole import WholeExperts

#: A shape competes if its sparsity is no more than this further from the request than the nearest one's.
_TOLERANCE = 0.015


@dataclass
class _Shape:
    #: How many experts go from each layer.
    dropped: int
    widths: dict[ExpertAtoms, int]

    @property
    def atoms(self) -> int:
        return sum((len(target.widths) - self.dropped) * width for target, width in self.widths.items())


class MixedBudget(Budget):
    """Building one refuses a model whose config can describe neither fewer nor narrower experts."""

    def __init__(
        self, model: nn.Module, targets: Sequence[ExpertAtoms], config: PruningConfig, original_sizes: Mapping[str, int]
    ) -> None:
        super().__init__(targets, config, original_sizes, clamp=True)
        self.wholes = {target: WholeExperts(model, target) for target in targets}
        self.present = sum(target.size for target in targets)
        sizes = {target: original_sizes.get(target.name, target.size) for target in targets}
        drops, widths = self._drops(model), {target: self._widths(target) for target in targets}
        if describe(model, {target: options[-1] for target, options in widths.items()}) is None:
            if len(drops) == 1:
                raise self.undescribable(model)
            widths = {target: options[:1] for target, options in widths.items()}
            self.notes.append("Only whole experts went: the config has no key for the routed experts' width alone.")
        elif len(drops) == 1:
            self.notes.append("No whole expert went: the config or the routers cannot do with fewer.")
        share, size = 1 - (config.sparsity or 0), sum(sizes.values())

        def nearest(target: ExpertAtoms, dropped: int) -> int:
            wanted = share * sizes[target] / (len(target.widths) - dropped)
            return min(widths[target], key=lambda width: abs(width - wanted))

        def error(shape: _Shape) -> float:
            return abs(shape.atoms / size - share)

        shapes = [_Shape(dropped, {target: nearest(target, dropped) for target in targets}) for dropped in drops]
        fewest = _Shape(drops[-1], {target: options[-1] for target, options in widths.items()}).atoms
        if fewest > round(share * size):
            raise PruningError(
                f'sparsity={config.sparsity} is out of reach: with layout="portable" the highest possible sparsity is '
                f"{math.floor((1 - fewest / size) * 1e4) / 1e4:g}."
            )
        if 1 - share < self.lowest - 0.5 / len(targets[0].widths):  # whole experts may have overshot the same request
            raise PruningError(self.refusal(targets[0]))
        best = min(shapes, key=error)
        close = [shape for shape in shapes if error(shape) <= error(best) + _TOLERANCE and shape.atoms < self.present]
        self.shapes = close if best.atoms < self.present else []

    def _drops(self, model: nn.Module) -> range:
        """How many experts may go from each layer, if the config can say so."""
        wholes = list(self.wholes.values())
        try:
            describable = ExpertCounts(model, wholes).describe({whole.atoms.name: 0 for whole in wholes}) is not None
        except PruningError:
            describable = False
        if not describable or len({whole.size for whole in wholes}) > 1:
            return range(1)
        most = min(whole.size - whole.routing.fewest_experts for whole in wholes)
        return range(0, max(most, 0) + 1, math.lcm(*(whole.routing.groups for whole in wholes)))

    def _widths(self, target: ExpertAtoms) -> list[int]:
        groups = self.groups(target)[0]
        return [target.widths[0] - sum(groups[:length]) for length in range(len(groups) + 1)]

    @property
    def is_empty(self) -> bool:
        return not self.shapes

    def check_describable(self, model: nn.Module) -> None:
        """Every shape is, by construction."""

    def select(self, scorer: Scorer) -> Plan:
        """The shape whose removed atoms have the lowest mean score. An expert is worth the atoms that it would keep."""
        ranked = {}
        for target in self.wholes:
            scores = self.scores(scorer, target).cpu().double().view(len(target.widths), -1)
            values, order = scores.sort(dim=1, descending=True, stable=True)
            lowest = float(values.nan_to_num(neginf=math.inf).min().clamp(max=0))  # what was zeroed costs nothing
            ranked[target] = values.nan_to_num(neginf=lowest).cumsum(1), order.argsort(1)

        def kept_experts(shape: _Shape, target: ExpertAtoms) -> tuple[Tensor, Tensor]:
            worth, groups = ranked[target][0][:, shape.widths[target] - 1], self.wholes[target].routing.groups
            [keep] = select_experts([worth], [[groups] * (shape.dropped // groups)], shape.dropped)
            return keep, worth[keep].sum()

        def cost(shape: _Shape) -> float:
            kept = sum(kept_experts(shape, target)[1] for target in ranked)
            return float(sum(sums[:, -1].sum() for sums, _ in ranked.values()) - kept) / (self.present - shape.atoms)

        best = min(self.shapes, key=cost)
        return {
            target.name: (kept_experts(best, target)[0][:, None] & (ranks < best.widths[target])).flatten()
            for target, (_, ranks) in ranked.items()
        }
