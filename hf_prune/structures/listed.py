"""Experts held as a list or dict of MLPs, as in Switch Transformers and most remote code."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .base import Observation, Observer, Slot, UnitTarget
from .dense import DenseUnits


class ListedExperts(UnitTarget):
    """The units of all the MLPs, ranked and reported as one layer. Each stays the module that it is."""

    default_group_size = 64
    routed = True

    def __init__(self, name: str, module: nn.Module, members: Sequence[DenseUnits]) -> None:
        super().__init__(name, [name], refusal=next(filter(None, (member.refusal for member in members)), None))
        self.module, self.members = module, list(members)

    @property
    def widths(self) -> list[int]:
        return [member.size for member in self.members]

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

    def compact(self, model: nn.Module, keep: Tensor) -> None:
        for member, part in self._split(keep):
            member.compact(model, part)

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(where: slice, seen: Observation) -> Tensor:
            return observer(dataclasses.replace(seen, where=where))

        spans = itertools.pairwise([0, *itertools.accumulate(self.widths)])
        with contextlib.ExitStack() as stack:
            for member, span in zip(self.members, spans, strict=True):
                stack.enter_context(member.watch(functools.partial(observe, slice(*span))))
            yield


def members_of(targets: Sequence[Any]) -> list[Any]:
    """The targets, with each list of experts replaced by its MLPs."""
    return [part for target in targets for part in getattr(target, "members", [target])]
