"""What `import hf_prune` registers, so that transformers and peft handle pruned models with no further call."""

import weakref
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import register_quantization_config, register_quantizer

from .checkpoint.layout import NAME, CompactLayout
from .checkpoint.loader import CompactLoader
from .checkpoint.record import LISTENERS, TAGS
from .pending import pending_of
from .structures.lora import has_adapters, mask_adapter
from .upkeep import restore_masks

register_quantization_config(NAME)(CompactLayout)


@register_quantizer(NAME)
class Loader(CompactLoader):
    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        super()._process_model_after_weight_loading(model, **kwargs)
        pending_of(model)  # a checkpoint from the middle of training still needs its callback
        return model


class _PushToHub:
    """Stands in for one model's `push_to_hub`, which writes a generic card and leaves stale weights to be loaded."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the weights until the next garbage collection

    def __reduce__(self) -> tuple[Any, ...]:
        return _PushToHub, (self._model(),)

    def __call__(self, repo_id: str, **options: Any) -> Any:
        from .hub import push

        model: Any = self._model()
        if has_adapters(model):  # transformers pushes only those
            return type(model).push_to_hub(model, repo_id, **options)
        return push(model, repo_id, tokenizer=False, **options)  # the repository may have a newer one


def _prepare_for_the_hub(model: Any) -> None:
    if isinstance(model, PreTrainedModel):
        model.model_tags = list(dict.fromkeys([*(model.model_tags or ()), *TAGS]))
        vars(model)["push_to_hub"] = _PushToHub(model)


LISTENERS.append(_prepare_for_the_hub)


def _notice_peft(parent: nn.Module, name: str, module: Any) -> None:
    """peft has no way for a model to ask for masked adapters, but torch reports each module put into another."""
    if hasattr(type(parent), "inject_adapter") and isinstance(module, PreTrainedModel):
        restore_masks(module)  # stock transformers may have loaded it
    mask_adapter(module)


nn.modules.module.register_module_module_registration_hook(_notice_peft)
