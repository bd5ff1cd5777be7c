"""Where a pruning's statistics come from: passes over the user's data, or statistics that were taken before."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import nn

from ..checkpoint.fingerprints import fingerprint
from ..offloading.borrowing import was_offloaded
from ..record.history import JsonObject
from ..runtime.running import input_device, measuring
from ..support.cache import digest
from .batches import Batch, Sampling, describe_batches, load_batches
from .blockwise import collect_by_block
from .collect import Sums, Wanted, collect
from .objective import add_decoder_inputs, check_loss, interleaved_parts
from .processes import ALONE, ProcessGroup
from .statistics import Statistics


class FromStatistics:
    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics

    def describe(self) -> JsonObject:
        return self.statistics.data

    def sums(self, wanted: Wanted) -> Sums:
        return self.statistics.sums

    def sums_by_block(self, wanted: Wanted, changes: bool = False) -> Iterator[Sums]:
        yield {target.name: self.statistics[target.name] for target in wanted}

    def has_room_for(self, covariances: Wanted) -> bool:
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

    def describe(self) -> JsonObject:
        return describe_batches(self.batches, self.data)

    def sums(self, wanted: Wanted) -> Sums:
        """All these sums at once, on the CPU. An accelerator holds the covariances of one block at a time."""
        by_block = [target for target in wanted if "covariance" in wanted[target] and _on_accelerator(self.model)]
        rest = {
            target: set(names) - {"covariance"} if target in by_block else names for target, names in wanted.items()
        }
        sums = collect(self.model, rest, self.batches, self.sampling.seed, self.processes) if rest else {}
        for block in self.sums_by_block(dict.fromkeys(by_block, ("covariance",))):
            sums |= {name: sums[name] | values for name, values in block.items()}
        return sums

    def sums_by_block(self, wanted: Wanted, changes: bool = False) -> Iterator[Sums]:
        if wanted:
            yield from collect_by_block(self.model, wanted, self.batches, changes, self.processes)

    def has_room_for(self, covariances: Wanted) -> bool:
        """Whether to take them all in the first pass: a second one would be long, and together they are small."""
        if _on_accelerator(self.model) or any(map(was_offloaded, self.model.modules())):
            return False
        values = sum(math.prod(target.statistic_shapes(["covariance"])["covariance"]) for target in covariances)
        is_small = values * torch.float32.itemsize <= sum(tensor.nbytes for tensor in self.model.parameters()) / 2
        return is_small and len(interleaved_parts(self.batches)) > 1


def _on_accelerator(model: nn.Module) -> bool:
    return input_device(model).type != "cpu"
