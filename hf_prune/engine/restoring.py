"""From a compact model back to the original shapes, with zeros where units were."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.layout import clear_layout, read_layout
from ..checkpoint.record import new_record, original_experts, own_config, recorded_targets, write_record
from ..structures import portable
from ..structures.candidates import candidates
from ..structures.experts import ExpertAtoms
from ..structures.listed import members_of
from ..support.errors import PruningError
from .upkeep import restore_masks


def restore(model: Any) -> None:
    layout = read_layout(model)
    if layout and layout.child_routing:
        raise PruningError("Stock experts cannot do child routing. Prune the original model with the native routing.")
    if layout and layout.expert_counts:
        raise PruningError(
            "These layers kept different numbers of experts, and a router would send tokens to experts of zeros. "
            'Prune the original model with layout="portable".'
        )
    widths: dict[Any, int] = {}
    for target, row in recorded_targets(model):
        if getattr(target, "routed", False):
            experts, atoms = original_experts(model, target)
            widths[target] = atoms // experts
        elif target.kind == "unit":
            widths[target] = row["size"]
    blank = _restore_config(model, widths) if isinstance(model, PreTrainedModel) else None
    if blank is None and any(isinstance(target, ExpertAtoms) and target.is_compact for target in widths):
        raise PruningError("Only a transformers model has a config to build its stock experts from.")
    for target, width in widths.items():
        if not isinstance(target, ExpertAtoms):
            for member in members_of([target]):
                member.widen(model, width)
        elif blank is not None and (target.is_compact or target.widths[0] < width):
            target.widen(model, blank.get_submodule(target.name))
    clear_layout(model)
    record = new_record(model)
    for row in record["targets"].values():
        row.pop("active_share", None)
    if record["configs"][-1]["structure"] != "expert":
        record["configs"][-1]["layout"] = "masked"
    write_record(model, record)
    restore_masks(model)


def _restore_config(model: Any, widths: dict[Any, int]) -> nn.Module | None:
    """Put the original widths back where pruning wrote smaller ones, and return a model of that config."""
    twin = portable.blank(model, {})
    twins: dict[str, Any] = {} if twin is None else {target.name: target for target in candidates(twin, "unit")}
    changes = None if twin is None else portable.describe(twin, {twins[t.name]: width for t, width in widths.items()})
    if changes is None:
        raise PruningError(f"The config of {type(model).__name__} cannot describe the original widths.")
    own_config(model)
    portable.reconfigure(model, changes)
    return portable.without_storage(model, model.config)
