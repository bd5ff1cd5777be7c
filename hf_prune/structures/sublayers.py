"""The structure "layer": a whole attention or MLP sublayer. The bias of its output projection stays."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache

from ..record.history import read_record
from ..runtime.sublayers import KeptHeads, set_kept_heads
from ..support.errors import PruningError
from ..support.formats import SUBLAYERS_FORMAT
from . import layers
from .attention import AttentionHeads
from .base import Candidate, Observation, Observer, Slot, Target, TargetSums
from .dense import DenseUnits
from .heads import find_attention
from .mlps import find_mlps
from .parts import is_spared
from .probing import failed_cuts
from .routed import routed_layers
from .structure import Cut, Structure, register_structure
from .units import Grouping, UnitTarget


class Sublayer(UnitTarget):
    """One unit: all the heads or hidden units of `inner`. Its name is that of `inner` with ".*" added."""

    kind = "layer"
    harm_statistics: tuple[str, ...] = ("harm_scale",)
    is_sublayer = True

    def __init__(self, inner: DenseUnits) -> None:
        super().__init__(f"{inner.name}.*", inner.modules, default=inner.default, refusal=inner.refusal)
        self.inner, self.consumer, self.covers = inner, inner.consumer, inner.name
        #: How many values an attention module returns. The probe finds it out.
        self.returns = 0

    @property
    def widths(self) -> list[int]:
        return [1]

    def slots(self) -> list[Slot]:
        return self.inner.slots()

    def incoming(self) -> Tensor:
        return self.inner.incoming().reshape(1, -1)

    def outgoing(self) -> Tensor:
        return self.inner.outgoing().reshape(1, -1)

    def alive(self) -> Tensor:
        return self.consumer.weight.any()[None]

    def kept_widths(self) -> None:
        return None

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [(self.consumer.slot, keep.view(1, 1))]

    def harm(self, sums: TargetSums) -> Tensor:
        """It is measured outright."""
        return sums["harm_scale"]

    def harm_inputs(self) -> dict[Target, tuple[str, ...]]:
        return {self.consumer: self.inner.refit_statistics}

    def removed(self, keep: Tensor, sums: TargetSums) -> AbstractContextManager[object]:
        return self.inner.removed(keep.expand(self.inner.size), sums)

    def refitted_part(self) -> Target:
        return self.inner

    def groups(self, grouping: Grouping) -> list[list[int]]:
        return [[1]]

    def working_modules(self) -> list[nn.Module]:
        return self.inner.working_modules()

    def watch(self, observer: Observer) -> AbstractContextManager[None]:
        def as_one_unit(tensor: Tensor) -> Tensor:
            return tensor.flatten(1)[:, None]

        def observe(seen: Observation) -> Tensor:
            read, arrange = seen.read_inputs, seen.arrange
            return observer(
                Observation(slice(None), lambda: as_one_unit(read()), seen.node, lambda g: as_one_unit(arrange(g)))
            )

        return self.inner.watch(observe)

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        inner = self.inner
        if keep.all():
            return []
        if isinstance(inner, AttentionHeads):
            inside, consumer = f"{inner.core_name}.", inner.consumer.modules[0]
            projection = consumer.removeprefix(inside) if consumer.startswith(inside) else None
            set_kept_heads(inner.core, KeptHeads([], inner.kept_heads().of, self.returns, projection))
        for name in inner.producers:
            layers.empty(model, name, keeps_outputs=False)
        layers.empty(model, inner.consumer.modules[0], keeps_outputs=True)
        return []


class RemovedSublayer(UnitTarget):
    """What the record says was there."""

    kind = "layer"

    def __init__(self, name: str) -> None:
        super().__init__(name, [name.removesuffix(".*")])

    @property
    def widths(self) -> list[int]:
        return [0]

    def slots(self) -> list[Slot]:
        return []

    def incoming(self) -> Tensor:
        return torch.empty(0, 1)

    outgoing = incoming

    def kept_widths(self) -> None:
        return None

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return []

    def watch(self, observer: Observer) -> AbstractContextManager[None]:
        return contextlib.nullcontext()


@register_structure
class Sublayers(Structure):
    name = "layer"
    scored_like = "unit"
    in_default_mix = True
    needs_probe = True
    format_version = SUBLAYERS_FORMAT
    even_refusal = "Whole sublayers are ranked against each other, and no stock config describes a block without one."

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        modules = dict(layers.walk(model))
        mlps = list(find_mlps(modules))
        has_experts = bool(routed_layers(model, mlps))
        for mlp in mlps:
            mlp.default = not has_experts and not is_spared(model, mlp.name, modules)
        found = [
            Sublayer(inner) if isinstance(inner, DenseUnits) else inner
            for inner in (*find_attention(model), *(mlp for mlp in mlps if mlp.is_sublayer))
        ]
        if record := read_record(model):
            present = {record.key(candidate.name) for candidate in found}
            gone = [key for key, history in record.targets.items() if history.kind == self.name and key not in present]
            found += [RemovedSublayer(record.prefix + key) for key in sorted(gone)]
        return found

    def probe(self, model: nn.Module, targets: Sequence[Target], run: Callable[[], Tensor]) -> Mapping[Target, str]:
        sublayers = [target for target in targets if isinstance(target, Sublayer)]
        attentions = {t.inner.core: t for t in sublayers if isinstance(t.inner, AttentionHeads)}
        lengths: list[list[int]] = []

        def note_call(core: nn.Module, args: tuple[object, ...], kwargs: dict[str, object], output: object) -> None:
            attentions[core].returns = len(output) if isinstance(output, tuple) else 0
            lengths.extend(_cached_lengths(value) for value in (*args, *kwargs.values()) if isinstance(value, Cache))

        def checked_run() -> Tensor:
            lengths.clear()
            output = run()
            if lengths != expected_lengths:
                raise PruningError("the cache no longer counts the tokens")
            return output

        with contextlib.ExitStack() as hooks:
            for core in attentions:
                hooks.enter_context(core.register_forward_hook(note_call, with_kwargs=True))
            run()
            expected_lengths = list(lengths)
            # Every other one goes at a time, for a layer that stays may depend on one that goes.
            return failed_cuts(model, sublayers[::2], checked_run) | failed_cuts(model, sublayers[1::2], checked_run)

    def cut(self, model: nn.Module, keeps: Mapping[UnitTarget, Tensor], stock_only: bool) -> Cut:
        for target, keep in keeps.items():
            target.compact(model, keep)
        return Cut()


def _cached_lengths(cache: Cache) -> list[int]:
    """The tokens in each layer's own cache, from which later steps take their positions and masks."""
    own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    return [int(layer.get_seq_length()) for layer in own.layers if hasattr(layer, "get_seq_length")]
