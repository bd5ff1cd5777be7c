"""Sharing out a sparsity over the targets, and handing their scores to the allocator that suits them."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..allocation.selection import nearest_prefix, select_pattern, select_units, select_weights, select_width
from ..config import Goal
from ..record.history import Record
from ..structures.base import Target
from ..structures.units import UnitTarget
from ..support.errors import PruningError

Scorer = Callable[[Target], Tensor]
#: For each target's name, how many calibration tokens reached each of its experts.
Tokens = Mapping[str, Sequence[int]]


class Budget(Protocol):
    """How much must go from where. Its constructor refuses a goal that is out of reach."""

    #: What the report should say about the plan.
    notes: list[str]
    #: Whether there is nothing to remove.
    is_empty: bool

    def fixed_widths(self) -> Mapping[UnitTarget, int]:
        """Each target's one width, if no score has a say in it and the layout has yet to check it."""

    def select(self, scorer: Scorer, tokens: Tokens) -> dict[str, Tensor]:
        """For each target's name, which items stay. The lowest scores go first."""


@dataclass
class _Pool:
    """Targets that are ranked together, and how much must go from them."""

    targets: Sequence[Target]
    amount: int

    @property
    def units(self) -> list[UnitTarget]:
        """The targets, unless their items are single weights."""
        return [target for target in self.targets if isinstance(target, UnitTarget)]


class SparsityBudget:
    """A share of one structure's items. It counts from the original sizes.

    With `clamp`, a goal that is out of reach removes as much as the floors allow, and no less than before.
    """

    def __init__(self, targets: Sequence[Target], goal: Goal, record: Record, clamp: bool = False) -> None:
        self.goal, self.record = goal, record
        self.notes = []
        if goal.by_use:
            self.notes.append("The request was for a share of the targets' work per token. The share stored differs.")
        #: The sparsities that are reached already, and that the floors allow.
        self.lowest, self.highest = 0.0, 1.0
        self._is_feasible = True
        self.pools = [self._pool(members) for members in ([targets] if goal.is_global else ([t] for t in targets))]
        if not (self._is_feasible or clamp):
            raise self.refusal()
        if goal.grouping.one_width:
            self._follow_experts()
        self.is_empty = not (any(pool.amount for pool in self.pools) or (goal.by_use and goal.sparsity))

    @property
    def miss(self) -> float:
        """About how far from the request whole groups will leave the sparsity."""
        surplus = original = 0
        for pool in filter(lambda pool: pool.units, self.pools):
            step = pool.units[0].group_size(self.goal.grouping)
            removed = round(pool.amount / step) * step
            if not self.goal.is_global:
                removed = pool.units[0].size - self._even_width(pool) * len(pool.units[0].widths)
            surplus += removed - pool.amount
            original += sum(target.original_size(self.record) for target in pool.units)
        return abs(surplus) / max(original, 1)

    def _pool(self, targets: Sequence[Target]) -> _Pool:
        original = present = zeroed = removable = step = 0
        grouping = self.goal.grouping
        for target in targets:
            original += target.original_size(self.record)
            present += target.size
            zeroed += int((~target.alive()).sum()) if self.record.history_of(target.name) else 0
            if isinstance(target, UnitTarget):
                removable += sum(map(sum, target.groups(grouping)))
                step = max(step, target.group_size(grouping) * (len(target.widths) if grouping.one_width else 1))
            else:
                removable += target.size
                _check_pattern(target, self.goal.pattern)
        gone = original - present
        amount = round(self.goal.sparsity * original) - gone
        # Whole groups may have overshot the same request before, and a step may have taken more stored than used.
        least = -math.inf if self.goal.by_use else zeroed - step // 2
        self._is_feasible &= least <= amount <= removable or bool(self.goal.pattern)
        self.lowest = max(self.lowest, (gone + zeroed) / original)
        self.highest = min(self.highest, (gone + removable) / original)
        return _Pool(targets, min(max(amount, zeroed), removable))

    def _follow_experts(self) -> None:
        """MLPs lose the share that the routed experts lose, because one key of the config may size both."""
        pools = {target: pool for pool in self.pools for target in pool.units}
        if experts := next((target for target in pools if target.routed), None):
            share = 1 - self._even_width(pools[experts]) / experts.widths[0]
            for target, pool in pools.items():
                if not target.routed:
                    pool.amount = round(target.size * share)

    def refusal(self) -> PruningError:
        sparsity = self.goal.sparsity
        if sparsity < self.lowest:
            return PruningError(
                f"sparsity={sparsity} counts from the original model, and {self.lowest:.4g} of these targets has been "
                "pruned already."
            )
        floor = self.pools[0].units[0].explain_floor(self.goal.grouping, math.floor(self.highest * 1e4) / 1e4)
        return PruningError(f"sparsity={sparsity} is out of reach: {floor}")

    def _even_width(self, pool: _Pool) -> int:
        [target] = pool.units
        groups = target.groups(self.goal.grouping)[0]
        per_expert = pool.amount / len(target.widths)
        return target.widths[0] - sum(groups[: nearest_prefix(groups, per_expert)])

    def fixed_widths(self) -> dict[UnitTarget, int]:
        return {} if self.goal.is_global else {t: self._even_width(pool) for pool in self.pools for t in pool.units}

    def select(self, scorer: Scorer, tokens: Tokens) -> dict[str, Tensor]:
        keep: dict[str, Tensor] = {}
        for pool in self.pools:
            masks = self._select_units(pool, scorer, tokens) if pool.units else self._select_weights(pool, scorer)
            keep |= {target.name: mask for target, mask in zip(pool.targets, masks, strict=True)}
        return keep

    def _select_weights(self, pool: _Pool, scorer: Scorer) -> Sequence[Tensor]:
        if self.goal.pattern:
            return [select_pattern(scorer(target), *self.goal.pattern) for target in pool.targets]
        return select_weights([functools.partial(scorer, target) for target in pool.targets], pool.amount)

    def _select_units(self, pool: _Pool, scorer: Scorer, tokens: Tokens) -> Sequence[Tensor]:
        targets = pool.units
        scores = [expert for target in targets for expert in scorer(target).cpu().split(target.widths)]
        if self.goal.grouping.one_width:
            return [torch.cat(select_width(scores, self._even_width(pool), targets[0].lanes))]
        amount: float = pool.amount
        costs = None
        if self.goal.by_use:  # a unit counts once for each token that it works on
            costs = torch.tensor([max(count, 1) for t in targets for count in tokens[t.name]], dtype=torch.float64)
            widths = [(width, t.original_size(self.record) / len(t.widths)) for t in targets for width in t.widths]
            excess = [width - (1 - self.goal.sparsity) * original for width, original in widths]
            amount = float(costs @ costs.new_tensor(excess))
        groups = [expert for target in targets for expert in target.groups(self.goal.grouping)]
        lanes = [target.lanes for target in targets for _ in target.widths]
        return torch.cat(select_units(scores, groups, amount, costs, lanes)).split([t.size for t in targets])


def _check_pattern(target: Target, pattern: tuple[int, int] | None) -> None:
    if pattern and target.shape[-1] % pattern[1]:
        raise PruningError(
            f"Cannot prune {target.name}: {pattern[0]}:{pattern[1]} needs a multiple of {pattern[1]} inputs, and it "
            f"has {target.shape[-1]}. exclude_modules can spare it."
        )
