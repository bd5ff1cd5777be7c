"""What every layout answers."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import nn
from transformers import PreTrainedModel

from ..allocation.plan import Plan
from ..structures.base import Target
from ..structures.structure import STRUCTURES, Structure, by_structure
from ..structures.units import Grouping, UnitTarget
from ..support import internals
from ..support.errors import PruningError
from .stored import update_stored_shapes


class Layout:
    """What it allows, and how it commits a plan. By default it cuts what can be cut, and zeroes the rest."""

    name: ClassVar[str]
    #: Whether it takes items out of their tensors, where the structure can.
    removes_items: ClassVar[bool] = True
    #: Whether all layers must keep one shape, which the stock config describes.
    one_shape: ClassVar[bool] = False
    #: Whether an expert's share of the work follows from its own width and the tokens that it got in calibration.
    follows_routing: ClassVar[bool] = False
    #: Whether its plans must hold the scores.
    needs_scores: ClassVar[bool] = False

    def cuts(self, target: Target) -> bool:
        """Whether the target gets new tensors. If not, its tensors are zeroed in place."""
        return self.removes_items and STRUCTURES[target.kind].changes_shapes

    def check_structure(self, structure: Structure) -> None:
        """Refuse a structure that this layout can never hold."""

    def check_model(self, model: nn.Module, targets: Sequence[Target]) -> None:
        """Refuse a model that cannot have this layout."""
        if any(map(self.cuts, targets)):
            check_is_whole_model(model)

    def check_widths(self, model: nn.Module, targets: Sequence[Target], widths: Mapping[UnitTarget, int]) -> None:
        """Refuse a cut that cannot be made. `widths` is empty if the scores will decide them."""
        for structure, group in by_structure(self._to_cut(targets)).items():
            structure.check_cut(model, group, {target: widths[target] for target in group if widths})

    def commit(self, model: nn.Module, targets: Sequence[Target], plan: Plan, grouping: Grouping) -> None:
        """Change the tensors, and note in the config what a checkpoint will need."""
        for target in targets:
            if not self.cuts(target):
                target.mask(plan.keep[target.name])
        emptied = {t.covers for t in self._to_cut(targets) if not plan.keep[t.name].any()}
        to_cut = sorted(self._to_cut(targets), key=lambda target: target.covers is not None)  # whole sublayers last
        for structure, group in by_structure([target for target in to_cut if target.name not in emptied]).items():
            keeps = {target: plan.keep[target.name] for target in group}
            if not all(keep.all() for keep in keeps.values()):
                update_stored_shapes(model, structure.cut(model, keeps, self.one_shape))

    def notes(self, changes_shapes: bool, has_bitmasks: bool) -> list[str]:
        """What the report should say about the bytes that are saved."""
        if changes_shapes and self.removes_items:
            return []
        return [f'The {self.name} layout stores its zeros and saves nothing. layout="compact" saves bytes.']

    def notes_on(self, targets: Sequence[Target], plan: Plan) -> list[str]:
        """What the report should say about the widths of a plan that is about to be committed."""
        return []

    def _to_cut(self, targets: Sequence[Target]) -> list[UnitTarget]:
        return [target for target in targets if self.cuts(target) and isinstance(target, UnitTarget)]


def check_is_whole_model(model: nn.Module) -> None:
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
