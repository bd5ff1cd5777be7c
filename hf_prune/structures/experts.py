"""Atoms: the hidden units of fused experts."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.packing import BLOCK, is_packed, unpack
from ..offloading.borrowing import carry_placement
from ..offloading.paging import stored_like
from ..record.history import Record
from ..runtime import stock
from ..runtime.experts import CompactExperts, looped, unsupported_layout
from ..runtime.zeros import carry_zeros, release_zeros
from ..support import internals
from ..support.errors import PruningError
from . import layers
from .base import Observation, Observer, Slot, Target, TargetSums
from .refit import fit_rows
from .units import Grouping, UnitTarget
from .whole_target import WholeExperts

#: The stock experts' `grouped_mm` needs rows of a multiple of 16 bytes, also after a cast to bf16.
_ALIGNMENT = 8


class ExpertAtoms(UnitTarget):
    """An atom is a row of an expert's `gate`, the same row of its `up`, their biases, and that column of its `down`."""

    routed = True

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__(name, [name], refusal=unsupported_layout(module))
        self.module: Any = module

    @property
    def is_compact(self) -> bool:
        return isinstance(self.module, CompactExperts)

    @property
    def flags(self) -> stock.Flags:
        """The layout of the stock experts, also after they have been replaced."""
        return self.module.origin if self.is_compact else stock.flags_of(self.module)

    @property
    def widths(self) -> list[int]:
        if self.is_compact:
            return list(self.module.widths)
        experts, _, width = self.flags.matrices(self.module.down_proj).shape
        return [width] * experts

    def slots(self) -> list[Slot]:
        up = "gate_up_proj" if self.is_compact else self.flags.up_name
        return [Slot(self.module, name) for name in (up, *[f"{up}_bias"] * self.flags.has_bias, "down_proj")]

    def original_size(self, record: Record) -> int:
        return record.original_experts(self.name, self.widths)[1]

    def why_final(self) -> str | None:
        if self.is_compact and self.module.child_routing:
            return "it has child routing, which depends on the order of its atoms. Start from the original model"
        return None

    def group_size(self, grouping: Grouping) -> int:
        size = super().group_size(grouping)
        return math.lcm(size, _ALIGNMENT) if grouping.one_width else size

    def whole_experts(self, model: nn.Module) -> WholeExperts:
        return WholeExperts(model, self)

    def statistic_shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        """An atom's row of "covariance" is with the atoms of its own expert."""
        shapes = super().statistic_shapes(set(names) - {"covariance"})
        return shapes | {"covariance": (self.size, max(self.widths))} if "covariance" in names else shapes

    def refit_source(self) -> Target | None:
        """The covariances of experts wider than the hidden size would outweigh them, and need more tokens."""
        return self if max(self.widths) <= self.hidden_size else None

    def refitted(self, sums: TargetSums, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        rows = self.outgoing().clone()
        tensors = (rows, sums["covariance"].to(rows.device), keep.to(rows.device), sums["tokens"])
        for expert, covariance, kept, tokens in zip(*(tensor.split(self.widths) for tensor in tensors), strict=True):
            fit_rows(expert, covariance[:, : len(expert)], kept, int(tokens[0]), has_outliers=True)
        slot = self.slots()[-1]
        return [(slot, rows if self.is_compact else self._stacked(slot, rows))]

    def _dim(self, slot: Slot) -> int:
        """The dimension of a tensor that runs over the atoms."""
        if self.is_compact:
            return 0
        return 1 + (slot.tensor.ndim == 3 and (slot.attribute == "down_proj") != self.flags.is_transposed)

    def _rows(self, slot: Slot) -> Tensor:
        """A tensor with its atoms first, expert after expert."""
        tensor = slot.tensor.detach()
        if self._dim(slot) < 2:
            return tensor.flatten(0, self._dim(slot))
        # One matrix at a time, because torch has a fast transposing copy only for two dimensions.
        return torch.cat([matrix.T.contiguous() for matrix in tensor])

    def _places(self, slot: Slot) -> Tensor:
        """Where each atom lies in `_rows(slot)`: [atoms, 2] for gate and up, else [atoms, 1]."""
        atoms = torch.arange(self.size, device="cpu")[:, None]
        if slot.attribute == "down_proj" or not self.flags.has_gate:
            return atoms
        if not (self.is_compact or self.flags.is_concatenated):
            return torch.cat([2 * atoms, 2 * atoms + 1], dim=1)
        widths = torch.tensor(self.widths, device="cpu")
        ends = torch.stack([widths.cumsum(0) - widths, widths.cumsum(0)], dim=1)
        return atoms + ends.repeat_interleave(widths, dim=0)

    def _take(self, slot: Slot, places: Tensor) -> Tensor:
        return self._rows(slot).index_select(0, places.flatten().to(slot.tensor.device))

    def incoming(self) -> Tensor:
        slot = self.slots()[0]
        return self._take(slot, self._places(slot)).view(self.size, -1)

    def outgoing(self) -> Tensor:
        return self._rows(self.slots()[-1])

    def alive(self) -> Tensor:
        if not is_packed(down := self.slots()[-1].tensor):
            return super().alive()
        return unpack(down, down.shape[1] * BLOCK, torch.float32).any(1)

    def _spread(self, slot: Slot, values: Tensor) -> tuple[Slot, Tensor]:
        if slot.attribute != "down_proj" and self.flags.has_gate:
            values = values[self._places(slot).flatten().argsort() // 2]
        shape = [len(self.widths), *[1] * (slot.tensor.ndim - 1)]
        shape[self._dim(slot)] = -1
        return slot, values.view(shape)

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [self._spread(slot, keep) for slot in self.slots()]

    def gated(self, values: Tensor) -> tuple[Slot, Tensor]:
        return self._spread(self.slots()[-1], values)

    def cut_shapes(self, width: int) -> Iterator[tuple[Slot, int, int]]:
        for slot in self.slots():
            yield slot, self._dim(slot), slot.tensor.shape[self._dim(slot)] * width // self.widths[0]

    def compact(self, model: nn.Module, keep: Tensor, scores: Tensor | None = None) -> list[Slot]:
        """With `scores`, each expert's atoms are stored best first."""
        kept: Sequence[Tensor] = keep.cpu().nonzero()[:, 0].split([int(part.sum()) for part in keep.split(self.widths)])
        if scores is not None:
            kept = [atoms[scores.cpu()[atoms].argsort(descending=True, stable=True)] for atoms in kept]
        tensors = []
        for slot in self.slots():
            places = self._places(slot)
            tensors.append(self._take(slot, torch.cat([places[atoms].T.flatten() for atoms in kept])))
        self._replace(model, tensors, [len(atoms) for atoms in kept])
        return []

    def reserve(self, model: nn.Module, widths: Sequence[int]) -> None:
        """Put compact experts of these widths in the model, for a checkpoint to fill."""
        slots, hidden = self.slots(), self.hidden_size
        rows = (1 + self.flags.has_gate) * sum(widths)
        shapes = [(rows, hidden), *[(rows,)] * self.flags.has_bias, (sum(widths), hidden)]
        self._replace(model, [slot.tensor.new_empty(shape) for slot, shape in zip(slots, shapes, strict=True)], widths)

    def _replace(self, model: nn.Module, tensors: Sequence[Tensor], widths: Sequence[int]) -> None:
        old, flags, slots = self.module, self.flags, self.slots()
        if self.is_compact:
            gate, post_norm = old.gate, old.post_norm
        else:
            gate = stock.concatenated_gate(old)
            post_norm = internals.post_norm_function(old) if flags.has_post_expert_norm else None
        bias = tensors[1] if flags.has_bias else None
        self.module = CompactExperts(tensors[0], tensors[-1], widths, gate, bias, post_norm=post_norm)
        self.module.origin = flags
        self._take_over(model, slots)

    def _take_over(self, model: nn.Module, old_slots: Sequence[Slot]) -> None:
        """Put the new module in the old one's place, with all of it that has no atoms."""
        old = old_slots[0].module
        for before, after in zip(old_slots, self.slots(), strict=True):
            after.tensor.requires_grad_(before.tensor.requires_grad)
            after.tensor.data = stored_like(before.tensor, after.tensor.data)
        if self.flags.has_bias:
            self.module.down_proj_bias = old.down_proj_bias
            release_zeros(old, old_slots[1].attribute)
        for name, child in old.named_children():
            if child.state_dict():
                self.module.add_module(name, child)
        carry_zeros(old, self.module, {old_slots[0].attribute: self.slots()[0].attribute})
        carry_placement(old, self.module)
        model.set_submodule(self.name, self.module.train(old.training))

    def narrow(self, model: nn.Module, keep: Tensor) -> None:
        kept = keep.cpu().nonzero()[:, 0]
        tensors = {}
        for slot in self.slots():
            rows = self._take(slot, self._places(slot)[kept].flatten().sort().values)
            tensors[slot.attribute] = self._stacked(slot, rows)
        layers.replace_tensors(self.module, tensors)

    def _stacked(self, slot: Slot, rows: Tensor) -> Tensor:
        """The inverse of `_rows`, for stock experts."""
        stack = rows.unflatten(0, (len(self.widths), -1))
        return stack if self._dim(slot) < 2 else torch.stack([matrix.T.contiguous() for matrix in stack])

    def widen(self, model: nn.Module, width: int, stock_model: nn.Module | None) -> None:
        """Move the atoms into the stock model's experts, and fill the rest with zeros."""
        if not self.is_compact and self.widths[0] == width:
            return
        if stock_model is None:
            raise PruningError("Only a transformers model has a config to build its stock experts from.")
        empty = stock_model.get_submodule(self.name)
        slots, widths, wide = self.slots(), self.widths, ExpertAtoms(self.name, empty)
        used = torch.cat([torch.arange(full) < width for full, width in zip(wide.widths, widths, strict=True)])
        for old, new in zip(slots, wide.slots(), strict=True):
            values, places = self._take(old, self._places(old)), wide._places(new)
            rows = values.new_zeros(places.numel(), *values.shape[1:])
            rows[places[used].flatten()] = values
            setattr(empty, new.attribute, nn.Parameter(wide._stacked(new, rows)))
        self.module = empty
        self._take_over(model, slots)

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        starts = [0, *itertools.accumulate(self.widths)]

        def observe(expert: int, site: str, weights: Tensor, node: Tensor) -> Tensor:
            if site != "atoms":
                return node
            atoms, where = node.detach(), slice(starts[expert], starts[expert + 1])
            return observer(
                Observation(where, lambda: atoms[..., None], node, lambda g: g[..., None], weights.detach())
            )

        with looped(self.module, observe):
            yield
