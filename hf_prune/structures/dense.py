"""Hidden units of dense MLPs, and convolution filters."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from . import layers
from .base import Observation, Observer, Slot, Target, TargetSums
from .refit import fit_rows
from .units import UnitTarget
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
        *,
        default: bool = True,
        refusal: str | None = None,
    ) -> None:
        super().__init__(name, [name, *producers], default=default, refusal=refusal)
        self.producers = dict(producers)
        self.norms = dict(norms or {})
        self.stacked = stacked
        #: Whether these are an MLP's units. Filters and units that tracing found are named for their producer.
        self.is_mlp = name not in producers
        self.consumer = WeightTarget(*consumer)

    @property
    def widths(self) -> list[int]:
        producer = next(iter(self.producers.values()))
        return [layers.outputs(producer) // self.stacked]

    def incoming(self) -> Tensor:
        weights = [WeightTarget("", layer).weight[0] for layer in self.producers.values()]
        return torch.cat([block for weight in weights for block in weight.chunk(self.stacked)], dim=1)

    def outgoing(self) -> Tensor:
        return self.consumer.weight[0].T.reshape(self.size, -1)

    def harm(self, sums: TargetSums) -> Tensor:
        return super().harm(sums) if self.is_mlp else sums["kl_fisher"]

    def refit_source(self) -> Target:
        return self.consumer

    def refitted(self, sums: TargetSums, keep: Tensor) -> Tensor:
        old, rows = self.consumer.slot.tensor, self.consumer.weight[0].T.clone()
        kept_inputs = keep.to(old.device).repeat_interleave(len(rows) // len(keep))
        fit_rows(rows, sums["covariance"][0].to(old.device), kept_inputs, int(sums["tokens"][0]), self.is_mlp)
        return old.new_empty(old.shape).copy_(self.consumer.from_matrices(rows.T[None]))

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

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        old_width, cuts = self.size, list(self._cuts(keep))
        for slot, dim, along in cuts:
            kept = slot.tensor.detach().index_select(dim, along.nonzero()[:, 0].to(slot.tensor.device))
            layers.resize(slot.module, {slot.attribute: kept})
        self._note_width(model, old_width)
        return [slot for slot, _, _ in cuts]

    def widen(self, model: nn.Module, width: int, stock_model: nn.Module | None) -> None:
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
