"""What `import hf_prune` registers, so that transformers and peft handle pruned models with no further call."""

import functools
import os
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers import register_quantization_config, register_quantizer

from ..checkpoint.saving import save_whole
from ..checkpoint.trimmed_tokenizer import stale_files
from ..engine.upkeep import restore_masks
from ..layouts.stored import NAME, StoredShapes, has_own_head_counts
from ..record.history import KEY, read_record
from ..runtime.lora import has_adapters, mask_adapter
from ..support import internals
from ..support.errors import PruningError
from ..support.trimmed import TRIMMED_TOKENIZER, trimmed_size
from .loader import CompactLoader, finish_loading
from .quantizers import choose_quantizer

register_quantization_config(NAME)(StoredShapes)
register_quantizer(NAME)(CompactLoader)
internals.wrap_end_of_loading(finish_loading)
internals.wrap_choice_of_quantizer(choose_quantizer)
internals.size_static_caches_lazily(has_own_head_counts)

_stock_push, _stock_save = PreTrainedModel.push_to_hub, PreTrainedModel.save_pretrained


@functools.wraps(_stock_save)
def _save_pretrained(model: PreTrainedModel, save_directory: str, *args: object, **options: object) -> None:
    given = dict(zip(("is_main_process", "state_dict", "push_to_hub"), args, strict=False)) | options
    tokenizer = TRIMMED_TOKENIZER.get(model) if given.get("is_main_process", True) else None

    def save(folder: str | os.PathLike[str]) -> None:
        if tokenizer is not None:  # the model is of no use with any other
            tokenizer.save_pretrained(folder)
        _stock_save(model, os.fspath(folder), *args, **options)

    if tokenizer is not None and given.get("push_to_hub"):
        raise PruningError("This would leave the old tokenizer in the repository. Call model.push_to_hub instead.")
    if (
        not hasattr(model.config, KEY)
        or given.get("push_to_hub")  # it names the repository after the folder
        or given.get("distributed_checkpoint")
        or any(hasattr(parameter, "device_mesh") for parameter in model.parameters())  # other ranks wait for the files
    ):
        return save(save_directory)
    save_whole(save, save_directory, () if tokenizer is None else stale_files(Path(save_directory), tokenizer))
    if given.get("is_main_process", True) and os.path.isfile(os.path.join(save_directory, "README.md")):
        from ..hub.card import renew_card

        renew_card(model, save_directory)


@functools.wraps(_stock_push)
def _push_to_hub(model: PreTrainedModel, repo_id: str, **options: Any) -> object:
    # The stock method writes a generic card, and leaves older weights in the repository to be loaded in place of these.
    if read_record(model) is None or has_adapters(model):
        return _stock_push(model, repo_id, **options)
    from ..hub import push

    return push(model, repo_id, tokenizer=None if trimmed_size(model) else False, **options)


PreTrainedModel.push_to_hub, PreTrainedModel.save_pretrained = _push_to_hub, _save_pretrained


def _notice_peft(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """peft has no way for a model to ask for masked adapters, but torch reports each module put into another."""
    if hasattr(type(parent), "inject_adapter") and module is not None and read_record(module):
        from . import adapters  # noqa: F401

        restore_masks(module)
    mask_adapter(module)


nn.modules.module.register_module_module_registration_hook(_notice_peft)
