"""What `import hf_prune` registers, so that transformers and peft handle pruned models with no further call."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import register_quantization_config, register_quantizer

from .checkpoint.layout import NAME, CompactLayout
from .checkpoint.loader import CompactLoader
from .pending import pending_of
from .structures.lora import mask_adapter
from .upkeep import restore_masks

register_quantization_config(NAME)(CompactLayout)


@register_quantizer(NAME)
class Loader(CompactLoader):
    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        super()._process_model_after_weight_loading(model, **kwargs)
        pending_of(model)  # a checkpoint from the middle of training still needs its callback
        return model


def _notice_peft(parent: nn.Module, name: str, module: Any) -> None:
    """peft has no way for a model to ask for masked adapters, but torch reports each module put into another."""
    if hasattr(type(parent), "inject_adapter") and isinstance(module, PreTrainedModel):
        restore_masks(module)  # stock transformers may have loaded it
    mask_adapter(module)


nn.modules.module.register_module_module_registration_hook(_notice_peft)
