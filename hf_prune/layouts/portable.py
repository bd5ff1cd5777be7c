"""The portable layout: one shape for all layers, which the model's own config describes."""

from collections.abc import Mapping, Sequence

from torch import nn

from ..allocation.plan import Plan
from ..structures.base import Target
from ..structures.structure import by_structure
from ..structures.units import UnitTarget
from ..support.errors import PruningError
from .base import Layout
from .stored import stored_shapes


class Portable(Layout):
    name = "portable"
    one_shape = True

    def check_model(self, model: nn.Module, targets: Sequence[Target]) -> None:
        super().check_model(model, targets)
        if stored_shapes(model) is not None:
            raise PruningError(
                "This model is compact already, so it cannot become portable. Start from the original, or call "
                "restore_shapes first."
            )

    def check_widths(self, model: nn.Module, targets: Sequence[Target], widths: Mapping[UnitTarget, int]) -> None:
        for structure, group in by_structure(list(widths)).items():
            if structure.config_changes(model, {target: widths[target] for target in group}) is None:
                raise undescribable(model)

    def notes_on(self, targets: Sequence[Target], plan: Plan) -> list[str]:
        widths = {w for t in self._to_cut(targets) if t.may_grow_in_gguf(w := t.widest(plan.keep[t.name]))}
        return [
            f"At a width of {width}, llama.cpp's smallest types can take more bytes than for the unpruned model. "
            'quantizer="gguf" avoids that.'
            for width in sorted(widths)
        ]


def undescribable(model: nn.Module) -> PruningError:
    return PruningError(
        f"The config of {type(model).__name__} cannot describe these sizes: it has no key for them, or the key "
        'also sizes layers that are not pruned alike, such as shared experts. Use layout="compact", or prune all '
        "such layers: target_modules can name them."
    )
