"""Whole experts of a fused layer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.experts import looped
from .base import Observation, Observer, Slot, Target
from .experts import ExpertAtoms
from .routers import Routing


class WholeExperts(Target):
    """Its `shape` is [experts], and its name is that of the layer with ".*" added."""

    kind = "expert"

    def __init__(self, model: nn.Module, atoms: ExpertAtoms) -> None:
        super().__init__(f"{atoms.name}.*", [atoms.name], refusal=atoms.refusal)
        self.atoms, self.routing = atoms, Routing(model, atoms.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.atoms.widths),)

    def incoming(self) -> Tensor:
        """The gate and up weights of each expert: [experts, n]."""
        return self.slots()[0].tensor.detach().flatten(1)

    def slots(self) -> list[Slot]:
        return self.atoms.slots()

    def alive(self) -> Tensor:
        return torch.ones(self.size, dtype=torch.bool)

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return self.atoms.masks(keep.repeat_interleave(torch.tensor(self.atoms.widths, device=keep.device)))

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(expert: int, site: str, weights: Tensor, node: Tensor) -> Any:
            if site != "output":
                return node
            outputs, where = node.detach()[:, None], slice(expert, expert + 1)
            return observer(Observation(where, lambda: outputs, node, lambda g: g[:, None], weights.detach()))

        with looped(self.atoms.module, observe):
            yield
