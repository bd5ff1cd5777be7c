"""The masked layout: the original shapes, with zeros for what was removed."""

from torch import nn

from ..record.history import Record, write_record
from ..structures.structure import Structure, by_structure, recorded_targets
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .base import Layout
from .stored import check_not_quantized, clear_stored_shapes, stored_shapes


class Masked(Layout):
    name = "masked"
    removes_items = False

    def check_structure(self, structure: Structure) -> None:
        if structure.mask_refusal:
            raise PruningError(f'{structure.mask_refusal} layout="portable" loads in stock transformers too.')


def make_masked(model: nn.Module, record: Record) -> None:
    """Give a model of any layout its original shapes, with zeros where units were."""
    check_not_quantized(model, "Restoring the shapes")
    stored = stored_shapes(model)
    if stored and stored.child_routing:
        raise PruningError("Stock experts cannot do child routing. Prune the original model with the native routing.")
    if stored and stored.expert_counts:
        raise PruningError(
            "These layers kept different numbers of experts, and a router would send tokens to experts of zeros. "
            'Prune the original model with layout="portable".'
        )
    is_maskable = not any(s.mask_refusal for s in by_structure(recorded_targets(model, len(record.configs) - 1)))
    units = [target for target in recorded_targets(model) if isinstance(target, UnitTarget)]
    for structure, targets in by_structure(units).items():
        structure.restore(model, targets, record)
    clear_stored_shapes(model)
    for history in record.targets.values():
        history.active_share = None
    if is_maskable:
        record.configs[-1]["layout"] = Masked.name
    write_record(model, record)
