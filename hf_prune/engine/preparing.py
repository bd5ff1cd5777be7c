"""What every way of pruning does first: find the targets, and refuse a goal or a layout that they cannot have."""

from collections.abc import Sequence

from torch import nn

from ..config import Request
from ..record.history import new_record
from ..structures.base import Target
from ..structures.find import find_targets
from ..structures.units import UnitTarget
from .budget import Budget, SparsityBudget
from .even_experts import EvenExpertsBudget


def requested_targets(model: nn.Module, request: Request) -> list[Target]:
    return find_targets(model, request.structures, request.target_modules, request.exclude_modules)


def checked_budget(model: nn.Module, targets: Sequence[Target], request: Request, clamp: bool = False) -> Budget:
    """With `clamp`, a sparsity that the floors forbid stops at them."""
    request.layout.check_model(model, targets)
    goal, record = request.goal, new_record(model)
    wholes = {t: whole for t in targets if isinstance(t, UnitTarget) and (whole := t.whole_experts(model))}
    budget: Budget
    if goal.grouping.one_width and not goal.keep_experts and len(wholes) == len(targets):
        budget = EvenExpertsBudget(model, wholes, goal, record)
    else:
        budget = SparsityBudget(targets, goal, record, clamp)
    request.layout.check_widths(model, targets, budget.fixed_widths())
    return budget
