"""Every use of a private attribute of transformers. `tests/test_internals.py` pins each one."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping


def gate_function(experts: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return the family's own map from `[gate; up]` to activations, holding none of the experts' weights."""
    shell: Any = copy.copy(experts)
    shell.__dict__ = {key: value for key, value in vars(experts).items() if key != "forward"}
    shell._parameters = {}
    return shell._apply_gate


def weight_conversions(model: Any) -> list[Any]:
    """Return the conversions between the model's tensors and those that `save_pretrained` writes."""
    conversions = getattr(model, "_weight_conversions", None)
    return get_model_conversion_mapping(model, add_legacy=False) if conversions is None else conversions


def set_weight_conversions(model: Any, conversions: list[Any]) -> None:
    """Make `save_pretrained` write the model's own tensor names, but for these conversions."""
    model._weight_conversions = conversions


def drop_experts_implementation(config: Any, name: str) -> None:
    """Return a config, and its sub-configs, from the experts implementation `name` to the default one."""
    if config._experts_implementation == name:
        config._experts_implementation = None


def clear_quantized_flags(model: Any) -> None:
    """Undo the marks of a load through a quantizer, which make Trainer and `.half()` refuse the model."""
    model.is_quantized = False
    del model.hf_quantizer, model.quantization_method
    for module in model.modules():
        vars(getattr(module, "config", module)).pop("_is_quantized", None)


def optional_key_patterns(model: Any) -> list[str]:
    """Return regular expressions for the tensors that a complete checkpoint of this model may lack."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())]
