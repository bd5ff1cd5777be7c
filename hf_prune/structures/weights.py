"""Single weights of layers and of fused experts."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..offloading.paging import stored_like
from ..runtime.experts import looped
from ..runtime.stock import flags_of
from . import layers
from .base import Observation, Observer, Slot, Target


class WeightTarget(Target):
    """A weight tensor, seen as a stack of matrices: its `shape` is [matrices, out, in]."""

    kind = "weight"

    def __init__(self, module_name: str, module: nn.Module, attribute: str = "weight", **options: Any) -> None:
        name = f"{module_name}.{attribute}".lstrip(".")
        super().__init__(name, [module_name] if attribute == "weight" else [module_name, name], **options)
        self.slot = Slot(module, attribute)

    @property
    def weight(self) -> Tensor:
        """The weights as [matrices, out, in]."""
        return self.to_matrices(self.slot.tensor.detach())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.weight.shape)

    def to_matrices(self, tensor: Tensor) -> Tensor:
        return layers.to_matrices(self.slot.module, tensor)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        return layers.from_matrices(self.slot.module, matrices)

    def slots(self) -> list[Slot]:
        return [self.slot]

    def alive(self) -> Tensor:
        return self.weight.ne(0)

    def masks(self, keep: Tensor) -> list[tuple[Slot, Tensor]]:
        return [(self.slot, self.from_matrices(keep))]

    def assign(self, matrices: Tensor) -> Tensor:
        """Give the parameter new values, and return its old ones."""
        old = self.slot.tensor.data
        self.slot.tensor.data = stored_like(old, old.new_empty(old.shape).copy_(self.from_matrices(matrices)))
        return old

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def hook(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
            x = args[0].detach()
            return observer(
                Observation(
                    slice(None), lambda: layers.input_rows(layer, x), output, lambda g: layers.output_rows(layer, g)
                )
            )

        with self.slot.module.register_forward_hook(hook):
            yield


class ExpertWeightTarget(WeightTarget):
    """One of the two 3-D tensors of a layer of stock experts."""

    def to_matrices(self, tensor: Tensor) -> Tensor:
        return flags_of(self.slot.module).matrices(tensor)

    def from_matrices(self, matrices: Tensor) -> Tensor:
        return self.to_matrices(matrices)

    @contextlib.contextmanager
    def watch(self, observer: Observer) -> Iterator[None]:
        def observe(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
            if site != ("down_proj" if self.slot.attribute == "down_proj" else "gate_up_proj"):
                return node
            x = inputs.detach()
            return observer(Observation(slice(expert, expert + 1), lambda: x[None], node, lambda g: g[None]))

        with looped(self.slot.module, observe):
            yield
