"""Quantising a pruned model: which of its matrices get how many bits."""

import collections

import torch
from torch import nn
from transformers import PreTrainedModel

from ..kernels.packing import BLOCK
from ..layouts.base import check_is_whole_model
from ..layouts.packed import is_packable_layer, pack_modules
from ..layouts.stored import check_not_quantized, note_packed
from ..offloading.borrowing import was_offloaded
from ..record.history import read_record, write_record
from ..report import pruning_report
from ..runtime.experts import is_experts
from ..runtime.undo import own_config, undone_on_error
from ..structures import layers
from ..structures.routed import routed_layers
from ..structures.routers import block_name
from ..support.checks import check_choice
from ..support.errors import PruningError
from ..support.formats import PACKED_FORMAT

#: The block type of each precision.
PRECISIONS = {"int8": "Q8_0", "int4": "Q4_0"}
#: A block's scale is a float16, and is at most the largest weight over this.
_LARGEST_WEIGHT = 8 * torch.finfo(torch.float16).max


def check_quantizable(model: nn.Module, precision: str) -> None:
    """What can be refused before the model is pruned."""
    check_choice("The precision", precision, PRECISIONS)
    if not isinstance(model, PreTrainedModel):
        raise PruningError(f"quantize needs a transformers model without adapters, not a {type(model).__name__}.")
    check_is_whole_model(model)
    check_not_quantized(model, "Quantizing")
    if any(map(was_offloaded, model.modules())):
        raise PruningError("An offloaded model cannot be quantized. Save it, and load it whole.")


@torch.no_grad()
def quantize_in_place(model: PreTrainedModel, precision: str) -> None:
    check_quantizable(model, precision)
    if (record := read_record(model)) is None or record.pending:
        raise PruningError("quantize needs a model whose pruning is finished. sparsity=0 prunes nothing.")
    kinds = _block_types(model, PRECISIONS[precision])
    if not kinds:
        raise PruningError(f"This {type(model).__name__} has no plain linear layer or experts to quantize.")
    for name in kinds:
        _check_weights(name, model.get_submodule(name))
    record.quantization = {"precision": precision, "report": pruning_report(model).to_dict()}
    record.format_version = PACKED_FORMAT
    with undone_on_error(model):
        own_config(model)
        pack_modules(model, kinds)
        note_packed(model, kinds)
        write_record(model, record)


def _block_types(model: PreTrainedModel, kind: str) -> dict[str, str]:
    """The token embeddings and the output head keep 8 bits, and beside routed experts so does all else.

    Those are few of the bytes and much of the harm. Routers, and layers with few outputs, stay as they are.
    """
    routed = [layer for layer in routed_layers(model) if not layer.refusal]
    experts = tuple(f"{layer.name}." for layer in routed)
    expert_counts = {block_name(layer.name): len(layer.widths) for layer in routed}
    ends = {model.get_output_embeddings(), _token_embeddings(model)}
    owners = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(weight := vars(module)["_parameters"].get("weight"), nn.Parameter):
            owners[weight].append((name, module))
    ties = model.all_tied_weights_keys

    def is_router(name: str, outputs: int) -> bool:
        is_beside = any(name.startswith(f"{block}.") and outputs == count for block, count in expert_counts.items())
        return is_beside and any(word in name.rpartition("_proj")[2] for word in ("router", "gate"))

    kinds = {layer.name: kind for layer in routed if is_experts(layer.module)}
    for sharing in owners.values():
        (name, module), is_end = sharing[0], any(module in ends for _, module in sharing)
        if (
            all(is_packable_layer(module) for _, module in sharing)
            and sum(f"{name}.weight" not in ties for name, _ in sharing) == 1  # only the config's ties are loaded again
            and (is_end or not isinstance(module, nn.Embedding))
            and min(module.weight.shape) >= BLOCK
            and not is_router(name, layers.outputs(module))
        ):
            is_spared = is_end or (routed and not name.startswith(experts))
            kinds |= {name: PRECISIONS["int8"] if is_spared else kind for name, _ in sharing}
    return kinds


def _token_embeddings(model: PreTrainedModel) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:  # it reads no tokens
        return None


def _check_weights(name: str, module: nn.Module) -> None:
    for attribute, tensor in module.named_parameters(recurse=False):
        if problem := layers.unusable(module, attribute):
            raise PruningError(f"Cannot quantize {name}: {problem}.")
        if float(torch.stack(tensor.aminmax()).abs().max()) > _LARGEST_WEIGHT:
            raise PruningError(f"Cannot quantize {name}: its {attribute} holds values over {_LARGEST_WEIGHT:,.0f}.")
