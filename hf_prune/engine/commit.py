"""The one step that changes a model: its record, its refitted weights and its layout, whole or not at all."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..allocation.plan import Plan
from ..checkpoint.unloaded import drop_unloaded
from ..config import Request
from ..record.history import Record, write_record
from ..runtime.undo import whole_or_not_at_all
from ..structures.base import Target
from .upkeep import watch_state_loading


def start_record(model: nn.Module, record: Record) -> None:
    if isinstance(model, PreTrainedModel):
        record.add_notes(*drop_unloaded(model))
        vars(model)["name_or_path"] = ""  # or peft would name the unpruned model as its adapters' base
    write_record(model, record)
    watch_state_loading(model)


def commit(
    model: nn.Module,
    record: Record,
    targets: Sequence[Target],
    plan: Plan,
    request: Request,
    prepare: Callable[[], None] | None = None,
) -> None:
    """`prepare` may give the targets' parameters new values first. A plan that keeps everything cuts nothing."""
    replaced: list[Tensor] = []
    edited: list[Tensor] = []
    for target in targets:
        (replaced if request.layout.cuts(target) else edited).extend(slot.tensor for slot in target.slots())
    with whole_or_not_at_all(model, replaced, edited):
        replaced.clear()  # or this list would keep the old tensors alive where nothing else does
        start_record(model, record)
        if prepare:
            prepare()
        if not all(keep.all() for keep in plan.keep.values()):
            request.layout.commit(model, targets, plan, request.goal.grouping)
