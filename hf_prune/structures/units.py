"""Targets whose items are whole units, such as hidden units, filters or experts, which can be taken out."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..allocation.selection import removable_groups
from ..record.history import Record
from ..support.errors import PruningError
from .alignment import QUANTIZER_BLOCKS, default_block, may_grow_in_gguf
from .base import Observation, Slot, Target, TargetSums

#: Beside the energy of a unit's output: the weight of its own first-order effect, and that of its expert's median.
_FIRST_ORDER_WEIGHT, _MEDIAN_WEIGHT = 0.2, 0.5
_EXPERT_GROUP = 64
#: From this width on, a portable layer skips those that may grow in GGUF. A narrower one would have too few left.
_WIDE = 4 * QUANTIZER_BLOCKS["gguf"]


@dataclass(frozen=True)
class Grouping:
    """How the user wants units grouped. None leaves it to each target."""

    group_size: int | None = None
    min_units: int | None = None
    #: Whether all experts and layers must keep the same number of units.
    one_width: bool = False
    #: Whether dense layers, too, go in groups by default, so that their widths run fast.
    is_aligned: bool = False
    #: The block of the quantiser that the user named.
    block: int | None = None
    #: False if units are only set to zero.
    changes_widths: bool = True


class UnitTarget(Target):
    """The units of a layer of experts, numbered expert after expert. A dense layer is one expert."""

    kind = "unit"
    harm_statistics: tuple[str, ...] = ("kl_fisher", "kl_gradient", "routed_activation", "routed_tokens", "harm_scale")
    # In fp64, the order in which batches and processes are added up cannot change a plan.
    sum_dtype = torch.float32 if torch.backends.mps.is_available() else torch.float64
    #: Whether a router sends each token to some of its experts alone.
    routed: ClassVar[bool] = False
    #: The number of equal runs of its units that must each lose as many as the others.
    lanes = 1
    #: The name of another target, if this one's only unit is all of that one's.
    covers: str | None = None

    @property
    @abstractmethod
    def widths(self) -> list[int]:
        """The number of units in each expert."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.widths),)

    @property
    def part_sizes(self) -> list[int]:
        return self.widths

    @abstractmethod
    def incoming(self) -> Tensor:
        """The weights that compute each unit: [units, n]."""

    @abstractmethod
    def outgoing(self) -> Tensor:
        """The weights that read each unit: [units, m]."""

    def alive(self) -> Tensor:
        is_read = self.outgoing().abs().amax(1) > 0
        return is_read if is_read.all() else is_read | (self.incoming().abs().amax(1) > 0)

    def kept_widths(self) -> list[int] | None:
        return [int(expert.sum()) for expert in self.alive().split(self.widths)]

    def widest(self, keep: Tensor) -> int:
        return max(int(expert.sum()) for expert in keep.split(self.widths))

    def magnitudes(self) -> Tensor:
        return self.incoming().abs().sum(1, dtype=torch.float32)

    def output_norms(self) -> Tensor:
        return self.outgoing().float().norm(dim=1)

    def harm(self, sums: TargetSums) -> Tensor:
        return self.energy_harm(sums) * sums["harm_scale"]

    def energy_harm(self, sums: TargetSums) -> Tensor:
        """Mainly the energy of the unit's output, times how sensitive the predictions are to its layer.

        `docs/quality.md` gives the reason for each term.
        """
        sums = {name: total.to(self.slots()[-1].tensor.device) for name, total in sums.items()}
        squares = torch.cat([rows.float().square().sum(1) for rows in self.outgoing().split(self.widths)])
        sensitivity = sums["kl_gradient"].sum() / (sums["routed_tokens"] * squares).sum().clamp(min=1e-30)
        seen = sums["routed_activation"] * squares * sensitivity + _FIRST_ORDER_WEIGHT * sums["kl_fisher"]
        # A unit that was silent here may fire on other text: like its expert's median, and more with large weights.
        experts = zip(seen.split(self.widths), self._weight_energies(squares).split(self.widths), strict=True)
        return torch.cat([own + _MEDIAN_WEIGHT * own.median() * _over_median(sizes) for own, sizes in experts])

    def _weight_energies(self, outgoing_squares: Tensor) -> Tensor:
        """The product of the squared norms of each unit's vectors, such as its gate, up and down."""
        incoming, hidden = self.incoming(), self.hidden_size
        norms = [torch.linalg.vector_norm(block, dim=1, dtype=torch.float32) for block in incoming.split(hidden, dim=1)]
        return torch.stack(norms).square().prod(0) * outgoing_squares

    def harm_inputs(self) -> dict[Target, tuple[str, ...]]:
        """The other target, if any, whose statistics `eliminate` and `removed` read."""
        return {}

    def eliminate(self, sums: TargetSums) -> Tensor:
        """The "elimination" statistic, for a target whose `harm_statistics` name it."""
        raise NotImplementedError

    def removed(self, keep: Tensor, sums: TargetSums) -> AbstractContextManager[object]:
        """Within this context the model runs as if only these units were kept."""

        def silence(seen: Observation) -> Tensor:
            return seen.node * keep[seen.where].to(seen.node)

        return self.watch(silence)

    def original_unit_parameters(self, record: Record) -> float:
        history = record.history_of(self.name)
        return history.unit_parameters if history and history.unit_parameters else self.unit_parameters()

    def working_modules(self) -> list[nn.Module]:
        """The modules whose own work shrinks with its units."""
        return list(dict.fromkeys(slot.module for slot in self.slots()))

    def first_units(self, widths: Sequence[int]) -> Tensor:
        """A keep-mask that leaves each expert so many units, equally many in each lane."""
        places = (torch.arange(size, device="cpu") % max(size // self.lanes, 1) for size in self.widths)
        return torch.cat([place < width // self.lanes for place, width in zip(places, widths, strict=True)])

    def group_size(self, grouping: Grouping) -> int:
        if grouping.block and self.has_blocks:
            return math.lcm(grouping.group_size or 1, grouping.block)
        return grouping.group_size or self.default_group_size(grouping)

    @property
    def has_blocks(self) -> bool:
        """Whether quantisers cut its width into blocks, as they do that of a transformer's MLP or expert."""
        return self.routed

    def is_aligned(self, grouping: Grouping) -> bool:
        """Whether its default widths are whole blocks. No quantiser cuts the widths of compact experts into blocks."""
        is_cut = grouping.one_width if self.routed else self.has_blocks and grouping.changes_widths
        return is_cut and default_block(max(self.widths)) is not None

    def default_group_size(self, grouping: Grouping) -> int:
        block = default_block(max(self.widths)) if self.is_aligned(grouping) else None
        return block or (_EXPERT_GROUP if self.routed else 1)

    def groups(self, grouping: Grouping) -> list[list[int]]:
        """For each expert, the sizes of the groups that it can lose."""
        groups = [removable_groups(width, self.group_size(grouping), grouping.min_units) for width in self.widths]
        if grouping.one_width and not grouping.group_size and self.widths[0] >= _WIDE:
            widths = (self.widths[0] - removed for removed in itertools.accumulate(groups[0]))
            steps = itertools.pairwise([self.widths[0], *itertools.filterfalse(self.may_grow_in_gguf, widths)])
            return [[wider - narrower for wider, narrower in steps]] * len(groups)
        return groups

    def may_grow_in_gguf(self, width: int) -> bool:
        """Whether, at this width, some type of llama.cpp's would store it in more bytes than it does now."""
        if not self.has_blocks or self.widths[0] < 2 * QUANTIZER_BLOCKS["gguf"]:
            return False
        hidden = self.hidden_size
        return may_grow_in_gguf(width, self.widths[0], hidden, round(self.unit_parameters() / hidden))

    @property
    def hidden_size(self) -> int:
        """The number of weights that read one unit."""
        return self.slots()[-1].tensor.numel() // self.size

    def explain_floor(self, grouping: Grouping, highest: float) -> str:
        """Why no more than the share `highest` can go."""
        size = self.group_size(grouping)
        way_out = (
            "The quantizer's blocks set that." if grouping.block else "A smaller group_size or min_units raises it."
        )
        return (
            f"with at least {grouping.min_units or size} units left in each expert or layer, in groups of {size}, "
            f"the highest possible sparsity is {highest:g}. {way_out}"
        )

    def whole_experts(self, model: nn.Module) -> "UnitTarget | None":
        """The target whose units are this one's experts, if they can be removed whole."""
        return None

    def statistic_shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        if "routed_norm" in names:
            raise PruningError('The "routed_norm" statistic exists only for whole experts.')
        if "covariance" in names:
            raise PruningError('The "covariance" statistic exists for weights and fused experts, not for other units.')
        return {name: (1,) if name == "harm_scale" else self.shape for name in ("tokens", *sorted(names))}

    def add_inputs(self, sums: dict[str, Tensor], seen: Observation) -> None:
        x, where = seen.read_inputs().float(), seen.where
        weights = x.new_ones(len(x), 1) if seen.router_weights is None else seen.router_weights
        sums["tokens"][where] += len(x)
        if "activation" in sums:
            sums["activation"][where] += x.square().sum((0, 2))
        if "routed_tokens" in sums:
            sums["routed_tokens"][where] += weights.square().sum()
        if "routed_activation" in sums:
            sums["routed_activation"][where] += (x * weights[..., None]).square_().sum((0, 2))
        if "routed_norm" in sums:
            sums["routed_norm"][where] += (torch.linalg.vector_norm(x, dim=2) * weights).sum(0)
        if "covariance" in sums:
            weighted = (x[..., 0] * weights).float()
            sums["covariance"][where, : x.shape[1]].addmm_(weighted.T, weighted)

    def add_gradient(self, sums: dict[str, Tensor], where: slice, inputs: Callable[[], Tensor], g: Tensor) -> None:
        if "gradient" in sums:
            sums["gradient"][where] += g.square().sum((0, 2))
        if "fisher" in sums:
            sums["fisher"][where] += (inputs() * g).sum(2).square_().sum(0)

    def also_measured(self, model: nn.Module) -> dict[Target, tuple[str, ...]]:
        whole = self.whole_experts(model)
        return {self: ("activation", "gradient", "fisher"), **({whole: ("fisher", "routed_norm")} if whole else {})}

    def cut_shapes(self, width: int) -> Iterator[tuple[Slot, int, int]]:
        """Each coupled tensor, and the dimension and size that it would have with `width` units in every expert."""
        raise NotImplementedError

    def config_values(self, width: int) -> list[tuple[int, int]]:
        """The old and the new value of each config key that may have to change for this width."""
        return [(self.widths[0], width)]

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        """Take out the units that are not kept. Return the tensors and numbers that a checkpoint must note."""
        raise NotImplementedError

    def narrow(self, model: nn.Module, keep: Tensor) -> None:
        """The same, for a mask that keeps one width, in the stock modules."""
        self.compact(model, keep)

    def widen(self, model: nn.Module, width: int, stock_model: nn.Module | None) -> None:
        """Add units of zeros up to `width`. `stock_model` has the original modules, with no storage."""
        raise NotImplementedError


def _over_median(values: Tensor) -> Tensor:
    """The median is of the positive values, for units that were zeroed before do not count."""
    return values / values[values > 0].median().nan_to_num(nan=1)
