"""Quantising a pruned model: which of its matrices get how many bits."""

import collections
import re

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
from ..structures.routed import routed_layers, unknown_layers
from ..support.checks import check_choice
from ..support.errors import PruningError
from ..support.formats import PACKED_FORMAT
from ..support.tables import format_bytes

#: The block type of each precision.
PRECISIONS = {"int8": "Q8_0", "int4": "Q4_0"}
#: A block's scale is a float16, and is at most the largest weight over this.
_LARGEST_WEIGHT = 8 * torch.finfo(torch.float16).max
_ROUTER = re.compile(r"router|\.gate(\.|$)")
_NOTED_SHARE = 0.1
#: The first of so many layers of experts keeps 8 bits. llama.cpp's types, too, spare the first layers.
_LAYERS_FOR_ONE_SPARED = 16


def check_quantizable(model: nn.Module, precision: str) -> None:
    """What can be refused before the model is pruned."""
    check_choice("The precision", precision, PRECISIONS)
    if not isinstance(model, PreTrainedModel):
        raise PruningError(f"quantize needs a transformers model without adapters, not a {type(model).__name__}.")
    check_is_whole_model(model)
    check_not_quantized(model, "Quantizing")
    if any(map(was_offloaded, model.modules())):
        raise PruningError("An offloaded model cannot be quantized. Save it, and load it whole.")
    if not _block_types(model, precision):
        raise PruningError(f"This {type(model).__name__} has no plain linear layer or experts to quantize.")


@torch.no_grad()
def quantize_in_place(model: PreTrainedModel, precision: str) -> None:
    check_quantizable(model, precision)
    if (record := read_record(model)) is None or record.pending:
        raise PruningError("quantize needs a model whose pruning is finished. sparsity=0 prunes nothing.")
    kinds = _block_types(model, precision)
    for name in kinds:
        _check_weights(name, model.get_submodule(name))
    record.quantization = {"precision": precision, "report": pruning_report(model).to_dict()}
    record.format_version = PACKED_FORMAT
    with undone_on_error(model):
        own_config(model)
        pack_modules(model, kinds)
        note_packed(model, kinds)
        record.add_notes(*_left_as_they_are(model))
        write_record(model, record)


def _block_types(model: PreTrainedModel, precision: str) -> dict[str, str]:
    """The token embeddings and the output head keep 8 bits, and beside routed experts so does all else.

    Those are few of the bytes and much of the harm. Routers stay as they are, and so do the heads of other tasks than
    predicting tokens, which users replace and train.
    """
    routed, kind = routed_layers(model), PRECISIONS[precision]
    has_experts = bool(routed or list(unknown_layers(dict(layers.walk(model)), routed)))
    experts = tuple(f"{layer.name}." for layer in routed)
    ends, ties = {model.get_output_embeddings(), _token_embeddings(model)}, model.all_tied_weights_keys
    body = set(model.base_model.modules())
    owners = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            owners[weight].append((name, module))
    kinds = {layer.name: kind for layer in routed if is_experts(layer.module) and not layer.refusal}
    kinds |= dict.fromkeys(list(kinds)[: len(kinds) // _LAYERS_FOR_ONE_SPARED], PRECISIONS["int8"])
    for sharing in owners.values():
        (name, module), is_end = sharing[0], any(module in ends for _, module in sharing)
        if (
            all(is_packable_layer(module) for _, module in sharing)
            and sum(f"{name}.weight" not in ties for name, _ in sharing) == 1  # only the config's ties are loaded again
            and (
                is_end
                or (module in body and not name.startswith("classifier") and not isinstance(module, nn.Embedding))
            )
            and min(module.weight.shape) >= BLOCK
            and not (has_experts and _ROUTER.search(name))
        ):
            is_spared = is_end or (has_experts and not name.startswith(experts))
            kinds |= {name: PRECISIONS["int8"] if is_spared else kind for name, _ in sharing}
    return kinds


def _left_as_they_are(model: nn.Module) -> list[str]:
    """A note, if the matrices that could not be packed are a large part of what is left."""
    left = {name: p.nbytes for name, p in model.named_parameters() if p.ndim > 1 and p.is_floating_point()}
    if sum(left.values()) < _NOTED_SHARE * sum(parameter.nbytes for parameter in model.parameters()):
        return []
    largest = max(left, key=left.__getitem__)
    return [f"{format_bytes(sum(left.values()))} of weights were not quantized. The largest is {largest}."]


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
