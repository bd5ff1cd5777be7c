"""Carrying out a plan: changing the tensors, and noting in the config what a checkpoint will need."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from . import internals
from .calibration.sources import is_hub_id
from .checkpoint.layout import extend_layout, read_layout
from .checkpoint.record import new_record, stored_name, write_record
from .config import PruningConfig
from .errors import PruningError
from .planning import Budget, Plan
from .structures.base import Target
from .structures.dense import DenseUnits
from .structures.experts import ExpertAtoms
from .structures.find import passed_over
from .structures.portable import change_config, describe


def check_layout(model: nn.Module, targets: Sequence[Target], budget: Budget) -> None:
    """Refuse, before any calibration, a portable layout that the model's config cannot describe."""
    if budget.config.structure == "unit" and budget.config.layout != "masked":
        _check_whole_model(model)
    if budget.config.layout != "portable":
        return
    if read_layout(model) is not None:
        raise PruningError("This model is compact already, so it cannot become portable. Start from the original.")
    if any(isinstance(target, ExpertAtoms) for target in targets):
        raise PruningError('layout="portable" is not available for expert atoms. Use "compact" or "masked".')
    if budget.config.one_width and describe(model, budget.even_widths()) is None:
        raise PruningError(
            f"The config of {type(model).__name__} cannot describe these widths: it has no key for them, or the key "
            'also sizes layers that are not pruned alike. Use layout="compact", or prune all such layers.'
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
    targets: Sequence[Target],
    config: PruningConfig,
    active_shares: Mapping[str, float] | None = None,
    data: Mapping[str, Any] | None = None,
) -> None:
    """Add a step to the model's record. Call it before the targets change."""
    record = new_record(model)
    record["notes"] = passed_over(model, config) if isinstance(targets[0], DenseUnits) else []
    record["configs"].append(config.to_dict())
    if data:
        record.setdefault("calibration", []).append({"step": len(record["configs"]) - 1, **data})
    for target in targets:
        row = record["targets"].setdefault(stored_name(model, target.name), {"kind": target.kind, "size": target.size})
        row["step"] = len(record["configs"]) - 1
        if active_shares and target.name in active_shares:
            row["active_share"] = row.get("active_share", 1.0) * active_shares[target.name]
        elif config.layout == "compact":
            row.pop("active_share", None)
    if isinstance(model, PreTrainedModel):
        if len(record["configs"]) == 1 and is_hub_id(model.config.name_or_path):
            record["base_model"] = model.config.name_or_path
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
    dense = {target: int(plan[target.name].sum()) for target in targets if isinstance(target, DenseUnits)}
    stock = len(dense) == len(targets) and read_layout(model) is None
    changes = describe(model, dense) if stock else None
    resized = [slot for target, width in dense.items() for slot, _, _ in target.cut_shapes(width)]
    for target in targets:
        target.compact(model, plan[target.name])
    if changes is not None:
        change_config(model.config, changes)
    elif isinstance(model, PreTrainedModel):
        extend_layout(model, resized=resized)


def _bitmask_pays(target: Any, plan: Plan) -> bool:
    removed = target.size - int(plan[target.name].count_nonzero())
    return removed * target.slot.tensor.itemsize > target.size / 8
