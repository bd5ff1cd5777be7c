"""The portable layout for experts: of the counts and widths that meet the budget, the pair that costs least."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from ..allocation.selection import select_experts
from ..config import PruningConfig
from ..structures.counts import ExpertCounts
from ..structures.experts import ExpertAtoms
from ..structures.portable import describe
from ..structures.whole import WholeExperts
from ..support.errors import PruningError
from .planning import Budget, Plan, Scorer

#: A shape competes if its sparsity is no more than this further from the request than the nearest one's.
_TOLERANCE = 0.015
#: The share of its atoms' scores that removing a whole expert costs, for the router's next choice makes up for some.
#: It was fitted on granite, with scripts/benchmark_moe_layouts.py --tuning.
REROUTED = 1 / 2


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

    def select(self, scorer: Scorer, tokens: object = None) -> Plan:
        """The shape that costs least for each atom that it removes."""
        sums, ranks = {}, {}
        for target in self.wholes:
            scores = self.scores(scorer, target).cpu().double().view(len(target.widths), -1)
            values, order = scores.sort(dim=1, descending=True, stable=True)
            lowest = float(values.nan_to_num(neginf=math.inf).min().clamp(max=0))
            sums[target] = (values - lowest).clamp(min=0).cumsum(1)  # no cost is negative, and zeroed atoms have none
            ranks[target] = order.argsort(1)

        def choose(shape: _Shape, target: ExpertAtoms) -> tuple[Tensor, float]:
            """Which experts stay, and the cost of all that goes."""
            total, groups = sums[target][:, -1], self.wholes[target].routing.groups
            narrowing, dropping = total - sums[target][:, shape.widths[target] - 1], REROUTED * total
            [keep] = select_experts([dropping - narrowing], [[groups] * (shape.dropped // groups)], shape.dropped)
            return keep, float(narrowing.where(keep, dropping).sum())

        best = min(self.shapes, key=lambda shape: sum(choose(shape, t)[1] for t in sums) / (self.present - shape.atoms))
        return {t.name: (choose(best, t)[0][:, None] & (ranks[t] < best.widths[t])).flatten() for t in sums}
