"""All that could be pruned in a model, and which of it is by default."""

import collections
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..runtime.experts import CompactExperts, is_experts, unsupported_layout
from ..runtime.stock import flags_of
from . import layers
from .base import Target
from .chains import find_chains
from .dense import DenseUnits
from .experts import ExpertAtoms
from .listed import ListedExperts
from .mlps import find_mlps
from .weights import ExpertWeightTarget, WeightTarget
from .whole import WholeExperts

_SHARED_EXPERTS = re.compile(r"shared_(expert|mlp)")


def candidates(model: nn.Module, kind: str) -> list[Target]:
    """Every target of one kind, "unit", "expert" or "weight", those that are spared by default included."""
    modules = dict(layers.walk(model))
    if kind == "weight":
        return [*_weight_candidates(model, modules), *_unknown_experts(modules, lambda _, m: _holds_own_experts(m))]
    mlps = _library_mlps(modules)
    routed = _routed_layers(modules, mlps)

    def is_unknown(name: str, module: nn.Module) -> bool:
        is_block = "experts" in dict(module.named_children()) or type(module).__name__.lower().endswith("moe")
        known = any(layer.name.startswith(f"{name}.".lstrip(".")) for layer in routed)
        traced = not _is_library_code(name, modules)
        return _holds_own_experts(module) or (is_block and not known and not traced)

    unknown = list(_unknown_experts(modules, is_unknown))
    if kind == "expert":
        return [*(_whole_experts(model, layer) for layer in routed), *unknown]
    mlps = [mlp for mlp in mlps if not any(mlp.name in target.modules for target in unknown)]
    for mlp in mlps:
        mlp.default = not routed and not _is_spared(model, mlp.name, modules, False)
    return [*([*routed, *mlps] or find_chains("", model)), *unknown]


def routed_layers(model: nn.Module) -> list[ExpertAtoms | ListedExperts]:
    """Every layer of routed experts in a known layout."""
    modules = dict(layers.walk(model))
    return _routed_layers(modules, _library_mlps(modules))


def inner_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The linear layers and convolutions with weights of their own, but for embeddings, heads and routers."""
    shared = shared_parameters(model)
    return [
        (target.modules[0], target.slot.module)
        for target in _weight_candidates(model, dict(layers.walk(model)))
        if type(target) is WeightTarget
        and (target.default or _SHARED_EXPERTS.search(target.name))
        and id(target.slot.tensor) not in shared
    ]


def _library_mlps(modules: Mapping[str, nn.Module]) -> list[DenseUnits]:
    """transformers is consistent in its names. Other code is traced, for there `fc1` and `fc2` prove nothing."""
    return list(find_mlps({name: module for name, module in modules.items() if _is_library_code(name, modules)}))


def _routed_layers(modules: Mapping[str, nn.Module], mlps: Sequence[DenseUnits]) -> list[ExpertAtoms | ListedExperts]:
    by_name = {mlp.name: mlp for mlp in mlps}
    found: list[ExpertAtoms | ListedExperts] = []
    for name, module in modules.items():
        if is_experts(module):
            found.append(ExpertAtoms(name, module))
        elif isinstance(module, nn.ModuleList | nn.ModuleDict) and re.search(r"(?<!shared_)experts$", name):
            members = [f"{name}.{key}" for key, child in module.named_children() if list(child.parameters())]
            if members and all(member in by_name for member in members):
                found.append(ListedExperts(name, module, [by_name[member] for member in members]))
    return found


def _whole_experts(model: nn.Module, layer: ExpertAtoms | ListedExperts) -> Target:
    if isinstance(layer, ExpertAtoms):
        return WholeExperts(model, layer)
    return _refused(layer.name, layer.module, 'experts in a list can lose units only, with structure="unit"')


def _refused(name: str, module: nn.Module, reason: str) -> Target:
    target = WeightTarget(name, module, default=not _SHARED_EXPERTS.search(name), refusal=reason)
    target.name = name
    return target


def _is_library_code(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether the module, or one around it, is a transformers model or comes from one."""
    return any(
        type(modules[parent]).__module__.startswith(("transformers.", "transformers_modules."))
        for parent in ("", *lineage(name))
    )


def _weight_candidates(model: nn.Module, modules: Mapping[str, Any]) -> Iterator[Target]:
    layer_names = [name for name, module in modules.items() if isinstance(module, layers.LAYERS)]
    has_experts = any(hasattr(module, "experts") for module in modules.values())
    spared = {module.weight for module in modules.values() if isinstance(module, nn.Embedding)}
    if isinstance(model, PreTrainedModel) and (head := model.get_output_embeddings()) is not None:
        spared.add(head.weight)
    elif len(layer_names) > 1 and not _is_library_code(layer_names[-1], modules):
        spared.add(modules[layer_names[-1]].weight)
    for name, module in modules.items():
        if isinstance(module, layers.LAYERS):
            spare = module.weight in spared or _is_spared(model, name, modules, has_experts)
            yield WeightTarget(name, module, default=not spare)
        elif is_experts(module):
            refusal, up_name = unsupported_layout(module), flags_of(module).up_name
            if isinstance(module, CompactExperts):
                refusal = "single weights cannot be pruned in compact experts. Prune the weights first, then the atoms"
            for attribute in (up_name, "down_proj"):
                yield ExpertWeightTarget(name, module, attribute, refusal=refusal)


def _holds_own_experts(module: nn.Module) -> bool:
    known = is_experts(module) or any(isinstance(child, layers.LAYERS) for child in module.modules())
    return "expert" in type(module).__name__.lower() and not known and bool(list(module.parameters(recurse=False)))


def _unknown_experts(
    modules: Mapping[str, nn.Module], is_unknown: Callable[[str, nn.Module], bool]
) -> Iterator[Target]:
    """Experts in a layout of their own must be refused, for skipping them would leave most of the model alone."""
    for name, module in modules.items():
        if is_unknown(name, module) and not any(is_experts(modules[outer]) for outer in lineage(name)):
            yield _refused(name, module, f"{type(module).__name__} holds experts in a layout of its own")


def _is_spared(model: nn.Module, name: str, modules: Mapping[str, nn.Module], has_experts: bool) -> bool:
    """Whether the module belongs to an embedding, a head, a router or a shared expert."""
    prefix, top = getattr(model, "base_model_prefix", ""), name.partition(".")[0]
    in_head = top != prefix if hasattr(model, prefix) else top == "classifier" and isinstance(model, PreTrainedModel)
    steps = (path.rpartition(".") for path in lineage(name))
    in_router = any("gate" in child and hasattr(modules[parent], "experts") for parent, _, child in steps)
    shared = has_experts and _SHARED_EXPERTS.search(name)
    return bool(in_head or in_router or shared or "embed" in name or "router" in name)


def lineage(name: str) -> list[str]:
    """The name and those of its ancestors, the root left out."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def shared_parameters(model: nn.Module) -> set[int]:
    counts = collections.Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    return {key for key, count in counts.items() if count > 1}
