"""A target: one part of a model, such as an MLP, whose items are scored and pruned."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..offloading.paging import stored_like
from ..record.history import Record
from ..runtime.zeros import keep_zeros

#: Starts the names of statistics of a probe's gradient, whose square estimates KL. The others are of the loss's.
KL = "kl_"
GRADIENT_STATISTICS = frozenset(
    {"gradient", "fisher", "kl_gradient", "kl_fisher", "kl_output_covariance", "kl_weighted_moments"}
)
#: These are not sums over tokens: they are worked out, or measured by trials, after the pass.
MEASURED_STATISTICS = frozenset({"elimination", "harm_scale"})
#: Those that a method may ask for.
STATISTICS = GRADIENT_STATISTICS | {"activation", "covariance", "routed_activation", "routed_norm", "routed_tokens"}
#: One target's sums over the calibration tokens, by the statistic's name.
TargetSums = Mapping[str, Tensor]


@dataclass
class Observation:
    """What a target saw in one call.

    For units, inputs and arranged gradients are [tokens, units, positions]. For weights, inputs are
    [matrices, tokens, in] and arranged gradients are [matrices, tokens, out]. A whole expert is one unit, and its
    outputs are its positions.
    """

    #: Which of the target's units, or matrices, it covers.
    where: slice
    read_inputs: Callable[[], Tensor]
    #: The tensor whose gradient counts.
    node: Tensor
    arrange: Callable[[Tensor], Tensor]
    #: For fused experts and their atoms, the router's weights: [tokens, 1].
    router_weights: Tensor | None = None


#: Takes an observation, and returns the tensor to go on with in place of its node.
Observer = Callable[[Observation], Tensor]


@dataclass
class Slot:
    """One tensor of a module."""

    module: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.module, self.attribute)


class Candidate:
    """A part that a structure found. One that is not a `Target` has a `refusal`."""

    def __init__(self, name: str, modules: list[str], *, default: bool = True, refusal: str | None = None) -> None:
        self.name = name
        #: The names that `target_modules` and `exclude_modules` are matched against.
        self.modules = modules
        #: Whether it is pruned when `target_modules` is not given.
        self.default = default
        #: Why it cannot be pruned, if it cannot.
        self.refusal = refusal
        #: The targets inside this one that can be named on their own, as the MLPs in a list of experts can.
        self.members: Sequence[Target] = ()


class Target(Candidate, ABC):
    """Scores and keep-masks have the target's `shape`, with a value for each item: a weight, a unit or an expert."""

    #: The name of its structure.
    kind: ClassVar[str]
    #: The statistics that `harm` reads.
    harm_statistics: tuple[str, ...] = ("fisher",)
    #: The statistics of its `refit_source` that `refitted` reads.
    refit_statistics: tuple[str, ...] = ("covariance",)
    #: Whether it is a transformer's attention or MLP, all of whose tokens and units reach one linear layer.
    is_sublayer = False
    #: The dtype that its sums are added up in.
    sum_dtype: ClassVar[torch.dtype] = torch.float32

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    @abstractmethod
    def part_sizes(self) -> list[int]:
        """The number of items in each part that gets tokens of its own, such as an expert."""

    @abstractmethod
    def slots(self) -> list[Slot]:
        """The tensors that pruning changes. The one that reads the items is last."""

    @abstractmethod
    def alive(self) -> Tensor:
        """Which items have not been zeroed."""

    def original_size(self, record: Record) -> int:
        """The size that its sparsity counts from."""
        history = record.history_of(self.name)
        return history.size if history else self.size

    def unit_parameters(self) -> float:
        """How many parameters go with one item."""
        return sum(slot.tensor.numel() for slot in self.slots()) / max(self.size, 1)

    def why_final(self) -> str | None:
        """Why it cannot be pruned again, if it cannot."""
        return None

    def kept_widths(self) -> list[int] | None:
        """For the report: how many items each expert still has."""
        return None

    @abstractmethod
    def magnitudes(self) -> Tensor:
        """For each item, the absolute sum of the weights that compute it."""

    @abstractmethod
    def output_norms(self) -> Tensor:
        """For each item, the norm of the weights that read it."""

    def harm(self, sums: TargetSums) -> Tensor:
        """For each item, an estimate of how far removing it moves the model's predictions. It is Fisher's score."""
        return sums["fisher"]

    def energy_harm(self, sums: TargetSums) -> Tensor:
        """The same without any trial, from sums alone."""
        return self.harm(sums)

    @abstractmethod
    def watch(self, observer: Observer) -> AbstractContextManager[None]:
        """Within this context, the observer sees every call."""

    @abstractmethod
    def statistic_shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        """The shape of "tokens", which is always counted, and of each named statistic."""

    @abstractmethod
    def add_inputs(self, sums: dict[str, Tensor], seen: Observation) -> None:
        """Add one call to those of the sums that need no gradient."""

    @abstractmethod
    def add_gradient(self, sums: dict[str, Tensor], where: slice, inputs: Callable[[], Tensor], g: Tensor) -> None:
        """Add one call's arranged gradient to "gradient" and "fisher", where they are among the sums."""

    def finish_sums(self, sums: dict[str, Tensor]) -> None:
        """Complete the sums, in place, after the last call."""

    def also_measured(self, model: nn.Module) -> dict["Target", tuple[str, ...]]:
        """What `calibrate` adds to a pass with gradients, so that its result serves other methods too."""
        return {}

    def refitted_part(self) -> "Target":
        """The target that is refitted for this one."""
        return self

    def refit_source(self) -> "Target | None":
        """The target whose statistics a refit of this one needs, if it can be refitted."""
        return None

    def refitted(self, sums: TargetSums, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        """New values for the tensors that read the items, in which the kept items stand in for the others."""
        raise NotImplementedError

    @abstractmethod
    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        """Spread a keep-mask over the slots. Each mask broadcasts to its tensor."""

    def assign(self, values: Tensor) -> None:
        """Give the last slot new values, from a tensor that is arranged as the scores are."""
        slot, spread = self.masks(values)[-1]
        old = slot.tensor.data
        slot.tensor.data = stored_like(old, old.new_empty(old.shape).copy_(spread))

    def to_matrices(self, tensor: Tensor) -> Tensor:
        """Arrange a tensor that has a value for each item as the scores are."""
        return tensor

    def gated(self, values: Tensor) -> tuple[Slot, Tensor]:
        """The parameter that gates multiply, and a value for each item spread over it."""
        return self.masks(values)[-1]

    @torch.no_grad()
    def mask(self, keep: Tensor) -> None:
        """Zero what is not kept, and keep it zero in later training."""
        for slot, mask in self.masks(keep):
            slot.tensor.masked_fill_(~mask.to(slot.tensor.device), 0)
            keep_zeros(slot.module, slot.attribute, mask)

    def hold_zeros(self) -> None:
        """Keep the items that are zero now at zero in later training."""
        if not (alive := self.alive()).all():
            self.mask(alive)
