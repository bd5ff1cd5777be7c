"""Experts held as a list or dict of MLPs, as in Switch Transformers and most remote code."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..record.history import Record
from .base import Observation, Observer, Slot
from .dense import DenseUnits
from .units import UnitTarget


class ListedExperts(UnitTarget):
    """The units of all the MLPs, ranked and reported as one layer. Each stays the module that it is."""

    routed = True
    members: Sequence[DenseUnits]

    def __init__(self, name: str, module: nn.Module, members: Sequence[DenseUnits]) -> None:
        super().__init__(name, [name], refusal=next(filter(None, (member.refusal for member in members)), None))
        self.module, self.members = module, list(members)
        for member in members:
            member.is_sublayer = False  # each gets other tokens

    @property
    def widths(self) -> list[int]:
        return [member.size for member in self.members]

    def original_size(self, record: Record) -> int:
        return record.original_experts(self.name, self.widths)[1]

    @property
    def hidden_size(self) -> int:
        return self.members[0].hidden_size

    def incoming(self) -> Tensor:
        return torch.cat([member.incoming() for member in self.members])

    def outgoing(self) -> Tensor:
        return torch.cat([member.outgoing() for member in self.members])

    def slots(self) -> list[Slot]:
        return [slot for member in self.members for slot in member.slots()]

    def _split(self, keep: Tensor) -> Iterator[tuple[DenseUnits, Tensor]]:
        return zip(self.members, keep.split(self.widths), strict=True)

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [pair for member, part in self._split(keep) for pair in member.masks(part)]

    def cut_shapes(self, width: int) -> Iterator[tuple[Slot, int, int]]:
        for member in self.members:
            yield from member.cut_shapes(width)

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        return [slot for member, part in self._split(keep) for slot in member.compact(model, part)]

    def widen(self, model: nn.Module, width: int, stock_model: nn.Module | None) -> None:
        for member in self.members:
            member.widen(model, width, stock_model)

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(where: slice, seen: Observation) -> Tensor:
            return observer(dataclasses.replace(seen, where=where))

        spans = itertools.pairwise([0, *itertools.accumulate(self.widths)])
        with contextlib.ExitStack() as stack:
            for member, span in zip(self.members, spans, strict=True):
                stack.enter_context(member.watch(functools.partial(observe, slice(*span))))
            yield
