"""Turning `flops`, `size`, `speedup`, or a sparsity over several structures, into what the model may cost."""

import contextlib
import copy
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ..allocation.plan import Plan
from ..calibration.batches import Batch
from ..calibration.samples import typical_batches, typical_samples
from ..config import Request
from ..config.amounts import size_in_bytes
from ..record.history import new_record, stored_tensors
from ..report import pruning_report
from ..runtime.undo import trial
from ..structures import layers
from ..structures.base import Observation
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from ..support.tables import format_bytes
from .cost_budget import Limit
from .costs import Costs, Widths, clock, flop_costs, seconds, stored_costs, time_costs

#: A safetensors file spends at most about this many bytes on each tensor's name, shape and place.
_HEADER_BYTES = 160
_TIMING_ROUNDS = 3
#: Timing every width of one shape may take this long. Larger layers are close enough to linear.
_SECONDS_PER_SHAPE = 5


@dataclass
class CountedLimit:
    """A cost that can be counted from the widths."""

    costs: Costs
    allowed: float
    refusal: Callable[[float], str]
    attempts: int = 16
    tolerance: float = 1e-3

    def cost_of(self, widths: Widths) -> float:
        return self.costs.after(widths)

    def relative_costs(self, target: UnitTarget, widths: Sequence[int]) -> np.ndarray:
        return np.array(widths) / max(widths[0], 1)


def limit_for(
    model: nn.Module, targets: Sequence[UnitTarget], request: Request, batches: Callable[[], Sequence[Batch]]
) -> Limit:
    """`batches` are called for only where the cost depends on the inputs."""
    measure, amount = request.goal.measure, request.goal.amount
    if measure == "size" or isinstance(amount, str):
        return _size_limit(model, targets, amount)
    if measure == "flops":
        return _flops_limit(model, targets, amount, batches())
    if measure == "speedup":
        return TimedLimit(model, targets, request, amount, typical_batches(batches()))
    return _parameter_limit(model, targets, amount)


def _rounded_up(share: float) -> str:
    return f"{math.ceil(share * 1e3) / 1e3:g}"


def _flops_limit(model: nn.Module, targets: Sequence[UnitTarget], share: float, batches: Sequence[Batch]) -> Limit:
    record = new_record(model)
    if not record.flops and sum(parameter.numel() for parameter in model.parameters()) < record.parameters_before:
        raise PruningError("flops counts from the original model, and its FLOPs were not recorded. Start from it.")
    costs = flop_costs(model, targets, typical_samples(batches))
    original = costs.total / record.flops_share

    def refusal(lowest: float) -> str:
        return f"flops={share:g} is out of reach: the lowest possible is {_rounded_up(lowest / original)}."

    return CountedLimit(costs, share * original, refusal)


def _size_limit(model: nn.Module, targets: Sequence[UnitTarget], size: float | str) -> Limit:
    used, allowed, refusal = size_budget(model, size)
    return CountedLimit(stored_costs(targets, lambda t: t.nbytes, used), allowed, refusal)


def size_budget(model: nn.Module, size: float | str) -> tuple[int, float, Callable[[float], str]]:
    """The bytes that the model takes, those that it may take, and what to say if it cannot get below some."""
    report = pruning_report(model)
    header = _HEADER_BYTES * len(stored_tensors(model)) if isinstance(size, str) else 0
    allowed = (size_in_bytes(size) or 0) if isinstance(size, str) else size * report.bytes_before

    def refusal(lowest: float) -> str:
        share = _rounded_up(lowest / report.bytes_before)
        return f"size={size!r} is out of reach: the lowest possible is {share}, or {format_bytes(lowest)}."

    return report.bytes_after + header, allowed, refusal


def _parameter_limit(model: nn.Module, targets: Sequence[UnitTarget], sparsity: float) -> Limit:
    record, costs = new_record(model), stored_costs(targets, torch.numel)
    gone = sum(
        target.original_unit_parameters(record) * (target.original_size(record) - target.size) for target in targets
    )
    original = costs.total + gone

    def refusal(lowest: float) -> str:
        highest = math.floor((1 - lowest / original) * 1e4) / 1e4
        return f"sparsity={sparsity} is out of reach: the highest possible sparsity is {highest:g}."

    return CountedLimit(costs, (1 - sparsity) * original, refusal)


class TimedLimit:
    """A cost that is found by cutting the model for a trial, and timing it in turns with the uncut one."""

    attempts, tolerance = 6, 0.1

    def __init__(
        self, model: nn.Module, targets: Sequence[UnitTarget], request: Request, speedup: float, batches: list[Batch]
    ) -> None:
        self.model, self.request, self.speedup, self.batches = model, request, speedup, batches
        self.costs = time_costs(model, targets, batches)
        self.allowed = self.costs.total / speedup
        self._rows = _rows_seen(model, targets, batches[len(batches) // 2])
        self._product_seconds: dict[tuple[int, ...], float] = {}

    def cost_of(self, widths: Widths) -> float:
        keep = {t.name: t.first_units(kept) for t, kept in widths.items()}
        plan, shares = Plan(keep, {name: mask.float() for name, mask in keep.items()}), []
        for _ in range(_TIMING_ROUNDS):
            uncut = seconds(self.model, self.batches)
            with trial(self.model):
                targets = [copy.copy(target) for target in widths]  # a cut may point a target at a new module
                self.request.layout.commit(self.model, targets, plan, self.request.goal.grouping)
                seconds(self.model, self.batches[:1])  # new shapes are slow at first
                shares.append(seconds(self.model, self.batches) / uncut)
        return self.costs.total * statistics.median(shares)

    def relative_costs(self, target: UnitTarget, widths: Sequence[int]) -> np.ndarray:
        """By timing the target's products at each width, as some run much better than their neighbours."""
        if target not in self._rows or self._seconds_at(target, widths[0]) * len(widths) > _SECONDS_PER_SHAPE:
            return np.array(widths) / max(widths[0], 1)
        times = np.array([self._seconds_at(target, width) for width in widths])
        return times / times[0]

    def _seconds_at(self, target: UnitTarget, width: int) -> float:
        total = 0.0
        for slot, dim, size in target.cut_shapes(width):
            if slot.tensor.ndim == 2 and size:
                sides = [size if axis == dim else side for axis, side in enumerate(slot.tensor.shape)]
                shape = (self._rows[target], sides[layers.out_dim(slot.module)], sides[layers.in_dim(slot.module)])
                if shape not in self._product_seconds:
                    self._product_seconds[shape] = _time_product(*shape, slot.tensor)
                total += self._product_seconds[shape]
        return total

    def refusal(self, lowest: float) -> str:
        best = math.floor(self.costs.total / lowest * 10) / 10
        return f"speedup={self.speedup:g} is out of reach: the highest possible on this device is about {best:g}."


def _time_product(rows: int, outputs: int, inputs: int, like: torch.Tensor) -> float:
    x, weight, times = like.new_ones(rows, inputs), like.new_ones(outputs, inputs), []
    for _ in range(_TIMING_ROUNDS):
        start = clock()
        nn.functional.linear(x, weight)
        times.append(clock() - start)
    return min(times)


def _rows_seen(model: nn.Module, targets: Sequence[UnitTarget], batch: Batch) -> dict[UnitTarget, int]:
    """How many tokens of the batch go through each transformer sublayer."""
    rows = {}

    def note(target: UnitTarget, seen: Observation) -> torch.Tensor:
        rows[target] = len(seen.read_inputs())
        return seen.node

    with contextlib.ExitStack() as stack:
        for target in targets:
            if target.is_sublayer:
                stack.enter_context(target.watch(functools.partial(note, target)))
        seconds(model, [batch])
    return rows
