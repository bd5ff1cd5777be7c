"""Replacing a model's matrices by packed ones. A model without storage gets empty ones, for a checkpoint to fill."""

from collections.abc import Mapping
from typing import TypeGuard

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from ..kernels.packing import BLOCK_BYTES, pack
from ..runtime.experts import CompactExperts, is_experts
from ..runtime.packed import PackedEmbedding, PackedLinear, embedding_scale
from ..runtime.sparse import SparseLinear
from ..runtime.zeros import keepers_of, release_zeros
from ..structures import layers
from ..structures.experts import ExpertAtoms
from ..support import internals
from ..support.checks import check_choice
from ..support.errors import PruningError


def is_packable_layer(module: nn.Module) -> TypeGuard[nn.Linear | Conv1D | nn.Embedding]:
    """A subclass may do more in its forward than the packed layer would."""
    if isinstance(module, nn.Embedding):
        return embedding_scale(module) is not None
    return type(module) in (nn.Linear, SparseLinear, Conv1D)


def pack_modules(model: nn.Module, kinds: Mapping[str, str]) -> None:
    """`kinds` gives a block type for the name of each linear layer, embedding or layer of experts."""
    kinds, shared = dict(kinds), dict[str, nn.Parameter]()
    ties = _tied_layers(model)
    for name, source in ties.items():
        if source in kinds:
            kinds[name] = kinds[source]
    is_slow = not any(parameter.is_meta for parameter in model.parameters())
    for name, kind in logging.tqdm(kinds.items(), desc="Quantizing") if is_slow else kinds.items():
        check_choice(f"The type of {name}", kind, BLOCK_BYTES)
        module = model.get_submodule(name)
        if is_experts(module):
            _pack_experts(model, ExpertAtoms(name, module), kind)
        elif is_packable_layer(module):
            matrix = layers.matrix(module)
            if (source := ties.get(name, name)) not in shared:
                shared[source] = nn.Parameter(pack(matrix, kind), requires_grad=False)
            given = shared[source], matrix.shape[1], matrix.dtype
            new = (
                PackedEmbedding(*given, module)
                if isinstance(module, nn.Embedding)
                else PackedLinear(*given, module.bias)
            )
            model.set_submodule(name, new.train(module.training))
        else:
            raise PruningError(f"{name} is a {type(module).__name__}, which cannot be quantized.")
    internals.rename_tied_weights(model, {f"{name}.weight": f"{name}.packed_weight" for name in kinds})


def _tied_layers(model: nn.Module) -> dict[str, str]:
    """For each layer that the config ties to another's weight, the name of that one."""
    keys = model.all_tied_weights_keys if isinstance(model, PreTrainedModel) else {}
    return {a.removesuffix(".weight"): b.removesuffix(".weight") for a, b in keys.items() if a.endswith(".weight")}


def _pack_experts(model: nn.Module, experts: ExpertAtoms, kind: str) -> None:
    if not experts.is_compact:
        experts.compact(model, experts.first_units(experts.widths))
    module: CompactExperts = experts.module
    for attribute in list(keepers_of(module)):
        release_zeros(module, attribute)
    module.gate_up_proj = nn.Parameter(pack(module.gate_up_proj, kind), requires_grad=False)
    module.down_proj = nn.Parameter(pack(module.down_proj, kind), requires_grad=False)
