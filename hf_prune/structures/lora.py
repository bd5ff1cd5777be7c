"""LoRA on masked layers: the adapter's update is masked too, so merging it keeps the zeros and the outputs.

peft has no public way for a model to ask for this. torch tells us when a module is put into another, and a LoRA layer
around a masked one then gets the class below. Every other module is left alone.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import PruningError

#: The attribute of a module that maps the names of its masked parameters to their `ZeroKeeper`s.
KEEPERS = "_hf_prune_zero_keepers"


@contextlib.contextmanager
def _shadowed(module: nn.Module, tensors: Mapping[str, Tensor | None]) -> Iterator[None]:
    """Within this context the module reads these tensors in place of its parameters."""
    vars(module).update(tensors)
    try:
        yield
    finally:
        for name in tensors:
            del vars(module)[name]


def _parameter_name(layer: Any) -> str:
    return getattr(layer, "parameter_name", "weight")


@functools.cache
def _masked_class(lora_class: Any) -> type:
    class Masked(lora_class):
        def get_delta_weight(self, adapter: str, *args: Any, **kwargs: Any) -> Tensor:
            _check_plain(self)
            delta = super().get_delta_weight(adapter, *args, **kwargs)
            return delta * vars(self.get_base_layer())[KEEPERS][_parameter_name(self)].mask().to(delta.device)

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if self.disable_adapters or self.merged:
                return super().forward(x, *args, **kwargs)
            if kwargs.pop("adapter_names", None):
                raise PruningError("Masked layers cannot mix adapters within one batch.")
            base, name = self.get_base_layer(), _parameter_name(self)
            weight, extra = getattr(base, name), []
            for adapter in filter(self.lora_A.__contains__, self.active_adapters):
                delta, dropout = self.get_delta_weight(adapter), self.lora_dropout[adapter]
                if dropout.training and isinstance(dropout, nn.Dropout):
                    with _shadowed(base, {name: delta.to(weight.dtype), "bias": None}):
                        extra.append(base(dropout(x)))
                else:
                    weight = (weight + delta).to(weight.dtype)
            with _shadowed(base, {name: weight}):
                return sum(extra, self.base_layer(x, *args, **kwargs))

    Masked.__name__ = lora_class.__name__  # peft knows some of its layers by name
    Masked.masks_delta = True
    return Masked


def _check_plain(layer: Any) -> None:
    if layer.lora_variant or any(layer.lora_bias.values()):
        raise PruningError("Only plain LoRA keeps a masked layer's zeros. Turn off DoRA, other variants and lora_bias.")


def mask_adapter(layer: Any) -> None:
    """If this is a LoRA layer around a masked parameter, make it mask its update."""
    is_lora = hasattr(type(layer), "get_base_layer") and hasattr(layer, "lora_A")
    if is_lora and _parameter_name(layer) in vars(layer.get_base_layer()).get(KEEPERS, ()):
        _check_plain(layer)
        if not hasattr(layer, "masks_delta"):
            layer.__class__ = _masked_class(layer.__class__)


@functools.cache
def watch_for_adapters() -> None:
    nn.modules.module.register_module_module_registration_hook(lambda parent, name, module: mask_adapter(module))
