"""Adding a step of pruning to a model's record."""

from collections.abc import Mapping, Sequence

from torch import nn
from transformers import PreTrainedModel

from ..allocation.plan import Plan
from ..checkpoint.fingerprints import fingerprint
from ..config import Request
from ..data.sources import is_hub_id
from ..record.history import Record, TargetHistory, new_record
from ..structures.base import Target
from ..structures.routed import routed_layers
from ..structures.structure import by_structure
from ..structures.units import UnitTarget
from ..support.formats import EXPERT_COUNTS_FORMAT
from .budget import Tokens
from .costs import Costs


def with_step(model: nn.Module, targets: Sequence[Target], request: Request) -> Record:
    """The model's record, with one more step. Call it before the model changes."""
    record, structures = new_record(model), by_structure(targets)
    if not record.configs and isinstance(model, PreTrainedModel):
        record.base_fingerprint = fingerprint(model)
        record.base_model = model.config.name_or_path if is_hub_id(model.config.name_or_path) else None
    if request.target_modules is None:
        record.add_notes(*(note for structure in structures for note in structure.notes(model)))
    record.format_version = max([record.format_version, *(structure.format_version for structure in structures)])
    if any(structure.changes_shapes for structure in structures):
        for layer in routed_layers(model):
            if not layer.refusal:
                record.experts[record.key(layer.name)] = list(record.original_experts(layer.name, layer.widths))
        if record.experts and request.goal.grouping.one_width:
            record.format_version = max(record.format_version, EXPERT_COUNTS_FORMAT)
    for target in targets:
        first = TargetHistory(target.kind, target.original_size(record), step=0)
        if request.goal.is_mixed or request.goal.measure != "sparsity":
            first.unit_parameters = target.unit_parameters()
        record.targets.setdefault(record.key(target.name), first).step = len(record.configs)
    record.configs.append(request.config.to_dict())
    return record


def note_active_shares(record: Record, targets: Sequence[Target], shares: Mapping[str, float]) -> None:
    """`shares` are of the work per token that the targets do now. Any other target's is no longer known."""
    for target in targets:
        history = record.targets[record.key(target.name)]
        if target.name in shares and isinstance(target, UnitTarget):
            experts, atoms = record.original_experts(target.name, target.widths)
            even_share = target.size / len(target.widths) * experts / atoms
            history.active_share = (history.active_share or even_share) * shares[target.name]
        else:
            history.active_share = None


def note_flops(model: nn.Module, record: Record, costs: Costs | None, plan: Plan | None, tokens: Tokens) -> None:
    """`costs` are the model's FLOPs before this step, if they could be counted. Without a plan, nothing is cut."""
    was_cut = sum(parameter.numel() for parameter in model.parameters()) < record.parameters_before
    if costs is None or (was_cut and not record.flops):
        record.flops = [] if plan else record.flops
        return
    costs.use_routing(tokens)
    keep = plan.keep if plan else {}
    widths = {t: [int(part.sum()) for part in keep[t.name].split(t.widths)] for t in costs.parts if t.name in keep}
    record.flops = [round(costs.total / record.flops_share), round(costs.after(widths))]
