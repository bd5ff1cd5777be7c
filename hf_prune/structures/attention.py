"""The heads of one attention sublayer. Query heads that share a key and value head are one unit."""

import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..allocation.selection import removable_groups
from ..runtime.sublayers import HEAD_COUNT, KeptHeads, counts_in_config, kept_heads, set_kept_heads, takes_bias
from . import layers
from .base import Slot
from .dense import DenseUnits
from .units import Grouping

#: Attributes that may hold the heads' total width.
_TOTAL_WIDTH = re.compile(r"(all_head|split|hidden|qkv?|kv|projection)_size|((inner|embed|inner_attn|internal)_)?dim")


class AttentionHeads(DenseUnits):
    """`core` is the module that holds the producers and computes the attention. BERT's consumer is outside it."""

    kind = "head"

    def __init__(
        self,
        name: str,
        producers: Mapping[str, nn.Module],
        consumer: tuple[str, nn.Module],
        core: tuple[str, nn.Module],
        heads: int,
        shared_heads: int,
    ) -> None:
        super().__init__(name, producers, consumer)
        self.modules.append(consumer[0])
        self.core_name, self.core = core
        #: The inputs of the consumer for each head, and the query heads for each key and value head.
        self.head_width, self.queries_per_unit = self.consumer.shape[-1] // heads, heads // shared_heads
        #: Whether a fused projection runs head by head, rather than all queries, all keys and all values. A probe says.
        self.is_interleaved = False

    @property
    def heads(self) -> int:
        return self.consumer.shape[-1] // self.head_width

    @property
    def widths(self) -> list[int]:
        return [self.heads // self.queries_per_unit]

    def group_size(self, grouping: Grouping) -> int:
        """One, unless the user named a quantiser. Then the inputs of the output projection stay whole blocks."""
        block = grouping.block or 1
        return block // math.gcd(block, self.head_width * self.queries_per_unit)

    def groups(self, grouping: Grouping) -> list[list[int]]:
        return [removable_groups(self.size, self.group_size(grouping), None)]

    @property
    def has_blocks(self) -> bool:
        return False  # its units are heads

    def explain_floor(self, grouping: Grouping, highest: float) -> str:
        fewest = "a key and value head" if self.group_size(grouping) == 1 else "one of the quantizer's blocks"
        return f"each attention keeps {fewest}, so the highest possible sparsity is {highest:g}."

    def _blocks(self, producer: nn.Module) -> list[int]:
        """The sizes of the runs of its outputs that each go through all the units once."""
        size, queries = layers.outputs(producer), self.consumer.shape[-1]
        keys = queries // self.queries_per_unit
        if not self.is_interleaved and len(self.producers) == 1:
            return [queries, keys, keys]
        is_keys_and_values = not self.is_interleaved and len(self.producers) == 2 and size == 2 * keys != queries
        return [keys, keys] if is_keys_and_values else [size]

    def _spread(self, producer: nn.Module, values: Tensor) -> Tensor:
        return torch.cat([values.repeat_interleave(block // self.size) for block in self._blocks(producer)])

    def _cuts(self, keep: Tensor) -> Iterator[tuple[Slot, int, Tensor]]:
        for producer in self.producers.values():
            yield Slot(producer, "weight"), layers.out_dim(producer), self._spread(producer, keep)
            if producer.bias is not None:
                yield Slot(producer, "bias"), 0, self._spread(producer, keep)
        for name, tensor in self.core.named_parameters(recurse=False):
            if tensor.shape == (self.heads,):  # such as an attention sink for each head
                yield Slot(self.core, name), 0, keep.repeat_interleave(self.queries_per_unit)
        slot = self.consumer.slot
        yield slot, layers.in_dim(slot.module), keep.repeat_interleave(self.consumer.shape[-1] // self.size)

    def incoming(self) -> Tensor:
        units = torch.arange(self.size, device="cpu")
        rows = [
            layers.matrix(layer)[self._spread(layer, units).argsort(stable=True)] for layer in self.producers.values()
        ]
        return torch.cat([part.reshape(self.size, -1) for part in rows], dim=1)

    def alive(self) -> Tensor:
        return self.outgoing().abs().amax(1) > 0

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        """The consumer alone, so that the masks of a loaded model need no probe to tell a fused layout."""
        return [self._shaped(*list(self._cuts(keep))[-1])]

    def working_modules(self) -> list[nn.Module]:
        return list(dict.fromkeys([*super().working_modules(), self.core]))

    def config_values(self, width: int) -> list[tuple[int, int]]:
        return [(self.size, width), (self.heads, width * self.queries_per_unit)]

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        return self._cut(model, keep, notes_heads=takes_bias(self.core) or bool(counts_in_config(self.core)))

    def narrow(self, model: nn.Module, keep: Tensor) -> None:
        """The config will give the new counts, so the stock forward serves unless it was replaced before."""
        self._cut(model, keep, notes_heads=kept_heads(self.core) is not None)

    def _cut(self, model: nn.Module, keep: Tensor, notes_heads: bool) -> list[Slot]:
        if keep.all():
            return []
        if notes_heads:
            before, stays = self.kept_heads(), keep.repeat_interleave(self.queries_per_unit).tolist()
            heads = [head for head, is_kept in zip(before.heads, stays, strict=True) if is_kept]
            set_kept_heads(self.core, KeptHeads(heads, before.of))
        counters, old_size = list(self._counters(model)), self.size
        resized = super().compact(model, keep)
        for counter in counters:
            vars(counter.module)[counter.attribute] = vars(counter.module)[counter.attribute] * self.size // old_size
        return resized + counters

    def kept_heads(self) -> KeptHeads:
        return kept_heads(self.core) or KeptHeads(list(range(self.heads)), self.heads)

    def _counters(self, model: nn.Module) -> Iterator[Slot]:
        """The attributes that follow the number of heads."""
        width = self.consumer.shape[-1]
        for module in dict.fromkeys([model.get_submodule(self.name), self.core]):
            for name, value in vars(module).items():
                if type(value) is not int:
                    continue
                is_count = HEAD_COUNT.fullmatch(name) and value in (self.heads, self.size) and "_per_" not in name
                is_width = _TOTAL_WIDTH.fullmatch(name) and value in (width, width // self.queries_per_unit)
                if is_count or is_width:
                    yield Slot(module, name)
