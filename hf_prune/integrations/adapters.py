"""Saving a masked LoRA adapter so that peft alone, which would add its update unmasked, refuses it.

Importing this extends peft. It is imported when peft first adapts a pruned model.
"""

import copy
import functools

from peft import LoraConfig, LoraModel
from torch import nn

from ..record.history import read_record
from ..support.errors import PruningError

#: Saved as `init_lora_weights`. peft ignores keys that it does not know, but it quotes this value in an error.
_MARK = "masked LoRA: import hf_prune, and load this adapter onto its masked model"
_stock_inject, _stock_to_dict = LoraModel.inject_adapter, LoraConfig.to_dict


@functools.wraps(_stock_inject)
def _inject_adapter(tuner: LoraModel, model: nn.Module, adapter_name: str, *args: object, **options: object) -> None:
    config = tuner.peft_config[adapter_name]
    was_masked = read_record(model) is not None and config.init_lora_weights == _MARK
    if was_masked:
        config = tuner.peft_config[adapter_name] = copy.copy(config)
        config.init_lora_weights = True
    _stock_inject(tuner, model, adapter_name, *args, **options)
    masked = any(hasattr(layer, "masks_delta") and adapter_name in layer.r for layer in model.modules())  # type: ignore[operator]
    if was_masked and not masked:
        raise PruningError("This adapter was trained on masked layers, and this model's have no masks.")
    if masked != getattr(config, "masks_delta", False):
        config = tuner.peft_config[adapter_name] = copy.copy(config)  # the user's may serve other models too
        config.masks_delta = masked


@functools.wraps(_stock_to_dict)
def _to_dict(config: LoraConfig) -> dict[str, object]:
    saved = _stock_to_dict(config)
    return {**saved, "init_lora_weights": _MARK} if getattr(config, "masks_delta", False) else saved


LoraModel.inject_adapter, LoraConfig.to_dict = _inject_adapter, _to_dict
