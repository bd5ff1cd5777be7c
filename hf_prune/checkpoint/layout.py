"""Shapes that the stock config cannot describe: the `quantization_config` entry of a compact checkpoint."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..runtime.experts import CompactExperts, is_experts
from ..runtime.stock import Flags
from ..structures import layers
from ..structures.base import Slot
from ..structures.counts import ExpertCounts
from ..structures.experts import ExpertAtoms
from ..structures.gates import Gate, gates_of
from ..structures.routers import check_child_routing, route_to_children
from ..structures.whole import WholeExperts
from ..support import internals
from ..support.checks import check_type
from ..support.errors import PruningError
from ..support.formats import FORMAT_VERSION, NEWEST_FORMAT, check_format_version
from . import bitmask
from .record import recorded_targets, stored_name

NAME = "hf_prune"
#: The most fused experts in a layer, and the most atoms in one.
_LONGEST_SIDE = 1 << 20
_MOST_LAYERS = 10_000


class CompactLayout(QuantizationConfigMixin):
    """transformers lets a plugin change modules before their weights load only if it poses as a quantizer.

    Args:
        experts: For each compact layer of experts, the width of each expert.
        shapes: For each tensor of a layer that lost units, its shape.
        bitmasks: The tensors that are stored as a bitmask and values.
        expert_counts: For each layer that kept another number of experts than the config gives, that number.
        child_routing: For each layer with child routing, the atoms in a child.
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
        for key in ("experts", "shapes", "bitmasks", "gates", "expert_counts", "child_routing"):
            check_type(f"The checkpoint's {key}", getattr(self, key), list if key == "bitmasks" else dict)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompactLayout) and vars(self) == vars(other)


def read_layout(model: Any) -> CompactLayout | None:
    layout = getattr(getattr(model, "config", None), "quantization_config", None)
    return layout if isinstance(layout, CompactLayout) else None


def extend_layout(
    model: Any, resized: Iterable[Slot] = (), bitmasks: Iterable[Slot] = (), counted: Iterable[Any] = ()
) -> None:
    """Note the model's compact experts, its gates, these tensors and these layers' counts, for its checkpoints."""
    if not isinstance(model, PreTrainedModel):
        return
    layout = copy.deepcopy(read_layout(model)) or CompactLayout(format_version=FORMAT_VERSION)
    names = {module: stored_name(model, name) for name, module in layers.walk(model)}
    layout.shapes.update({f"{names[slot.module]}.{slot.attribute}": list(slot.tensor.shape) for slot in resized})
    layout.bitmasks = sorted({*layout.bitmasks, *(f"{names[slot.module]}.{slot.attribute}" for slot in bitmasks)})
    layout.gates = {stored_name(model, gate.target.name): gate.gain for gate in gates_of(model)}
    layout.expert_counts.update({names[module]: len(module.down_proj) for module in counted})
    compact = {name: module for module, name in names.items() if isinstance(module, CompactExperts)}
    layout.experts = {name: list(module.widths) for name, module in compact.items()}
    layout.child_routing = {name: m.child_routing.group_size for name, m in compact.items() if m.child_routing}
    default_layout = all(ExpertAtoms(name, m).flags == Flags() for m, name in names.items() if is_experts(m))
    if layout.expert_counts or layout.child_routing or not default_layout:
        layout.format_version = NEWEST_FORMAT
    if layout.experts or layout.shapes or layout.bitmasks or layout.gates or layout.expert_counts:
        model.config.quantization_config = layout
        prepare_for_saving(model)
    else:
        clear_layout(model)


def clear_layout(model: Any) -> None:
    """Let the model save as a stock checkpoint."""
    if read_layout(model) is not None:
        del model.config.quantization_config, model.config.experts_implementation
        internals.set_weight_conversions(model, None)


def prepare_for_saving(model: Any) -> None:
    # Without hf_prune, an unknown quantization method only warns and leaves random weights. This key raises.
    model.config.experts_implementation = NAME
    internals.set_weight_conversions(model, bitmask_conversions(model))


def bitmask_conversions(model: Any) -> list[Any]:
    packed = set(model.config.quantization_config.bitmasks)
    return [
        bitmask.converter(key, list(tensor.shape), model.base_model_prefix)
        for name, tensor in model.named_parameters()
        if (key := stored_name(model, name)) in packed
    ]


def apply_layout(model: nn.Module, layout: CompactLayout) -> None:
    """Give a freshly built model the checkpoint's shapes. Layers of a head that the model lacks are passed over."""
    _check_sane_shapes(model)
    modules = {stored_name(model, name): (name, module) for name, module in model.named_modules()}
    if layout.expert_counts:
        _apply_counts(model, {key: _experts_at(modules, key) for key in layout.expert_counts}, layout.expert_counts)
    if orphans := layout.child_routing.keys() - layout.experts.keys():
        raise PruningError(f"The checkpoint has child routing at {min(orphans)}, and no compact experts there.")
    for key, widths in layout.experts.items():
        experts = _experts_at(modules, key)
        full_width = experts.widths[0]
        _check_sizes(key, widths, experts.widths)
        if key in layout.child_routing:
            check_child_routing(model, experts)
            _check_sizes(f"the children of {key}", [layout.child_routing[key]], [full_width])
        experts.reserve(model, widths)
        if key in layout.child_routing:
            route_to_children(model, experts, layout.child_routing[key], full_width)
    for key, shape in layout.shapes.items():
        module_key, _, attribute = key.rpartition(".")
        if module_key in modules:
            module = modules[module_key][1]
            tensor = module.state_dict().get(attribute)
            if tensor is None or not isinstance(module, layers.LAYERS + layers.BATCH_NORMS):
                raise PruningError(f"The checkpoint resizes {key}, which is not a tensor of a layer or a batch norm.")
            _check_sizes(key, shape, list(tensor.shape))
            layers.resize(module, {attribute: tensor.new_empty(shape)})
    if layout.gates:
        for target, _ in recorded_targets(model):
            if (key := stored_name(model, target.name)) in layout.gates:
                Gate(target, layout.gates[key])


def check_depth(config: Any) -> None:
    """Even without storage, a model takes time and memory to build for each layer."""
    depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", None)
    if isinstance(depth, int) and depth > _MOST_LAYERS:
        raise PruningError(f"The config asks for {depth:,} layers, over the limit of {_MOST_LAYERS:,}.")


def _check_sane_shapes(model: nn.Module) -> None:
    """Refuse a model without storage whose config asks for absurd sizes, before anything of them is allocated."""
    for name, tensor in model.named_parameters():
        if tensor.ndim == 3 and max(tensor.shape) > _LONGEST_SIDE:
            raise PruningError(
                f"The config gives {name} the shape {list(tensor.shape)}, over the limit of {_LONGEST_SIDE:,} a side."
            )


def _experts_at(modules: Mapping[str, tuple[str, nn.Module]], key: str) -> ExpertAtoms:
    if key not in modules or not is_experts(modules[key][1]):
        raise PruningError(f"The checkpoint has compact experts at {key}, and the model has no experts there.")
    return ExpertAtoms(*modules[key])


def _apply_counts(model: nn.Module, experts: Mapping[str, ExpertAtoms], counts: Mapping[str, int]) -> None:
    targets = {key: WholeExperts(model, atoms) for key, atoms in experts.items()}
    cutter = ExpertCounts(model, list(targets.values()))
    for key, target in targets.items():
        _check_sizes(key, [counts[key]], [target.size])
        cutter.cut(target.atoms.name, torch.arange(target.size, device="cpu") < counts[key])
        cutter.detach_configs(target.atoms.name)


def _check_sizes(name: str, sizes: Any, limits: list[int]) -> None:
    if not (
        isinstance(sizes, list)
        and len(sizes) == len(limits)
        and all(type(size) is int and 0 < size <= limit for size, limit in zip(sizes, limits, strict=True))
    ):
        raise PruningError(f"The checkpoint's config gives {name} the sizes {sizes!s:.80}, not within {limits!s:.80}.")
