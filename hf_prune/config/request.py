"""A config, read once into the pieces that each step of the engine needs."""

from dataclasses import dataclass
from typing import Self

from ..calibration.batches import Sampling
from ..layouts import layout_for
from ..layouts.base import Layout
from ..structures.alignment import QUANTIZER_BLOCKS
from ..structures.find import Patterns
from ..structures.structure import Structure
from ..structures.units import Grouping
from .base import ALL, Method, PruningConfig, method_of


@dataclass(frozen=True)
class Goal:
    """How much is to go, and under which rules."""

    #: "sparsity", "flops", "size" or "speedup", and its value.
    measure: str
    amount: float | str
    #: Whether all targets are ranked together, rather than each losing the same share.
    is_global: bool
    #: Whether several structures share the goal.
    is_mixed: bool
    grouping: Grouping
    #: N and M, if N of every M weights stay.
    pattern: tuple[int, int] | None
    #: Whether the sparsity is a share of the work per token, rather than of what is stored.
    by_use: bool
    keep_experts: bool

    @property
    def sparsity(self) -> float:
        return float(self.amount)

    @property
    def counts_items(self) -> bool:
        """Whether it is a share of one structure's items, rather than of a cost."""
        return self.measure == "sparsity" and not self.is_mixed


@dataclass(frozen=True)
class Request:
    #: Only for the method's own function and for the record.
    config: PruningConfig
    method: Method
    structures: list[Structure]
    #: Whether parts that cannot be pruned are left whole with a note, rather than refused.
    is_lenient: bool
    target_modules: Patterns
    exclude_modules: Patterns
    layout: Layout
    goal: Goal
    sampling: Sampling

    @classmethod
    def of(cls, config: PruningConfig) -> Self:
        layout, structures = layout_for(config.layout, config.routing), config.chosen_structures()
        goal = Goal(
            measure=config.measure,
            amount=getattr(config, config.measure) or 0,
            is_global=config.scope == "global",
            is_mixed=len(structures) > 1,
            grouping=Grouping(
                config.group_size,
                config.min_units,
                layout.one_shape and config.changes_shapes,
                config.measure != "sparsity",
                QUANTIZER_BLOCKS.get(str(config.quantizer)),
                layout.removes_items,
            ),
            pattern=config.pattern,
            by_use=config.budget == "active",
            keep_experts=config.keep_experts or not config.prunes_whole_experts(),
        )
        samples = config.calibration_samples or config.default_samples()
        sampling = Sampling(samples, config.calibration_length, config.calibration_batch_size, config.seed)
        patterns = config.target_modules, config.exclude_modules
        return cls(config, method_of(config), structures, config.structure == ALL, *patterns, layout, goal, sampling)
