"""What every way of pruning does first: find the targets, and refuse a goal or a layout that they cannot have."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..calibration.batches import Batch
from ..calibration.blockwise import inference
from ..calibration.objective import prediction
from ..calibration.samples import one_of_each_kind
from ..config import Goal, Request
from ..layouts.stored import check_not_quantized
from ..record.history import Record, new_record
from ..structures.base import Candidate, Target
from ..structures.find import find_targets
from ..structures.structure import by_structure
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .budget import Budget, SparsityBudget
from .cost_budget import CostBudget
from .even_experts import EvenExpertsBudget
from .limits import limit_for

_NAMES_SHOWN = 3
#: How far from the requested sparsity the default widths may be with no note, and at all.
_QUIET_MISS, _MOST_MISS = 0.03, 0.125
_FINER_GROUPS, _FINER_EXPERT_GROUPS = [64, 32, 1], [64]


def leave_whole(reasons: Mapping[Candidate, str], notes: list[str]) -> None:
    """Add a note for each reason that parts are not pruned."""
    names = collections.defaultdict(list)
    for candidate, reason in reasons.items():
        names[reason].append(candidate.name)
    for reason, group in names.items():
        more = f" and {len(group) - _NAMES_SHOWN} more" if len(group) > _NAMES_SHOWN else ""
        notes.append(f"Left whole, because {reason}: {', '.join(group[:_NAMES_SHOWN])}{more}.")


def _refuse(request: Request, notes: list[str], problems: Mapping[Candidate, str]) -> None:
    if request.is_lenient:
        return leave_whole(problems, notes)
    for candidate, problem in problems.items():
        raise PruningError(f"Cannot prune {candidate.name}: {problem}. exclude_modules can spare it.")


def check_prunable(model: nn.Module) -> None:
    check_not_quantized(model, "Pruning")
    if new_record(model).pending:
        raise PruningError("This model is being pruned in training. Call finalize_pruning before pruning it again.")


def requested_targets(model: nn.Module, request: Request, notes: list[str] | None = None) -> list[Target]:
    check_prunable(model)
    if request.config.trims_vocabulary:
        raise PruningError(
            "The vocabulary is trimmed from text, by apply_pruning or `hf-prune prune`, and not in calibrate, a sweep "
            "or training. Trim it first, and start from the result."
        )
    refuse = functools.partial(_refuse, request, [] if notes is None else notes)
    targets = find_targets(model, request.structures, request.target_modules, request.exclude_modules, refuse)
    request.layout.check_model(model, targets)
    return targets


def probed_targets(
    model: nn.Module,
    targets: Sequence[Target],
    request: Request,
    batches: Callable[[], Sequence[Batch]],
    notes: list[str],
) -> list[Target]:
    """Those that pass their structure's probe. `batches` are called for only if a structure has one."""
    problems: dict[Candidate, str] = {}
    for structure, group in by_structure(targets).items():
        if structure.needs_probe:
            with inference(model):
                run = _cached_run(model, one_of_each_kind(batches()))
                problems.update(structure.probe(model, group, run).items())
    _refuse(request, notes, problems)
    if len(problems) == len(targets):
        raise PruningError(f"Nothing in this model is left to prune. {' '.join(notes)}")
    return [target for target in targets if target not in problems]


def _cached_run(model: nn.Module, samples: Sequence[Batch]) -> Callable[[], Tensor]:
    """A call that fills a cache, as generation does. A model that objects to being told so gets its own default."""

    def outputs(use_cache: bool | None) -> Tensor:
        return torch.cat([prediction(model, sample, use_cache)[0].flatten() for sample in samples])

    try:
        outputs(True)
    except ValueError:  # such as from an encoder that is handed its decoder's arguments
        return functools.partial(outputs, None)
    return functools.partial(outputs, True)


def checked_budget(
    model: nn.Module,
    targets: Sequence[Target],
    request: Request,
    batches: Callable[[], Sequence[Batch]] = tuple,
    clamp: bool = False,
) -> Budget:
    """With `clamp`, a sparsity that the floors forbid stops at them."""
    goal, record = request.goal, new_record(model)
    units = [target for target in targets if isinstance(target, UnitTarget)]
    budget: Budget
    if goal.counts_items:
        budget = _in_whole_blocks(model, targets, goal, record, clamp)
    else:
        budget = CostBudget(model, units, goal, limit_for(model, units, request, batches))
    request.layout.check_widths(model, targets, budget.fixed_widths())
    return budget


def _in_whole_blocks(
    model: nn.Module, targets: Sequence[Target], goal: Goal, record: Record, clamp: bool
) -> SparsityBudget | EvenExpertsBudget:
    """Default widths suit quantisers. Finer groups take over where those would remove nothing, or miss by far."""
    units = [target for target in targets if isinstance(target, UnitTarget)]
    wholes = {target: whole for target in units if (whole := target.whole_experts(model))}

    def in_groups_of(size: int | None) -> SparsityBudget | EvenExpertsBudget:
        own = dataclasses.replace(goal, grouping=dataclasses.replace(goal.grouping, group_size=size))
        if own.grouping.one_width and not own.keep_experts and len(wholes) == len(targets):
            return EvenExpertsBudget(model, wholes, own, record)
        return SparsityBudget(targets, own, record, clamp)

    if goal.grouping.group_size or goal.grouping.block or not any(t.is_aligned(goal.grouping) for t in units):
        return in_groups_of(goal.grouping.group_size)
    finer = _FINER_EXPERT_GROUPS if any(target.routed for target in units) else _FINER_GROUPS
    for size in (None, *finer[:-1]):
        with contextlib.suppress(PruningError):  # it is out of reach
            if (budget := in_groups_of(size)).miss <= min(_MOST_MISS, 0.9 * goal.sparsity):
                if budget.miss > _QUIET_MISS:
                    budget.notes.append("The widths are the nearest that suit quantizers. group_size can come nearer.")
                return budget
    return in_groups_of(finer[-1])
