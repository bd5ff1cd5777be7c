"""Giving a freshly built model the shapes that its checkpoint notes, before the weights load."""

from collections.abc import Mapping

import torch
from torch import nn

from ..record.history import stored_name
from ..runtime.experts import is_experts
from ..runtime.sublayers import KeptHeads, set_kept_heads
from ..structures import layers
from ..structures.counts import ExpertCounts
from ..structures.experts import ExpertAtoms
from ..structures.gates import Gate
from ..structures.structure import recorded_targets
from ..support.errors import PruningError
from .children import check_reroutable, route_to_children
from .packed import pack_modules
from .stored import StoredShapes

#: The most fused experts in a layer, and the most atoms in one.
_LONGEST_SIDE = 1 << 20


def rebuild(model: nn.Module, stored: StoredShapes) -> None:
    """Layers of a head that the model lacks are passed over."""
    _check_sane_shapes(model)
    names = {stored_name(model, name): name for name, _ in model.named_modules()}
    if stored.expert_counts:
        _cut_experts(model, {_experts_at(model, names, key): count for key, count in stored.expert_counts.items()})
    if orphans := stored.child_routing.keys() - stored.experts.keys():
        raise PruningError(f"The checkpoint has child routing at {min(orphans)}, and no compact experts there.")
    for key, widths in stored.experts.items():
        experts = _experts_at(model, names, key)
        full_width = experts.widths[0]
        _check_sizes(key, widths, experts.widths)
        if key in stored.child_routing:
            check_reroutable(model, experts)
            _check_sizes(f"the children of {key}", [stored.child_routing[key]], [full_width])
        experts.reserve(model, widths)
        if key in stored.child_routing:
            route_to_children(model, experts, stored.child_routing[key], full_width)
    for key, shape in stored.shapes.items():
        owner, _, attribute = key.rpartition(".")
        if owner in names:
            module = model.get_submodule(names[owner])
            tensor = module.state_dict().get(attribute)
            if tensor is None:
                raise PruningError(f"The checkpoint resizes {key}, which is not a tensor of the model.")
            _check_sizes(key, shape, list(tensor.shape))
            layers.resize(module, {attribute: tensor.new_empty(shape)})
    _rebuild_sublayers(model, names, stored)
    if stored.packed:
        pack_modules(model, {names[key]: kind for key, kind in stored.packed.items() if key in names})
    if stored.gates:
        for target in recorded_targets(model):
            if (key := stored_name(model, target.name)) in stored.gates:
                Gate(target, stored.gates[key])


def _rebuild_sublayers(model: nn.Module, names: Mapping[str, str], stored: StoredShapes) -> None:
    for key, value in stored.counters.items():
        owner, _, attribute = key.rpartition(".")
        if owner in names:
            attributes = vars(model.get_submodule(names[owner]))
            _check_sizes(key, [value], [attributes[attribute] if type(attributes.get(attribute)) is int else 0])
            attributes[attribute] = value
    for key in stored.attention.keys() & names.keys():
        try:
            kept = KeptHeads(**stored.attention[key])
            is_sound = all(0 <= head < kept.of <= _LONGEST_SIDE for head in kept.heads) and 0 <= kept.returns < 9
        except TypeError:
            is_sound = False
        if not is_sound:
            raise PruningError(f"The checkpoint's entry for the heads of {key} is damaged.")
        set_kept_heads(model.get_submodule(names[key]), kept)
    for key in stored.empty_layers.keys() & names.keys():
        if not layers.is_linear(model.get_submodule(names[key])):
            raise PruningError(f"The checkpoint empties {key}, which is not a linear layer.")
        layers.empty(model, names[key], stored.empty_layers[key])


def _check_sane_shapes(model: nn.Module) -> None:
    """Refuse a model without storage whose config asks for absurd sizes, before anything of them is allocated."""
    for name, tensor in model.named_parameters():
        if tensor.ndim == 3 and max(tensor.shape) > _LONGEST_SIDE:
            raise PruningError(
                f"The config gives {name} the shape {list(tensor.shape)}, over the limit of {_LONGEST_SIDE:,} a side."
            )


def _experts_at(model: nn.Module, names: Mapping[str, str], key: str) -> ExpertAtoms:
    if key not in names or not is_experts(model.get_submodule(names[key])):
        raise PruningError(f"The checkpoint has compact experts at {key}, and the model has no experts there.")
    return ExpertAtoms(names[key], model.get_submodule(names[key]))


def _cut_experts(model: nn.Module, counts: Mapping[ExpertAtoms, int]) -> None:
    cutter = ExpertCounts(model, [layer.name for layer in counts])
    for layer, count in counts.items():
        _check_sizes(layer.name, [count], [len(layer.widths)])
        cutter.cut(layer.name, torch.arange(len(layer.widths), device="cpu") < count)
        cutter.detach_configs(layer.name)


def _check_sizes(name: str, sizes: object, limits: list[int]) -> None:
    if not (
        isinstance(sizes, list)
        and len(sizes) == len(limits)
        and all(type(size) is int and 0 < size <= limit for size, limit in zip(sizes, limits, strict=True))
    ):
        raise PruningError(f"The checkpoint's config gives {name} the sizes {sizes!s:.80}, not within {limits!s:.80}.")
