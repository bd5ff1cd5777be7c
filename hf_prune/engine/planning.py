"""Sharing out a config's budget over its targets, and turning a method's scores into a plan."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..allocation.selection import (
    nearest_prefix,
    removable_groups,
    select_experts,
    select_pattern,
    select_units,
    select_weights,
)
from ..config import PruningConfig, Score
from ..structures.base import Target
from ..structures.experts import ExpertAtoms
from ..structures.portable import describe
from ..structures.whole import WholeExperts
from ..support.errors import PruningError

#: For each target's name, which of its weights or units stay.
Plan = dict[str, Tensor]
Scorer = Callable[[Target], Tensor]
#: The stock experts' `grouped_mm` needs rows of a multiple of 16 bytes, also after a cast to bf16.
_ALIGNMENT = 8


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
        self.pruned_before = dict(original_sizes)
        self.pools: list[Pool] = []
        #: What the report should say about the plan.
        self.notes: list[str] = []
        self.lowest, self.highest, feasible = 0.0, 1.0, True
        for members in [list(targets)] if config.scope == "global" else [[target] for target in targets]:
            size = sum(original_sizes.get(target.name, target.size) for target in members)
            gone = size - sum(target.size for target in members)
            dead = sum(int((~target.alive()).sum()) for target in members if target.name in self.pruned_before)
            most = sum(self._removable(target) for target in members)
            count = round((config.sparsity or 0) * size) - gone
            # Whole groups may have overshot the same request before.
            slack = max(map(self._step, members)) // 2 * config.is_structured
            # An earlier step may have taken more of what is stored than of what is used.
            least = -math.inf if config.budget == "active" else dead - slack
            feasible &= least <= count <= most or bool(config.pattern)
            self.lowest, self.highest = max(self.lowest, (gone + dead) / size), min(self.highest, (gone + most) / size)
            self.pools.append(Pool(members, min(max(count, dead), most)))
        if not feasible and not clamp:
            raise PruningError(self.refusal(targets[0]))
        if config.one_width:
            self._follow_experts()
        if config.budget == "active":
            self.notes.append("The request was for a share of the targets' work per token. The share stored differs.")

    def _follow_experts(self) -> None:
        """MLPs lose the share that the routed experts lose, because one key of the config may size both."""
        routed = next((pool for pool in self.pools if pool.targets[0].routed), None)
        for pool in self.pools:
            if routed and not pool.targets[0].routed:
                pool.count = round(pool.targets[0].size * (1 - self._even_size(routed) / routed.targets[0].widths[0]))

    def refusal(self, example: Target) -> str:
        if (self.config.sparsity or 0) < self.lowest:
            return (
                f"sparsity={self.config.sparsity} counts from the original model, "
                f"and {self.lowest:.4g} of these targets has been pruned already."
            )
        highest = f"the highest possible sparsity is {math.floor(self.highest * 1e4) / 1e4:g}"
        if isinstance(example, WholeExperts):
            floor = f"the router needs {example.routing.fewest_experts} experts, so {highest}."
        else:
            floor = (
                f"with at least {self.config.min_units or self.group_size(example)} units left in each expert or "
                f"layer, in groups of {self.group_size(example)}, {highest}. "
                "A smaller group_size or min_units raises it."
            )
        return f"sparsity={self.config.sparsity} is out of reach: {floor}"

    @property
    def is_empty(self) -> bool:
        return not (any(pool.count for pool in self.pools) or (self.config.budget == "active" and self.config.sparsity))

    def group_size(self, target: Target) -> int:
        if isinstance(target, WholeExperts):
            return target.routing.groups
        size = self.config.group_size or getattr(target, "default_group_size", 1)
        return math.lcm(size, _ALIGNMENT) if self.config.one_width and isinstance(target, ExpertAtoms) else size

    def _step(self, target: Any) -> int:
        """The least that can go from the target at once."""
        return self.group_size(target) * (len(target.widths) if self.config.one_width else 1)

    def groups(self, target: Any) -> list[list[int]]:
        """The sizes of the groups that each expert can lose or, for whole experts, that the layer can."""
        if isinstance(target, WholeExperts):
            return [removable_groups(target.size, self.group_size(target), target.routing.fewest_experts)]
        return [removable_groups(width, self.group_size(target), self.config.min_units) for width in target.widths]

    def _removable(self, target: Target) -> int:
        return sum(map(sum, self.groups(target))) if self.config.is_structured else target.size

    def _even_size(self, pool: Pool) -> int:
        [target] = pool.targets
        groups = self.groups(target)
        size = target.size // len(groups)
        return size - sum(groups[0][: nearest_prefix(groups[0], pool.count / len(groups))])

    def even_sizes(self) -> dict[Any, int]:
        """Each target's one width, or its number of experts. With scope "layer" no score has a say in it."""
        return {pool.targets[0]: self._even_size(pool) for pool in self.pools}

    def check_describable(self, model: nn.Module) -> None:
        """Refuse one width for each target, if the model's config cannot describe it."""
        if describe(model, self.even_sizes()) is None:
            raise self.undescribable(model)

    def undescribable(self, model: nn.Module) -> PruningError:
        return PruningError(
            f"The config of {type(model).__name__} cannot describe these sizes: it has no key for them, or the key "
            'also sizes layers that are not pruned alike, such as shared experts. Use layout="compact", or prune all '
            "such layers: target_modules can name them."
        )

    def scores(self, scorer: Scorer, target: Target) -> Tensor:
        """What was zeroed before goes first."""
        if target.name not in self.pruned_before:
            return scorer(target)
        alive = target.alive()
        return scorer(target).to(alive.device).masked_fill(~alive, -math.inf)

    def _by_use(self, pool: Pool, tokens: Mapping[str, Sequence[int]]) -> tuple[float, Tensor]:
        """How much work must go from the pool, in units times tokens, and the tokens of each expert."""
        usage = torch.tensor([count for t in pool.targets for count in tokens[t.name]], dtype=torch.float64).clamp(
            min=1
        )
        now = torch.tensor([width for t in pool.targets for width in t.widths])
        sizes = [(self.pruned_before.get(t.name, t.size), len(t.widths)) for t in pool.targets]
        original = torch.tensor([size / experts for size, experts in sizes for _ in range(experts)])
        return float((usage * (now - (1 - (self.config.sparsity or 0)) * original)).sum()), usage

    def select(self, scorer: Scorer, tokens: Mapping[str, Sequence[int]] | None = None) -> Plan:
        """Spend the budget on the lowest scores. `tokens` are those that each target's experts got."""
        scores = functools.partial(self.scores, scorer)
        plan: Plan = {}
        for pool in self.pools:
            if self.config.pattern:
                masks = [select_pattern(scores(target), *self.config.pattern) for target in pool.targets]
            elif self.config.one_width:
                experts = scores(pool.targets[0]).cpu().split(pool.targets[0].widths)
                width = self._even_size(pool)
                masks = [torch.cat([part.argsort(stable=True).argsort() >= len(part) - width for part in experts])]
            elif self.config.is_structured:
                groups = [expert for target in pool.targets for expert in self.groups(target)]
                if self.config.structure == "expert":
                    masks = select_experts([scores(target).cpu() for target in pool.targets], groups, pool.count)
                else:
                    parts = [part for target in pool.targets for part in scores(target).cpu().split(target.widths)]
                    amount = (
                        self._by_use(pool, tokens) if tokens and self.config.budget == "active" else (pool.count, None)
                    )
                    kept = torch.cat(select_units(parts, groups, *amount))
                    masks = list(kept.split([target.size for target in pool.targets]))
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
