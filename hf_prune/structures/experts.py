"""Atoms: the hidden units of fused experts."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.experts import CompactExperts, gate_of, looped, unsupported_layout
from .base import Observation, Observer, Slot, UnitTarget
from .zeros import carry_zeros


class ExpertAtoms(UnitTarget):
    """An atom is a row of an expert's `gate`, the same row of its `up`, and that column of its `down`."""

    default_group_size = 64

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, [name], refusal=unsupported_layout(module))
        self.module: Any = module

    @property
    def widths(self) -> list[int]:
        if isinstance(self.module, CompactExperts):
            return list(self.module.widths)
        experts, _, width = self.module.down_proj.shape
        return [width] * experts

    def incoming(self) -> Tensor:
        experts = self.module.gate_up_proj.detach().flatten(0, -2).split([2 * width for width in self.widths])
        return torch.cat([torch.cat(gate_up.chunk(2), dim=1) for gate_up in experts])

    def outgoing(self) -> Tensor:
        down = self.module.down_proj.detach()
        # One matrix at a time, because torch has a fast transposing copy only for two dimensions.
        return down if down.ndim == 2 else torch.cat([matrix.T.contiguous() for matrix in down])

    def slots(self) -> list[Slot]:
        return [Slot(self.module, "gate_up_proj"), Slot(self.module, "down_proj")]

    def _gate_up_rows(self, keep: Tensor) -> Tensor:
        return torch.cat([part.repeat(2) for part in keep.split(self.widths)])

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        gate_up, down = self.slots()
        down_mask = keep[:, None] if isinstance(self.module, CompactExperts) else keep.view(len(self.widths), 1, -1)
        return [(gate_up, self._gate_up_rows(keep).view(*gate_up.tensor.shape[:-1], 1)), (down, down_mask)]

    def compact(self, model: nn.Module, keep: Tensor) -> None:
        keep = keep.to(self.module.down_proj.device)
        rows, atoms = self._gate_up_rows(keep).nonzero()[:, 0], keep.nonzero()[:, 0]
        gate_up = self.module.gate_up_proj.detach().flatten(0, -2).index_select(0, rows)
        widths = [int(part.sum()) for part in keep.split(self.widths)]
        self._replace(
            model, CompactExperts(gate_up, self.outgoing().index_select(0, atoms), widths, gate_of(self.module))
        )

    def _replace(self, model: nn.Module, compact: CompactExperts) -> None:
        for slot in self.slots():
            getattr(compact, slot.attribute).requires_grad_(slot.tensor.requires_grad)
        carry_zeros(self.module, compact)
        model.set_submodule(self.name, compact.train(self.module.training))
        self.module = compact

    def reserve(self, model: nn.Module, widths: Sequence[int]) -> None:
        """Put compact experts of these widths in the model, for a checkpoint to fill."""
        old, atoms = self.module.gate_up_proj, sum(widths)
        gate_up, down = old.new_empty(2 * atoms, old.shape[-1]), old.new_empty(atoms, old.shape[-1])
        self._replace(model, CompactExperts(gate_up, down, widths, gate_of(self.module)))

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        starts = [0, *itertools.accumulate(self.widths)]

        def observe(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
            if site != "atoms":
                return node
            atoms, where = inputs.detach(), slice(starts[expert], starts[expert + 1])
            return observer(Observation(where, lambda: atoms[..., None], node, lambda g: g[..., None]))

        with looped(self.module, observe):
            yield
