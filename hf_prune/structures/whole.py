"""The structure "expert": whole experts of fused layers."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from ..record.history import Record
from ..support.errors import PruningError
from ..support.formats import EXPERT_COUNTS_FORMAT
from . import layers
from .base import Candidate
from .counts import ExpertCounts
from .routed import routed_layers, unknown_layers
from .stock_config import ConfigChanges, reconfigure
from .structure import Cut, Structure, register_structure
from .units import UnitTarget

_LISTED = 'experts in a list can lose units only, with structure="unit"'


@register_structure
class Experts(Structure):
    name = "expert"
    removes_experts = True
    format_version = EXPERT_COUNTS_FORMAT
    mask_refusal = 'Routers would go on sending tokens to experts of zeros, so whole experts cannot be "masked".'

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        routed = routed_layers(model)
        wholes = [
            layer.whole_experts(model) or Candidate(layer.name, [layer.name], refusal=_LISTED) for layer in routed
        ]
        return [*wholes, *unknown_layers(dict(layers.walk(model)), routed)]

    def check_cut(self, model: nn.Module, targets: Sequence[UnitTarget], widths: Mapping[UnitTarget, int]) -> None:
        counts = ExpertCounts(model, [target.modules[0] for target in targets])
        has_balancing_loss = getattr(counts.model.config.get_text_config(), "output_router_logits", False)
        if has_balancing_loss and (not widths or counts.config_changes(_by_layer(widths)) is None):
            raise PruningError(
                "The load-balancing loss needs one number of experts in all layers. Prune them all with "
                'scope="layer", or turn output_router_logits off.'
            )

    def config_changes(self, model: nn.Module, widths: Mapping[UnitTarget, int]) -> ConfigChanges | None:
        return ExpertCounts(model, list(_by_layer(widths))).config_changes(_by_layer(widths))

    def cut(self, model: nn.Module, keeps: Mapping[UnitTarget, Tensor], stock_only: bool) -> Cut:
        kept = _by_layer({target: int(keep.sum()) for target, keep in keeps.items()})
        counts = ExpertCounts(model, list(kept))
        changes = counts.config_changes(kept)
        for name, keep in zip(kept, keeps.values(), strict=True):
            counts.cut(name, keep)
        if changes is not None:
            reconfigure(model, changes)
            return Cut()
        for name in kept:
            counts.detach_configs(name)
        return Cut(recounted=[model.get_submodule(name) for name in kept])

    def restore(self, model: nn.Module, targets: Sequence[UnitTarget], record: Record) -> None:
        """Removed experts stay away, for a router would send tokens to experts of zeros."""


def _by_layer(counts: Mapping[UnitTarget, int]) -> dict[str, int]:
    return {target.modules[0]: count for target, count in counts.items()}
