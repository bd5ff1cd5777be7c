"""Where a pruning's statistics come from: passes over the user's data, or statistics that were taken before."""

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers.utils import logging

from ..checkpoint.fingerprints import fingerprint
from ..offloading.borrowing import was_offloaded
from ..record.history import JsonObject
from ..runtime.running import input_device, measuring
from ..structures.base import MEASURED_STATISTICS, TargetSums
from ..structures.units import UnitTarget
from ..support.cache import digest
from .batches import Batch, Sampling, describe_batches, load_batches, make_batches
from .blockwise import collect_by_block
from .collect import Sums, Wanted, collect, united
from .objective import add_decoder_inputs, check_loss
from .processes import ALONE, ProcessGroup
from .statistics import Statistics
from .trials import Trials

#: Covariances of up to this many bytes, or half the model's, are taken in one pass.
_ROOM = 1 << 30


class FromStatistics:
    processes = ALONE

    def __init__(self, statistics: Statistics) -> None:
        self.statistics, self.batches = statistics, statistics.batches

    def describe(self) -> JsonObject:
        return self.statistics.data

    def sums(self, wanted: Wanted) -> Sums:
        return self.statistics.sums

    def sums_by_block(self, wanted: Wanted, changes: bool = False) -> Iterator[Sums]:
        yield {target.name: self.statistics[target.name] for target in wanted}

    def has_room_for(self, wanted: Wanted) -> bool:
        return True


class FromData:
    """The data is read when it is first needed."""

    def __init__(
        self, model: nn.Module, data: object, tokenizer: object, sampling: Sampling, processes: ProcessGroup = ALONE
    ) -> None:
        self.model, self.data, self.tokenizer = model, data, tokenizer
        self.sampling, self.processes = sampling, processes

    @functools.cached_property
    def batches(self) -> list[Batch]:
        batches = load_batches(self.model, self.sampling, self.data, self.tokenizer)
        with measuring(self.model):
            add_decoder_inputs(self.model, batches)
            check_loss(self.model, batches)
        if self.processes.size > 1:
            self.processes.check_same(models=fingerprint(self.model), data=digest([b.inputs for b in batches]))
        return batches

    @functools.cached_property
    def _trials(self) -> Trials:
        return Trials(self.model, self.batches, self.sampling.seed, self.processes)

    def leave_out(self, batches: Sequence[Batch]) -> None:
        """Do not calibrate on these samples, unless they are over a quarter of the data."""
        if not batches:
            return
        unwanted = {digest(batch.only([index]).inputs) for batch in batches for index in batch.indices}
        samples = {index: batch.only([index]).inputs for batch in self.batches for index in batch.indices}
        kept = [samples[index] for index in sorted(samples) if digest(samples[index]) not in unwanted]
        if 0.75 * len(samples) <= len(kept) < len(samples):
            self.batches = make_batches(self.model, kept, self.sampling.batch_size)

    def describe(self) -> JsonObject:
        return describe_batches(self.batches, self.data)

    def sums(self, wanted: Wanted) -> Sums:
        """All these statistics, on the CPU. Covariances are taken block by block where memory is short."""
        if not wanted:
            return {}
        measured = {t: t.harm_inputs() for t in wanted if isinstance(t, UnitTarget) and "harm_scale" in wanted[t]}
        summed = united({t: set(names) - MEASURED_STATISTICS for t, names in wanted.items()}, *measured.values())
        by_block = {} if self.has_room_for(summed) else {t: ["covariance"] for t in summed if "covariance" in summed[t]}
        at_once = {target: set(names) - set(by_block.get(target, ())) for target, names in summed.items()}
        sums = collect(self.model, at_once, self.batches, self.sampling.seed, self.processes)
        kept = {target.name: {"tokens", *names} for target, names in wanted.items()}
        waiting = {target.name for target in by_block}
        for block in itertools.chain([{}], self.sums_by_block(by_block)):
            for name, values in block.items():
                sums[name] |= values
            waiting -= block.keys()
            ready = [target for target, needs in measured.items() if not any(t.name in waiting for t in needs)]
            for target in logging.tqdm(ready, desc="Measuring layers", leave=False):
                source = next(iter(measured.pop(target)), target)
                _measure(target, sums[target.name], sums[source.name], wanted[target], self._trials)
            for name in block:
                sums[name] = {key: value for key, value in sums[name].items() if key in kept.get(name, ())}
        vars(self).pop("_trials", None)  # it holds every block's outputs
        return {name: {key: sums[name][key] for key in sorted(keys)} for name, keys in kept.items()}

    def sums_by_block(self, wanted: Wanted, changes: bool = False) -> Iterator[Sums]:
        if wanted:
            yield from collect_by_block(self.model, wanted, self.batches, changes, self.processes)

    def has_room_for(self, wanted: Wanted) -> bool:
        """Whether all the covariances can be taken in the first pass, which saves a second one."""
        if _on_accelerator(self.model) or any(map(was_offloaded, self.model.modules())):
            return False
        shapes = [target.statistic_shapes(names).get("covariance", (0,)) for target, names in wanted.items()]
        room = max(sum(tensor.nbytes for tensor in self.model.parameters()) / 2, _ROOM)
        return sum(map(math.prod, shapes)) * torch.float32.itemsize <= room


def _measure(
    target: UnitTarget, own: dict[str, Tensor], inputs: TargetSums, names: Collection[str], trials: Trials
) -> None:
    """Add the statistics that are not sums over tokens. A target that the data never reached gets neutral ones."""
    is_reached = bool(own["tokens"].any())
    own["harm_scale"] = torch.ones(1)
    with torch.no_grad():
        if "elimination" in names:
            own["elimination"] = target.eliminate(inputs) if is_reached else torch.zeros(target.shape)
        if is_reached:
            device = target.slots()[-1].tensor.device
            scores = target.harm({name: value.to(device) for name, value in own.items()}).cpu()
            own["harm_scale"] = trials.harm_scale(target, scores, inputs)


def _on_accelerator(model: nn.Module) -> bool:
    return input_device(model).type != "cpu"
