"""What a model costs in FLOPs, bytes or seconds, and how much of that lies in each target."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ..calibration.batches import Batch
from ..runtime.running import eval_mode, measuring, plain_experts
from ..structures.base import Observation
from ..structures.units import UnitTarget

#: For each target, the units that each of its experts keeps.
Widths = Mapping[UnitTarget, Sequence[int]]


@dataclass
class Costs:
    total: float
    #: For each target, the cost of each module or tensor that shrinks with it. Two targets may share one.
    parts: dict[UnitTarget, dict[object, float]]
    #: For routed experts, how many tokens each expert got, if the cost depends on that.
    usage: dict[UnitTarget, list[float]] = field(default_factory=dict)

    def use_routing(self, tokens: Mapping[str, Sequence[int]]) -> None:
        """Take each expert's tokens from the whole calibration, in place of the few samples."""
        self.usage |= {t: [max(count, 1) for count in tokens[t.name]] for t in self.usage if t.name in tokens}

    def of_unit(self, target: UnitTarget) -> list[float]:
        """For each of the target's experts, the cost of one unit."""
        usage = self.usage.get(target, [1] * len(target.widths))
        weighted_size = sum(count * width for count, width in zip(usage, target.widths, strict=True))
        return [sum(self.parts[target].values()) * count / max(weighted_size, 1e-30) for count in usage]

    def after(self, widths: Widths) -> float:
        """The total that is left. A layer that loses both inputs and outputs shrinks by both shares."""
        left: dict[object, float] = {}
        for target, kept in widths.items():
            if whole := sum(self.parts[target].values()):
                share = sum(cost * width for cost, width in zip(self.of_unit(target), kept, strict=True)) / whole
                left |= {part: left.get(part, cost) * share for part, cost in self.parts[target].items()}
        before = {part: cost for target in widths for part, cost in self.parts[target].items() if part in left}
        return self.total - sum(before.values()) + sum(left.values())


def stored_costs(targets: Sequence[UnitTarget], size_of: Callable[[Tensor], int], total: float | None = None) -> Costs:
    """Bytes or parameters. The total defaults to that of the targets."""
    parts: dict[UnitTarget, dict[object, float]] = {
        target: {id(slot.tensor): size_of(slot.tensor) for slot in target.slots()} for target in targets
    }
    distinct = {part: cost for costs in parts.values() for part, cost in costs.items()}
    return Costs(sum(distinct.values()) if total is None else total, parts)


def flop_costs(model: nn.Module, targets: Sequence[UnitTarget], samples: Sequence[tuple[Batch, float]]) -> Costs:
    """The mean FLOPs of one sample, by torch's own counter."""
    from torch.utils import flop_counter

    def attention(query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **__: object) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])

    on_cpu = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}  # which the counter lacks
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=on_cpu)
    with counter, torch.no_grad(), measuring(model), plain_experts(model), _usage(targets) as usage:
        costs = _metered(model, targets, samples, counter.get_total_flops)
    costs.usage = usage
    return costs


def time_costs(model: nn.Module, targets: Sequence[UnitTarget], batches: Sequence[Batch]) -> Costs:
    """The seconds that the batches take, as users run the model."""
    seconds(model, batches)
    with torch.no_grad(), eval_mode(model):
        return _metered(model, targets, [(batch, 1) for batch in batches], clock)


def clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


@torch.no_grad()
def seconds(model: nn.Module, batches: Sequence[Batch]) -> float:
    with eval_mode(model):
        start = clock()
        for batch in batches:
            batch.run(model)
        return clock() - start


def _metered(
    model: nn.Module, targets: Sequence[UnitTarget], samples: Sequence[tuple[Batch, float]], meter: Callable[[], float]
) -> Costs:
    """Run the samples, and charge each step of the meter to the innermost watched module that is running."""
    watched = {module for target in targets for module in target.working_modules()}
    spent: dict[nn.Module, float] = collections.defaultdict(float)
    running, last_reading, weight = [model], meter(), 0.0

    def charge() -> None:
        nonlocal last_reading
        spent[running[-1]] += weight * ((reading := meter()) - last_reading)
        last_reading = reading

    def enter(module: nn.Module, args: object) -> None:
        charge()
        running.append(module)

    def leave(module: nn.Module, args: object, output: object) -> None:
        charge()
        running.pop()

    with contextlib.ExitStack() as hooks:
        for module in watched:
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(leave))
        for batch, weight in samples:  # noqa: B007 - `charge` reads the weight
            batch.run(model)
            charge()
    return Costs(sum(spent.values()), {t: {module: spent[module] for module in t.working_modules()} for t in targets})


@contextlib.contextmanager
def _usage(targets: Sequence[UnitTarget]) -> Iterator[dict[UnitTarget, list[float]]]:
    """Count the tokens that reach each routed expert. The dict is filled when the context ends."""
    tokens = {target: torch.zeros(target.size) for target in targets if target.routed}

    def count(target: UnitTarget, seen: Observation) -> Tensor:
        tokens[target][seen.where] += len(seen.read_inputs())
        return seen.node

    usage: dict[UnitTarget, list[float]] = {}
    with contextlib.ExitStack() as stack:
        for target in tokens:
            stack.enter_context(target.watch(functools.partial(count, target)))
        yield usage
    usage.update({t: [float(part[0]) for part in counts.split(t.widths)] for t, counts in tokens.items()})
