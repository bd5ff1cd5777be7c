"""Carrying out a plan: changing the tensors, and noting in the config what a checkpoint will need."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..checkpoint.fingerprints import fingerprint
from ..checkpoint.layout import extend_layout, read_layout
from ..checkpoint.record import new_record, original_experts, original_sizes, stored_name, write_record
from ..config import PruningConfig
from ..data.sources import is_hub_id
from ..structures.candidates import routed_layers
from ..structures.counts import ExpertCounts
from ..structures.dense import DenseUnits
from ..structures.experts import ExpertAtoms
from ..structures.find import passed_over
from ..structures.portable import describe, reconfigure
from ..structures.routers import check_child_routing, route_to_children
from ..structures.whole import WholeExperts
from ..support import internals
from ..support.errors import PruningError
from ..support.formats import NEWEST_FORMAT
from .planning import Budget, Plan


def check_layout(model: nn.Module, targets: Sequence[Any], budget: Budget) -> None:
    """Refuse, before any calibration, a layout or a routing that the model cannot have."""
    config = budget.config
    if config.is_structured and config.layout != "masked":
        _check_whole_model(model)
    for target in targets if config.routing == "child" else ():
        check_child_routing(model, target)
    check_stock(model, config)
    if config.structure == "expert":
        _check_counts(model, targets, budget)
    elif config.one_width:
        budget.check_describable(model)


def check_stock(model: nn.Module, config: PruningConfig) -> None:
    if config.layout == "portable" and read_layout(model) is not None:
        raise PruningError(
            "This model is compact already, so it cannot become portable. Start from the original, or call "
            "restore_shapes first."
        )


def _check_counts(model: Any, targets: Sequence[WholeExperts], budget: Budget) -> None:
    counts = ExpertCounts(model, targets)
    sizes = budget.even_sizes() if budget.config.scope == "layer" else {}
    if not sizes or counts.describe({target.atoms.name: size for target, size in sizes.items()}) is None:
        if budget.config.layout == "portable":
            raise budget.undescribable(model)
        if getattr(model.config.get_text_config(), "output_router_logits", False):
            raise PruningError(
                "The load-balancing loss needs one number of experts in all layers. Prune them all with "
                'scope="layer", or turn output_router_logits off.'
            )


def _check_whole_model(model: Any) -> None:
    """New shapes go into the config of the model that was passed, so it must be the one that will be saved."""
    if not isinstance(model, PreTrainedModel):
        for name, module in model.named_modules():
            if isinstance(module, PreTrainedModel):
                raise PruningError(f"Pass the transformers model at {name!r} itself, or it could not be loaded again.")
    elif model.base_model is model and internals.is_part_of_loaded_model(model):
        raise PruningError(
            f"This {type(model).__name__} is part of a {model.config.architectures[0]}, which could not be loaded "
            "again. Pass the whole model, and choose parts with target_modules."
        )


def note_pruning(
    model: nn.Module,
    targets: Sequence[Any],
    config: PruningConfig,
    active_shares: Mapping[str, float] | None = None,
    data: Mapping[str, Any] | None = None,
    notes: Sequence[str] = (),
    origin: str | None = None,
) -> None:
    """Add a step to the record. Call it before the targets change, or give the earlier fingerprint."""
    record = new_record(model)
    record["notes"] = [*notes, *(passed_over(model, config) if isinstance(targets[0], DenseUnits) else [])]
    record["configs"].append(config.to_dict())
    if data:
        record.setdefault("calibration", []).append({"step": len(record["configs"]) - 1, **data})
    routed = [layer for layer in routed_layers(model) if not layer.refusal] if config.is_structured else []
    if routed:
        record["experts"] = {stored_name(model, layer.name): list(original_experts(model, layer)) for layer in routed}
        if config.structure == "expert" or config.one_width:
            record["format_version"] = NEWEST_FORMAT
    sizes = original_sizes(model, targets)
    for target in targets:
        first = {"kind": target.kind, "size": sizes.get(target.name, target.size)}
        row = record["targets"].setdefault(stored_name(model, target.name), first)
        row["step"] = len(record["configs"]) - 1
        if active_shares and target.name in active_shares:
            experts, atoms = original_experts(model, target)
            even_share = target.size / len(target.widths) * experts / atoms
            row["active_share"] = row.get("active_share", even_share) * active_shares[target.name]
        elif config.layout != "masked":
            row.pop("active_share", None)
    if isinstance(model, PreTrainedModel):
        if len(record["configs"]) == 1 and is_hub_id(model.config.name_or_path):
            record.update(base_model=model.config.name_or_path, base_fingerprint=origin or fingerprint(model))
        vars(model)["name_or_path"] = ""  # or peft would name the unpruned model as its adapters' base
    write_record(model, record)


def apply_plan(model: Any, targets: Sequence[Any], plan: Plan, layout: str | None) -> None:
    """Zero or take out what the plan does not keep. A plan that keeps everything changes nothing."""
    if all(plan[target.name].all() for target in targets):
        return
    if layout == "masked" or targets[0].kind == "weight":
        for target in targets:
            target.mask(plan[target.name])
        if layout == "compact":
            extend_layout(model, bitmasks=[target.slot for target in targets if _bitmask_pays(target, plan)])
        return
    if targets[0].kind == "expert":
        _remove_experts(model, {target: plan[target.name] for target in targets})
        return
    stock = read_layout(model) is None and (layout == "portable" or all(isinstance(t, DenseUnits) for t in targets))
    widths = {t: max(int(part.sum()) for part in plan[t.name].split(t.widths)) for t in targets}
    changes = describe(model, widths) if stock else None
    if changes is not None:
        _narrow(model, targets, plan)
        reconfigure(model, changes)
        return
    resized = [slot for t in targets if not isinstance(t, ExpertAtoms) for slot, _, _ in t.cut_shapes(widths[t])]
    for target in targets:
        target.compact(model, plan[target.name])
    extend_layout(model, resized=resized)


def _narrow(model: nn.Module, targets: Sequence[Any], plan: Plan) -> None:
    """Cut the stock modules to one width. Experts that keep no atom go whole."""
    masks = {t: plan[t.name].view(len(t.widths), -1) for t in targets}
    if emptied := {WholeExperts(model, t): mask.any(1) for t, mask in masks.items() if not mask.any(1).all()}:
        _remove_experts(model, emptied)
    for target, mask in masks.items():
        if not mask[mask.any(1)].all():
            target.narrow(model, mask[mask.any(1)].flatten())


def _remove_experts(model: Any, keeps: Mapping[WholeExperts, Tensor]) -> None:
    counts = ExpertCounts(model, list(keeps))
    changes = counts.describe({target.atoms.name: int(keep.sum()) for target, keep in keeps.items()})
    for target, keep in keeps.items():
        counts.cut(target.atoms.name, keep)
    if changes is not None and not getattr(read_layout(model), "expert_counts", None):
        reconfigure(model, changes)
        extend_layout(model)
        return
    for target in keeps:
        counts.detach_configs(target.atoms.name)
    extend_layout(model, counted=[target.atoms.module for target in keeps])


def apply_child_routing(
    model: nn.Module, targets: Sequence[ExpertAtoms], plan: Plan, scores: Mapping[str, Tensor], group_size: int
) -> None:
    """Take out what the plan does not keep, and let each token's next experts fill in for it."""
    for target in targets:
        full_width = target.widths[0]
        target.compact(model, plan[target.name], scores[target.name])
        route_to_children(model, target, min(group_size, full_width), full_width)
    extend_layout(model)


def _bitmask_pays(target: Any, plan: Plan) -> bool:
    removed = target.size - int(plan[target.name].count_nonzero())
    return removed * target.slot.tensor.itemsize > target.size / 8
