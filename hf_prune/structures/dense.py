"""Hidden units of dense MLPs, and convolution filters."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ..runtime.undo import trial
from . import layers
from .base import Observation, Observer, Slot, Target, TargetSums
from .elimination import elimination_scores, reweighted
from .refit import damped_cholesky, fit_rows, with_ridge
from .units import Grouping, UnitTarget
from .weights import WeightTarget

_PER_OUTPUT = ("weight", "bias", "running_mean", "running_var")
#: Widths that products run well at. A layer takes the largest that leaves it a choice.
_FAST_MULTIPLES = (64, 8)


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
        # Filters and units that tracing found are named for their producer.
        self.is_sublayer = self.in_transformer = name not in producers
        self.consumer = WeightTarget(*consumer)

    @property
    def widths(self) -> list[int]:
        producer = next(iter(self.producers.values()))
        return [layers.outputs(producer) // self.stacked]

    @property
    def token_worth(self) -> float:
        """A gated unit is a product of two projections. It fires rarely and hard, so each token tells less of it."""
        return 1 / 3 if len(self.producers) * self.stacked == 2 else 1

    def incoming(self) -> Tensor:
        weights = [layers.matrix(layer) for layer in self.producers.values()]
        return torch.cat([block for weight in weights for block in weight.chunk(self.stacked)], dim=1)

    def outgoing(self) -> Tensor:
        return self.consumer.weight[0].T.reshape(self.size, -1)

    @property
    def has_blocks(self) -> bool:
        return self.in_transformer

    def default_group_size(self, grouping: Grouping) -> int:
        aligned = next((size for size in _FAST_MULTIPLES if 6 * size <= self.size), 1)
        return max(super().default_group_size(grouping), aligned if grouping.is_aligned else 1)

    @property
    def harm_statistics(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.is_sublayer:
            return ("elimination", "harm_scale")
        return UnitTarget.harm_statistics if self.in_transformer else ("kl_fisher",)

    @property
    def refit_statistics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("covariance", "input_sum") if self.is_sublayer else ("covariance",)

    def harm(self, sums: TargetSums) -> Tensor:
        if self.is_sublayer:
            return sums["elimination"] * sums["harm_scale"]
        return super().harm(sums) if self.in_transformer else sums["kl_fisher"]

    def harm_inputs(self) -> dict[Target, tuple[str, ...]]:
        names = (*self.refit_statistics, "kl_output_covariance", "kl_weighted_moments")
        return {self.consumer: names} if self.is_sublayer else {}

    def eliminate(self, sums: TargetSums) -> Tensor:
        weights = self.consumer.weight[0].float()
        sensitivity = sums["kl_output_covariance"][0].to(weights) / int(sums["tokens"][0])
        mean, covariance = self._moments(sums)
        covariance = reweighted(covariance, mean, sums["kl_weighted_moments"][0].to(weights))
        return elimination_scores(weights, self._damped(covariance, sums), sensitivity, weights.shape[1] // self.size)

    def _moments(self, sums: TargetSums) -> tuple[Tensor, Tensor]:
        """The mean of the consumer's inputs, where a bias can stand in for it, and their covariance."""
        tokens, device = int(sums["tokens"][0]), self.consumer.slot.tensor.device
        mean = sums["input_sum"][0].to(device) / tokens * (self.bias_slot() is not None)
        return mean, sums["covariance"][0].to(device) / tokens - mean.outer(mean)

    def _damped(self, covariance: Tensor, sums: TargetSums) -> Tensor:
        return with_ridge(covariance, int(sums["tokens"][0]) * self.token_worth)

    @contextlib.contextmanager
    def removed(self, keep: Tensor, sums: TargetSums) -> Iterator[None]:
        with trial(self.consumer.slot.module):
            for slot, values in self.refitted(sums, keep) if self.is_sublayer else []:
                slot.tensor.data = values
            slot, mask = self.masks(keep)[-1]
            slot.tensor.data = slot.tensor * mask.to(slot.tensor.device)
            yield

    def refit_source(self) -> Target:
        return self.consumer

    def kept_inputs(self, keep: Tensor) -> Tensor:
        return keep.to(self.consumer.slot.tensor.device).repeat_interleave(self.consumer.shape[-1] // len(keep))

    def bias_slot(self) -> Slot | None:
        module = self.consumer.slot.module
        return None if module.bias is None else Slot(module, "bias")

    def refitted(self, sums: TargetSums, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        rows, kept = self.consumer.weight[0].T.clone(), self.kept_inputs(keep)
        if not self.is_sublayer:
            fit_rows(rows, sums["covariance"][0].to(rows.device), kept, int(sums["tokens"][0]), self.in_transformer)
            return [(self.consumer.slot, self._as_weight(rows))]
        (mean, covariance), lost = self._moments(sums), rows[~kept].float()
        covariance = self._damped(covariance, sums)
        change = covariance[kept][:, ~kept] @ lost
        if kept.any():
            change = torch.cholesky_solve(change, damped_cholesky(covariance[kept][:, kept], 0))
        return self.corrected(kept.nonzero()[:, 0], change, mean[~kept] @ lost - mean[kept] @ change)

    def corrected(self, inputs: Tensor, change: Tensor, bias_change: Tensor) -> list[tuple[Slot, Tensor]]:
        """The consumer's tensors, with `change` added to the weights that read these inputs. Zeros stay."""
        rows = self.consumer.weight[0].T.to(torch.float32, copy=True)
        rows[inputs] += change * rows[inputs].ne(0)
        new = [(self.consumer.slot, self._as_weight(rows))]
        if bias := self.bias_slot():
            new.append((bias, (bias.tensor.detach() + bias_change).to(bias.tensor.dtype)))
        return new

    def _as_weight(self, rows: Tensor) -> Tensor:
        old = self.consumer.slot.tensor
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
        for slot, dim, along in self._all_cuts():
            yield slot, dim, len(along) // self.size * width

    def _all_cuts(self) -> list[tuple[Slot, int, Tensor]]:
        return list(self._cuts(self.first_units(self.widths)))

    def slots(self) -> list[Slot]:
        return [slot for slot, _, _ in self._all_cuts() if not slot.attribute.startswith("running")]

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [self._shaped(*cut) for cut in self._cuts(keep) if not cut[0].attribute.startswith("running")]

    def _shaped(self, slot: Slot, dim: int, along: Tensor) -> tuple[Slot, Tensor]:
        return slot, along.view([-1 if axis == dim else 1 for axis in range(slot.tensor.ndim)])

    def compact(self, model: nn.Module, keep: Tensor) -> list[Slot]:
        old_width, cuts = self.size, list(self._cuts(keep))
        for slot, dim, along in cuts:
            kept = slot.tensor.detach().index_select(dim, along.nonzero()[:, 0].to(slot.tensor.device))
            layers.resize(slot.module, {slot.attribute: kept})
        self._note_width(model, old_width)
        return [slot for slot, _, _ in cuts]

    def widen(self, model: nn.Module, width: int, stock_model: nn.Module | None) -> None:
        old_width, consumer = self.size, self.consumer.slot
        for slot, dim, along in self._all_cuts():
            size = len(along) // old_width * width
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
