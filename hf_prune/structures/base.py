"""A target: one part of a model that is scored and pruned."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..runtime.zeros import keep_zeros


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


class Target(ABC):
    """Scores and keep-masks have the target's `shape`."""

    kind: ClassVar[str]

    def __init__(self, name: str, modules: list[str], *, default: bool = True, refusal: str | None = None) -> None:
        self.name = name
        #: The names that `target_modules` and `exclude_modules` are matched against.
        self.modules = modules
        #: Whether it is pruned when `target_modules` is not given.
        self.default = default
        #: Why it cannot be pruned, if it cannot.
        self.refusal = refusal

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int:
        return torch.Size(self.shape).numel()

    @abstractmethod
    def slots(self) -> list[Slot]:
        """The tensors that pruning changes."""

    @abstractmethod
    def alive(self) -> Tensor:
        """Which weights or units have not been zeroed."""

    @abstractmethod
    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        """Spread a keep-mask over the parameters. Each mask broadcasts, and the weights that read a unit are last."""

    def gated(self, values: Tensor) -> tuple[Slot, Tensor]:
        """The parameter that gates multiply, and a value for each weight or unit spread over it."""
        return self.masks(values)[-1]

    @abstractmethod
    def watch(self, observer: Observer) -> AbstractContextManager[None]:
        """Within this context, the observer sees every call."""

    @torch.no_grad()
    def mask(self, keep: Tensor) -> None:
        """Zero what is not kept, and keep it zero in later training."""
        for slot, mask in self.masks(keep):
            slot.tensor.masked_fill_(~mask.to(slot.tensor.device), 0)
            keep_zeros(slot.module, slot.attribute, mask if self.kind == "unit" else None)


class UnitTarget(Target):
    """The hidden units of a layer of experts, numbered expert after expert. A dense layer is one expert."""

    kind = "unit"
    default_group_size: ClassVar[int] = 1
    #: Whether these are the atoms of routed experts.
    routed: ClassVar[bool] = False
    #: Whether they are of a transformer's MLP or experts, rather than filters or units found by tracing.
    in_transformer = True

    @property
    @abstractmethod
    def widths(self) -> list[int]:
        """The number of units in each expert."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(self.widths),)

    @abstractmethod
    def incoming(self) -> Tensor:
        """The weights that compute each unit: [units, n]."""

    @abstractmethod
    def outgoing(self) -> Tensor:
        """The weights that read each unit: [units, m]."""

    @abstractmethod
    def compact(self, model: nn.Module, keep: Tensor) -> None:
        """Take the units that are not kept out of the model."""

    def narrow(self, model: nn.Module, keep: Tensor) -> None:
        """The same, for a mask that keeps one width, in the stock modules."""
        self.compact(model, keep)

    @abstractmethod
    def cut_shapes(self, width: int) -> Iterator[tuple[Slot, int, int]]:
        """Each coupled tensor, and the dimension and size that it would have with `width` units in every expert."""

    def alive(self) -> Tensor:
        read = self.outgoing().abs().amax(1) > 0
        return read if read.all() else read | (self.incoming().abs().amax(1) > 0)
