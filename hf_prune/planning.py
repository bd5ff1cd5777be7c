"""Sharing out a config's budget over its targets, and turning a method's scores into a plan."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .config import PruningConfig, Score
from .errors import PruningError
from .selection import nearest_prefix, removable_groups, select_pattern, select_units, select_weights
from .structures.base import Target, UnitTarget

#: For each target's name, which of its weights or units stay.
Plan = dict[str, Tensor]
Scorer = Callable[[Target], Tensor]


@dataclass
class Pool:
    """Targets that are ranked together, and how many of their present weights or units must go."""

    targets: list[Any]
    count: int


class Budget:
    """How much a config removes from where. `sparsity` always counts from the original size.

    Args:
        original_sizes: The sizes of the targets that were pruned before.
        clamp: Remove as much as the floors allow, and no less than before, where otherwise that is an error.
    """

    def __init__(
        self, targets: Sequence[Target], config: PruningConfig, original_sizes: Mapping[str, int], clamp: bool = False
    ) -> None:
        self.config = config
        self.pruned_before = set(original_sizes)
        self.pools: list[Pool] = []
        lowest, highest, feasible = 0.0, 1.0, True
        for members in [list(targets)] if config.scope == "global" else [[target] for target in targets]:
            size = sum(original_sizes.get(target.name, target.size) for target in members)
            gone = size - sum(target.size for target in members)
            dead = sum(int((~target.alive()).sum()) for target in members if target.name in self.pruned_before)
            most = sum(self._removable(target) for target in members)
            count = round((config.sparsity or 0) * size) - gone
            # Whole groups may have overshot the same request before.
            slack = max(self.group_size(target) for target in members) // 2 * (config.structure == "unit")
            feasible &= dead - slack <= count <= most or bool(config.pattern)
            lowest, highest = max(lowest, (gone + dead) / size), min(highest, (gone + most) / size)
            self.pools.append(Pool(members, min(max(count, dead), most)))
        if not feasible and not clamp:
            raise PruningError(self._refusal(lowest, highest, targets[0]))

    def _refusal(self, lowest: float, highest: float, example: Target) -> str:
        if (self.config.sparsity or 0) < lowest:
            return (
                f"sparsity={self.config.sparsity} counts from the original model, "
                f"and {lowest:.4g} of these targets has been pruned already."
            )
        floor = self.config.min_units or self.group_size(example)
        return (
            f"sparsity={self.config.sparsity} is out of reach: with at least {floor} units left in each expert or "
            f"layer, in groups of {self.group_size(example)}, the highest possible sparsity is "
            f"{math.floor(highest * 1e4) / 1e4:g}. A smaller group_size or min_units raises it."
        )

    def group_size(self, target: Target) -> int:
        return self.config.group_size or getattr(target, "default_group_size", 1)

    def _groups(self, target: UnitTarget) -> list[list[int]]:
        return [removable_groups(width, self.group_size(target), self.config.min_units) for width in target.widths]

    def _removable(self, target: Target) -> int:
        return sum(map(sum, self._groups(target))) if isinstance(target, UnitTarget) else target.size

    def even_widths(self) -> dict[Any, int]:
        """The width that each dense target will have. With scope "layer" no score has a say in it."""
        widths = {}
        for pool in self.pools:
            [target] = pool.targets
            [groups] = self._groups(target)
            widths[target] = target.size - sum(groups[: nearest_prefix(groups, pool.count)])
        return widths

    def select(self, scorer: Scorer) -> Plan:
        """Spend the budget on the lowest scores. What was zeroed before goes first."""

        def scores(target: Target) -> Tensor:
            if target.name not in self.pruned_before:
                return scorer(target)
            alive = target.alive()
            return scorer(target).to(alive.device).masked_fill(~alive, -math.inf)

        plan: Plan = {}
        for pool in self.pools:
            if self.config.pattern:
                masks = [select_pattern(scores(target), *self.config.pattern) for target in pool.targets]
            elif self.config.structure == "unit":
                experts = [part for target in pool.targets for part in scores(target).cpu().split(target.widths)]
                groups = [expert for target in pool.targets for expert in self._groups(target)]
                masks = list(torch.cat(select_units(experts, groups, pool.count)).split([t.size for t in pool.targets]))
            else:
                masks = select_weights([functools.partial(scores, target) for target in pool.targets], pool.count)
            plan.update({target.name: mask for target, mask in zip(pool.targets, masks, strict=True)})
        return plan


def run_method(score: Score, target: Target, statistics: Mapping[str, Tensor], config: PruningConfig) -> Tensor:
    """Call a method's function with a random state that depends only on the seed and the target, and check it."""
    device = target.slots()[0].tensor.device
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{config.seed} {target.name}".encode()))
        scores = score(target, {name: value.to(device) for name, value in statistics.items()}, config)
    if not isinstance(scores, Tensor) or tuple(scores.shape) != target.shape:
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise PruningError(f"{config.method} must give {target.name} a tensor of shape {target.shape}, not {got}.")
    scores = scores.detach() if scores.is_floating_point() else scores.float()
    if not torch.stack(scores.aminmax()).isfinite().all():
        raise PruningError(f"{config.method} gave {target.name} NaN or infinite values.")
    return scores
