"""LoRA on masked layers: the adapter's update is masked too, so merging it keeps the zeros and the outputs."""

import functools
from typing import Any

from torch import Tensor, nn

from ..support.errors import PruningError
from ..support.shadows import allow_shadows, shadowed
from .stock import GATE_SUFFIX
from .zeros import keepers_of


def _parameter_name(layer: nn.Module) -> str:
    return getattr(layer, "parameter_name", "weight")


@functools.cache
def _masked_class(lora_class: Any) -> type:
    class Masked(lora_class):
        def get_delta_weight(self, adapter: str, *args: object, **kwargs: object) -> Tensor:
            _check_plain(self)
            delta = super().get_delta_weight(adapter, *args, **kwargs)
            return delta * keepers_of(self.get_base_layer())[_parameter_name(self)].mask().to(delta.device)

        def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
            if self.disable_adapters or self.merged:
                return super().forward(x, *args, **kwargs)
            if kwargs.pop("adapter_names", None):
                raise PruningError("Masked layers cannot mix adapters within one batch.")
            base, name = self.get_base_layer(), _parameter_name(self)
            weight, extra = getattr(base, name), []
            for adapter in filter(self.lora_A.__contains__, self.active_adapters):
                delta, dropout = self.get_delta_weight(adapter), self.lora_dropout[adapter]
                if dropout.training and isinstance(dropout, nn.Dropout):
                    with shadowed(base, {name: delta.to(weight.dtype), "bias": None}):
                        extra.append(base(dropout(x)))
                else:
                    weight = (weight + delta).to(weight.dtype)
            with shadowed(base, {name: weight}):
                return sum(extra, self.base_layer(x, *args, **kwargs))

    Masked.__name__ = lora_class.__name__  # peft knows some of its layers by name
    Masked.masks_delta = True
    return Masked


def _check_plain(layer: Any) -> None:
    if not hasattr(layer, "lora_A") or layer.lora_variant or any(layer.lora_bias.values()):
        raise PruningError("Only plain LoRA and IA3 keep a masked layer's zeros: not DoRA, lora_bias or other methods.")


def mask_adapter(layer: Any) -> None:
    """If this is a peft layer around a masked parameter, make it mask its update, or refuse it."""
    if not hasattr(type(layer), "get_base_layer") or hasattr(layer, "masks_delta") or hasattr(layer, "ia3_l"):
        return
    if keeper := keepers_of(layer.get_base_layer()).get(_parameter_name(layer)):
        _check_plain(layer)
        if hasattr(layer.get_base_layer(), _parameter_name(layer) + GATE_SUFFIX):
            raise PruningError("The model has pruning gates. Call finalize_pruning before adding adapters.")
        if not keeper.has_zeros():
            raise PruningError(
                "This initialisation of LoRA (PiSSA, OLoRA or the like) has rewritten a masked layer, and its zeros "
                "are lost. Load the pruned model again, and leave init_lora_weights unset."
            )
        allow_shadows(layer.get_base_layer())
        layer.__class__ = _masked_class(layer.__class__)


def without_adapters(model: Any) -> Any:
    """The model inside a `PeftModel`, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(module, "get_base_layer") for module in model.modules())
