"""Child routing: compact experts, where a token's next experts fill in for the pruned groups of its first ones.

The arithmetic that runs for each token is `runtime.routes.ChildRouting`.
"""

from collections.abc import Sequence

from torch import nn

from ..allocation.plan import Plan
from ..runtime.routes import ChildRouting
from ..structures.base import Target
from ..structures.experts import ExpertAtoms
from ..structures.routers import Routing
from ..structures.structure import Structure
from ..structures.units import Grouping
from ..support.errors import PruningError
from .compact import Compact
from .stored import update_stored_shapes

#: These rank their choices, and take their number from `top_k` at each call.
_ROUTERS = ("GraniteMoeTopKRouter", "LagunaTopKRouter", "Qwen3MoeTopKRouter")


class ChildRouted(Compact):
    follows_routing = False
    needs_scores = True

    def __init__(self, requested_layout: str) -> None:
        self.requested_layout = requested_layout

    def check_structure(self, structure: Structure) -> None:
        if (structure.name, self.requested_layout) != (ExpertAtoms.kind, self.name):
            raise PruningError('routing="child" needs structure="unit" and layout="compact".')

    def check_model(self, model: nn.Module, targets: Sequence[Target]) -> None:
        super().check_model(model, targets)
        for target in targets:
            check_reroutable(model, target)

    def commit(self, model: nn.Module, targets: Sequence[Target], plan: Plan, grouping: Grouping) -> None:
        for target in targets:
            experts = check_reroutable(model, target)
            full_width = experts.widths[0]
            experts.compact(model, plan.keep[target.name], plan.scores[target.name])
            route_to_children(model, experts, min(experts.group_size(grouping), full_width), full_width)
        update_stored_shapes(model)


def router_of(model: nn.Module, experts_name: str) -> nn.Module | None:
    return next((module for module in Routing(model, experts_name).modules if type(module).__name__ in _ROUTERS), None)


def check_reroutable(model: nn.Module, target: Target) -> ExpertAtoms:
    if not isinstance(target, ExpertAtoms) or router_of(model, target.name) is None:
        raise PruningError(
            f'routing="child" exists for the experts of GraniteMoe, Laguna and Qwen3-MoE, not for {target.name}.'
        )
    if target.is_compact:
        raise PruningError(f'routing="child" needs stock experts, and {target.name} is compact already.')
    return target


def route_to_children(model: nn.Module, experts: ExpertAtoms, group_size: int, full_width: int) -> None:
    """Turn on child routing for compact experts whose atoms are stored best first."""
    router = vars(router_of(model, experts.name))
    routing = ChildRouting(router["top_k"], group_size, full_width, router.get("norm_topk_prob", True))
    experts.module.child_routing, router["top_k"] = routing, routing.candidates(experts.widths)
