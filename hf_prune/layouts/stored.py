"""Shapes that the stock config cannot describe: the `quantization_config` entry of a compact checkpoint."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..record.history import JsonObject, read_record, stored_name
from ..runtime.experts import CompactExperts, is_experts
from ..runtime.stock import Flags
from ..runtime.sublayers import EmptyLinear, kept_heads
from ..structures import layers
from ..structures.base import Slot
from ..structures.experts import ExpertAtoms
from ..structures.gates import gates_of
from ..structures.structure import Cut
from ..support import internals
from ..support.checks import check_type
from ..support.errors import PruningError
from ..support.formats import (
    EXPERT_COUNTS_FORMAT,
    FORMAT_VERSION,
    PACKED_FORMAT,
    SUBLAYERS_FORMAT,
    check_format_version,
)
from . import bitmask

NAME = "hf_prune"
#: The config's entry for the shapes while a real quantizer has `quantization_config`.
BESIDE_QUANTIZER = "hf_prune_shapes"


class StoredShapes(QuantizationConfigMixin):
    """transformers lets a plugin change modules before their weights load only if it poses as a quantizer.

    Args:
        experts: For each compact layer of experts, the width of each expert.
        shapes: For each tensor of a layer that lost units, its shape.
        bitmasks: The tensors that are stored as a bitmask and values.
        expert_counts: For each layer that kept another number of experts than the config gives, that number.
        child_routing: For each layer with child routing, the atoms in a child.
        counters: For each attribute that follows a module's number of heads, its value.
        attention: For each attention that is gone or shares a bias for each head, the fields of `KeptHeads`.
        empty_layers: The linear layers of the sublayers that are gone, and whether each still has its outputs.
        packed: For each module that `quantize` packed, its type of block.
        gates: During training, the factor that each gated target's gates are multiplied by.
    """

    def __init__(self, **saved: Any) -> None:
        check_format_version(saved, "This checkpoint")
        self.quant_method = NAME
        self.format_version = int(saved["format_version"])
        self.experts: dict[str, list[int]] = saved.get("experts", {})
        self.shapes: dict[str, list[int]] = saved.get("shapes", {})
        self.bitmasks: list[str] = saved.get("bitmasks", [])
        self.gates: dict[str, float] = saved.get("gates", {})
        self.expert_counts: dict[str, int] = saved.get("expert_counts", {})
        self.child_routing: dict[str, int] = saved.get("child_routing", {})
        self.counters: dict[str, int] = saved.get("counters", {})
        self.attention: dict[str, JsonObject] = saved.get("attention", {})
        self.empty_layers: dict[str, bool] = saved.get("empty_layers", {})
        self.packed: dict[str, str] = saved.get("packed", {})
        for key in vars(self).keys() - {"quant_method", "format_version"}:
            check_type(f"The checkpoint's {key}", getattr(self, key), list if key == "bitmasks" else dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StoredShapes) and vars(self) == vars(other)


def stored_shapes(model: nn.Module) -> StoredShapes | None:
    """None if the stock config describes the model."""
    config = getattr(model, "config", None)
    if entry := getattr(config, BESIDE_QUANTIZER, None):
        return StoredShapes(**entry)
    stored = getattr(config, "quantization_config", None)
    return stored if isinstance(stored, StoredShapes) else None


def has_own_head_counts(model: nn.Module) -> bool:
    """Whether its layers may have other numbers of heads than its config gives."""
    record = read_record(model) if stored_shapes(model) else None
    return record is not None and any(history.kind in ("head", "layer") for history in record.targets.values())


def is_pruned_and_quantized(model: nn.Module) -> bool:
    is_compact = hasattr(getattr(model, "config", None), BESIDE_QUANTIZER)
    record = read_record(model)
    return is_compact or bool(record and (record.quantization or getattr(model, "is_quantized", False)))


def check_not_quantized(model: nn.Module, action: str) -> None:
    if is_pruned_and_quantized(model):
        raise PruningError(f"{action} needs plain weights, and this model is quantized. Use the unquantized model.")


def update_stored_shapes(model: nn.Module, cut: Cut | None = None, bitmasks: Iterable[Slot] = ()) -> None:
    """Note the model's compact experts, its gates, what was just cut and these bitmasks, for its checkpoints."""
    if not isinstance(model, PreTrainedModel):
        return
    cut, stored = cut or Cut(), copy.deepcopy(stored_shapes(model)) or StoredShapes(format_version=FORMAT_VERSION)
    names = {module: stored_name(model, name) for name, module in layers.walk(model)}
    modules = {name: module for module, name in names.items() if not isinstance(module, EmptyLinear)}
    noted = (key.rpartition(".") for key in (*stored.shapes, *stored.counters))  # a cut of the config changes them too
    for slot in [*cut.resized, *(Slot(modules[owner], name) for owner, _, name in noted if owner in modules)]:
        key, value = f"{names[slot.module]}.{slot.attribute}", getattr(slot.module, slot.attribute)
        if isinstance(value, int):
            stored.counters[key] = value
        else:
            stored.shapes[key] = list(value.shape)
    stored.attention = {name: dataclasses.asdict(kept) for m, name in names.items() if (kept := kept_heads(m))}
    stored.empty_layers = {name: m.out_features > 0 for m, name in names.items() if isinstance(m, EmptyLinear)}
    stored.bitmasks = sorted({*stored.bitmasks, *(f"{names[slot.module]}.{slot.attribute}" for slot in bitmasks)})
    stored.gates = {stored_name(model, gate.target.name): gate.gain for gate in gates_of(model)}
    stored.expert_counts.update({names[module]: len(module.get_parameter("down_proj")) for module in cut.recounted})
    _note_compact_experts(model, stored)
    has_default_flags = all(ExpertAtoms(name, m).flags == Flags() for m, name in names.items() if is_experts(m))
    if stored.expert_counts or stored.child_routing or not has_default_flags:
        stored.format_version = max(stored.format_version, EXPERT_COUNTS_FORMAT)
    if stored.counters or stored.attention or stored.empty_layers:
        stored.format_version = SUBLAYERS_FORMAT
    if any(value for value in vars(stored).values() if isinstance(value, dict | list)):
        model.config.quantization_config = stored
        prepare_for_saving(model)
    else:
        clear_stored_shapes(model)


def _note_compact_experts(model: nn.Module, stored: StoredShapes) -> None:
    compact = {stored_name(model, name): m for name, m in layers.walk(model) if isinstance(m, CompactExperts)}
    stored.experts = {name: list(module.widths) for name, module in compact.items()}
    stored.child_routing = {name: m.child_routing.group_size for name, m in compact.items() if m.child_routing}


def note_packed(model: PreTrainedModel, kinds: Mapping[str, str]) -> None:
    """Note the modules that were just packed. All experts among them are compact now, and no tensor has a bitmask."""
    stored = copy.deepcopy(stored_shapes(model)) or StoredShapes(format_version=PACKED_FORMAT)
    stored.format_version, stored.bitmasks = PACKED_FORMAT, []
    _note_compact_experts(model, stored)
    stored.packed = {stored_name(model, name): kind for name, kind in kinds.items()}
    model.config.quantization_config = stored
    prepare_for_saving(model)


def clear_stored_shapes(model: PreTrainedModel) -> None:
    """Let the model save as a stock checkpoint."""
    if stored_shapes(model) is not None:
        del model.config.quantization_config, model.config.experts_implementation
        internals.set_weight_conversions(model, None)


def prepare_for_saving(model: PreTrainedModel) -> None:
    # Without hf_prune, an unknown quantization method only warns and leaves random weights. This key raises.
    model.config.experts_implementation = NAME
    internals.set_weight_conversions(model, bitmask_conversions(model))


def bitmask_conversions(model: PreTrainedModel) -> list[WeightConverter]:
    packed = set(getattr(stored_shapes(model), "bitmasks", ()))
    return [
        bitmask.converter(key, list(tensor.shape), model.base_model_prefix)
        for name, tensor in model.named_parameters()
        if (key := stored_name(model, name)) in packed
    ]
