"""One budget of FLOPs, bytes, time or parameters over any mix of structures."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..allocation.curves import Curve, select_on_curves
from ..allocation.selection import removal_order
from ..config import Goal
from ..structures.structure import STRUCTURES
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .budget import Scorer, Tokens
from .costs import Costs, Widths


class Limit(Protocol):
    """What the model may cost when it is pruned."""

    costs: Costs
    allowed: float
    #: How many plans are worth checking, and the share under `allowed` that is near enough.
    attempts: int
    tolerance: float

    def cost_of(self, widths: Widths) -> float:
        """What the model would really cost."""

    def relative_costs(self, target: UnitTarget, widths: Sequence[int]) -> np.ndarray:
        """The target's cost at each width, as a share of its cost now."""

    def refusal(self, lowest: float) -> str:
        """Why it is out of reach, with the best that is possible."""


@dataclass
class _Choice:
    """Experts or layers that keep one width, and the widths that they may keep, from the present one down."""

    members: list[tuple[UnitTarget, int]]
    widths: list[int]
    #: The target that takes the one member out altogether, which is then the last option.
    whole: UnitTarget | None = None


class CostBudget:
    """Every layer or expert is a curve of harm against cost, and one price picks a point on all of them."""

    def __init__(self, model: nn.Module, targets: Sequence[UnitTarget], goal: Goal, limit: Limit) -> None:
        self.targets, self.limit = targets, limit
        self.notes: list[str] = []
        self.choices = _choices(model, targets, goal)
        self.is_empty = limit.costs.total <= limit.allowed
        if not self.is_empty and (lowest := limit.cost_of(self._widths([-1] * len(self.choices)))) > limit.allowed:
            raise PruningError(limit.refusal(lowest))

    def fixed_widths(self) -> dict[UnitTarget, int]:
        """Nothing to check: with one shape, only the widths that the config can describe were kept."""
        return {}

    def _widths(self, options: Sequence[int]) -> dict[UnitTarget, list[int]]:
        widths = {target: list(target.widths) for target in self.targets}
        for choice, option in zip(self.choices, options, strict=True):
            for target, expert in choice.members:
                widths[target][expert] = choice.widths[option]
            if choice.whole and not choice.widths[option]:
                widths[choice.whole] = [0]
        return widths

    def select(self, scorer: Scorer, tokens: Tokens) -> dict[str, Tensor]:
        costs = self.limit.costs
        costs.use_routing(tokens)
        scores = {target: scorer(target).cpu().double().split(target.widths) for target in self.targets}
        orders = {t: [removal_order(expert, t.lanes) for expert in scores[t]] for t in self.targets}
        harms = {t: [_harm_by_count(s[order]) for s, order in zip(scores[t], orders[t], strict=True)] for t in scores}
        unit_costs = {target: costs.of_unit(target) for target in self.targets}
        curves = [self._curve(choice, harms, unit_costs) for choice in self.choices]
        widths = self._search(lambda saving: self._widths(select_on_curves(curves, saving)), curves)
        return {
            target.name: torch.cat(
                [order.argsort() >= len(order) - width for order, width in zip(orders[target], kept, strict=True)]
            )
            for target, kept in widths.items()
        }

    def _curve(
        self,
        choice: _Choice,
        harms: Mapping[UnitTarget, list[np.ndarray]],
        unit_costs: Mapping[UnitTarget, list[float]],
    ) -> Curve:
        removed = choice.widths[0] - np.array(choice.widths)
        harm, saving = np.zeros(len(removed)), np.zeros(len(removed))
        for target, expert in choice.members:
            harm += harms[target][expert][removed]
            saving += (
                unit_costs[target][expert] * choice.widths[0] * (1 - self.limit.relative_costs(target, choice.widths))
            )
        if choice.whole:
            harm[-1] = max(harms[choice.whole][0][-1], harm[-2])
        return Curve(harm, saving)

    def _search(self, plan: Callable[[float], dict[UnitTarget, list[int]]], curves: Sequence[Curve]) -> Widths:
        """The curves only estimate what a plan saves, so correct the saving that is asked of them by its real cost."""
        limit, most = self.limit, sum(float(curve.savings.max()) for curve in curves)
        aim = limit.allowed * (1 - limit.tolerance / 2)
        best, too_little, enough, saving = plan(most), 0.0, most, limit.costs.total - aim
        for _ in range(limit.attempts):
            cost = limit.cost_of(widths := plan(saving))
            if cost > limit.allowed:
                too_little = saving
            else:
                best, enough = widths, saving
                if cost >= limit.allowed * (1 - limit.tolerance):
                    break
            saving *= (limit.costs.total - aim) / max(limit.costs.total - cost, 1e-30)
            if not too_little < saving < enough:
                saving = (too_little + enough) / 2
        return best


def _harm_by_count(ordered_scores: Tensor) -> np.ndarray:
    """The harm of removing none, one, and so on. Units that were zeroed before do none, and no harm is negative."""
    lowest = float(ordered_scores.nan_to_num(neginf=math.inf).min().clamp(max=0)) if len(ordered_scores) else 0
    return np.concatenate([[0], (ordered_scores - lowest).clamp(min=0).cumsum(0).numpy()])


def _choices(model: nn.Module, targets: Sequence[UnitTarget], goal: Goal) -> list[_Choice]:
    names = {target.name for target in targets}
    wholes = {target.covers: target for target in targets if target.covers in names}
    choices: dict[object, _Choice] = {}
    for target in (target for target in targets if target.covers not in names):
        for expert, (width, groups) in enumerate(zip(target.widths, target.groups(goal.grouping), strict=True)):
            widths = [width, *(width - np.cumsum(groups, dtype=int)).tolist(), *([0] if target.name in wholes else [])]
            key = (target, expert) if goal.is_global else (target.kind, tuple(widths))
            choices.setdefault(key, _Choice([], widths, wholes.get(target.name))).members.append((target, expert))
    for choice in choices.values() if goal.grouping.one_width else []:
        choice.widths = _describable(model, choice)
    return list(choices.values())


def _describable(model: nn.Module, choice: _Choice) -> list[int]:
    """Those of the widths that the model's config can give all the members. A key that takes two takes all."""
    targets = list(dict.fromkeys(target for target, _ in choice.members))
    structure, (present, *others) = STRUCTURES[targets[0].kind], choice.widths

    def is_describable(width: int) -> bool:
        return structure.config_changes(model, dict.fromkeys(targets, width)) is not None

    if structure.has_groups:
        return choice.widths if others and is_describable(others[0]) else [present]
    return [present, *filter(is_describable, others)]
