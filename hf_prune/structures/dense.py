"""Hidden units of dense MLPs, and convolution filters."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import layers
from .base import Observation, Observer, Slot, UnitTarget
from .weights import WeightTarget

_PER_OUTPUT = ("weight", "bias", "running_mean", "running_var")


class DenseUnits(UnitTarget):
    """Units that some layers produce, batch norms rescale, and one layer consumes.

    A producer with `stacked` blocks holds several outputs for each unit, as a fused `[gate; up]` does. A consumer
    after a flatten holds several inputs for each unit.
    """

    def __init__(
        self,
        name: str,
        producers: Mapping[str, nn.Module],
        consumer: tuple[str, nn.Module],
        norms: Mapping[str, nn.Module] | None = None,
        stacked: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(name, [name, *producers], **options)
        self.producers: dict[str, Any] = dict(producers)
        self.norms = dict(norms or {})
        self.stacked, self.in_transformer = stacked, name not in producers  # a traced layer is named for itself
        self.consumer = WeightTarget(*consumer)

    @property
    def widths(self) -> list[int]:
        producer = next(iter(self.producers.values()))
        return [producer.weight.shape[layers.out_dim(producer)] // self.stacked]

    def incoming(self) -> Tensor:
        weights = [layers.to_matrices(layer, layer.weight.detach())[0] for layer in self.producers.values()]
        return torch.cat([block for weight in weights for block in weight.chunk(self.stacked)], dim=1)

    def outgoing(self) -> Tensor:
        return self.consumer.weight[0].T.reshape(self.size, -1)

    def _cuts(self, keep: Tensor) -> Iterator[tuple[Slot, int, Tensor]]:
        """Each coupled tensor, the dimension that runs over the units, and the keep-mask along it."""
        for module in (*self.producers.values(), *self.norms.values()):
            for attribute in _PER_OUTPUT:
                if (tensor := getattr(module, attribute, None)) is not None:
                    dim = layers.out_dim(module) if tensor.ndim > 1 else 0
                    yield Slot(module, attribute), dim, keep.repeat(self.stacked)
        slot = self.consumer.slot
        dim = layers.in_dim(slot.module)
        yield slot, dim, keep.repeat_interleave(slot.tensor.shape[dim] // len(keep))

    def cut_shapes(self, width: int) -> Iterator[tuple[Slot, int, int]]:
        for slot, dim, along in self._cuts(torch.ones(self.size, dtype=torch.bool)):
            yield slot, dim, len(along) // self.size * width

    def slots(self) -> list[Slot]:
        return [slot for slot, _ in self.masks(torch.ones(self.size, dtype=torch.bool))]

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [
            (slot, along.view([-1 if axis == dim else 1 for axis in range(slot.tensor.ndim)]))
            for slot, dim, along in self._cuts(keep)
            if not slot.attribute.startswith("running")
        ]

    def compact(self, model: nn.Module, keep: Tensor) -> None:
        old_width = self.size
        for slot, dim, along in list(self._cuts(keep)):
            kept = slot.tensor.detach().index_select(dim, along.nonzero()[:, 0].to(slot.tensor.device))
            layers.resize(slot.module, {slot.attribute: kept})
        self._note_width(model, old_width)

    def widen(self, model: nn.Module, width: int) -> None:
        """Add units of zeros after the present ones."""
        old_width, consumer = self.size, self.consumer.slot
        for slot, dim, size in list(self.cut_shapes(width)):
            blocks = slot.tensor.detach().movedim(dim, -1).unflatten(-1, (1 if slot == consumer else self.stacked, -1))
            padded = nn.functional.pad(blocks, (0, size // blocks.shape[-2] - blocks.shape[-1]))
            layers.resize(slot.module, {slot.attribute: padded.flatten(-2).movedim(-1, dim).contiguous()})
        self._note_width(model, old_width)

    def _note_width(self, model: nn.Module, old_width: int) -> None:
        owner = model.get_submodule(self.name)
        if getattr(owner, "intermediate_size", None) == old_width:
            vars(owner)["intermediate_size"] = self.size

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        units, consumer = self.size, self.consumer.slot.module

        def arrange(x: Tensor) -> Tensor:
            if isinstance(consumer, layers.CONVOLUTIONS):
                return x.reshape(len(x), units, -1)
            return x.reshape(-1, units, x.shape[-1] // units)

        def hook(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            x = args[0].detach()
            return (observer(Observation(slice(None), lambda: arrange(x), args[0], arrange)), *args[1:])

        with consumer.register_forward_pre_hook(hook):
            yield
