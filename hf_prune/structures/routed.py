"""Finding a model's layers of routed experts, and counting what is left of them."""

import re
from collections.abc import Iterator, Sequence

from torch import nn

from ..record.history import Record, new_record
from ..runtime.experts import is_experts
from ..runtime.stock import GATE_SUFFIX
from . import layers
from .base import Candidate
from .dense import DenseUnits
from .experts import ExpertAtoms
from .listed import ListedExperts
from .mlps import find_mlps
from .parts import Modules, holds_own_experts, is_library_code, unknown_experts
from .routers import Routing

RoutedLayer = ExpertAtoms | ListedExperts


def routed_layers(model: nn.Module, mlps: Sequence[DenseUnits] | None = None) -> list[RoutedLayer]:
    """Every layer of routed experts in a known layout. `mlps` are the model's, if they are at hand."""
    modules = dict(layers.walk(model))
    by_name = {mlp.name: mlp for mlp in (find_mlps(modules) if mlps is None else mlps)}
    found: list[RoutedLayer] = []
    for name, module in modules.items():
        if is_experts(module):
            found.append(ExpertAtoms(name, module))
        elif isinstance(module, nn.ModuleList | nn.ModuleDict) and re.search(r"(?<!shared_)experts$", name):
            members = [f"{name}.{key}" for key, child in module.named_children() if list(child.parameters())]
            if members and all(member in by_name for member in members):
                found.append(ListedExperts(name, module, [by_name[member] for member in members]))
    return found


def unknown_layers(modules: Modules, known: Sequence[RoutedLayer]) -> Iterator[Candidate]:
    """The refused blocks that look like mixtures of experts, and hold none of the known layers."""

    def is_unknown(name: str) -> bool:
        module = modules[name]
        is_block = "experts" in dict(module.named_children()) or type(module).__name__.lower().endswith("moe")
        is_known = any(layer.name.startswith(f"{name}.".lstrip(".")) for layer in known)
        return holds_own_experts(module) or (is_block and not is_known and is_library_code(name, modules))

    return unknown_experts(modules, is_unknown)


def kept_shares(model: nn.Module) -> list[list[float]]:
    """For each layer, the share of each expert that is left, with those removed whole last; [] if all are whole."""
    record, shares = new_record(model), []
    for layer in routed_layers(model):
        if record.configs and not layer.refusal:
            experts, atoms = record.original_experts(layer.name, layer.widths)
            kept = [round(width * experts / atoms, 3) for width in layer.kept_widths() or ()]
            shares.append(kept + [0.0] * (experts - len(kept)))
    return shares if any(share < 1 for layer in shares for share in layer) else []


def idle_parameters(model: nn.Module, record: Record) -> tuple[int, int]:
    """The parameters of the experts that a token is not routed to, before and after pruning."""
    before = after = 0.0
    for layer in routed_layers(model):
        size = sum(
            tensor.numel()
            for _, module in layers.walk(layer.module)
            for name, tensor in module.named_parameters(recurse=False)
            if GATE_SUFFIX not in name
            and (tensor.ndim > 1 or isinstance(module, layers.LAYERS) or name.endswith("_bias"))
        )
        count = getattr(layer.module, "num_experts", None) or len(layer.widths)
        routing = Routing(model, layer.name)
        top_k = routing.top_k or count
        if layer.refusal:
            before, after = (idle + size * (1 - top_k / count) for idle in (before, after))
            continue
        per_atom = layer.unit_parameters()
        per_expert = (size - per_atom * layer.size) / count
        experts, atoms = record.original_experts(layer.name, layer.widths)
        history = record.history_of(layer.name)
        mean_width = history.active_share * atoms / experts if history and history.active_share else layer.size / count
        used = min(routing.atoms_per_token or top_k * mean_width, layer.size)
        before += (per_atom * atoms / experts + per_expert) * (experts - top_k)
        after += size - per_atom * used - per_expert * top_k
    return round(before), round(after)
