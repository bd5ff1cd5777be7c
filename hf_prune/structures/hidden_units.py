"""The structure "unit": the atoms of routed experts or, failing those, the units of MLPs, or else traced filters."""

import collections
from collections.abc import Mapping, Sequence

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..record.history import Record
from ..runtime.undo import own_config
from ..support.errors import PruningError
from . import layers, stock_config
from .base import Candidate
from .chains import find_chains
from .mlps import find_mlps
from .parts import is_spared
from .routed import routed_layers, unknown_layers
from .structure import STRUCTURES, Cut, Structure, register_structure
from .units import UnitTarget


@register_structure
class HiddenUnits(Structure):
    name = "unit"
    has_groups = True
    in_default_mix = True

    def find(self, model: nn.Module) -> Sequence[Candidate]:
        modules = dict(layers.walk(model))
        mlps = list(find_mlps(modules))
        routed = routed_layers(model, mlps)
        unknown = list(unknown_layers(modules, routed))
        mlps = [mlp for mlp in mlps if not any(mlp.name == block.name for block in unknown)]
        for mlp in mlps:
            mlp.default = not routed and not is_spared(model, mlp.name, modules)
        return [*([*routed, *mlps] or find_chains("", model)), *unknown]

    def notes(self, model: nn.Module) -> list[str]:
        names = collections.defaultdict(list)
        for candidate in self.find(model):
            if candidate.refusal and not candidate.default:
                names[candidate.refusal].append(candidate.name)
        return [f"Left whole, because {reason}: {', '.join(group)}." for reason, group in names.items()]

    def cut(self, model: nn.Module, keeps: Mapping[UnitTarget, Tensor], stock_only: bool) -> Cut:
        """An expert that keeps no atom goes whole, first."""
        emptied, keeps = {}, dict(keeps)
        for target, keep in keeps.items():
            if stock_only and (whole := target.whole_experts(model)):
                by_expert = keep.view(whole.size, -1)
                if not (stays := by_expert.any(1)).all():
                    emptied[whole], keeps[target] = stays, by_expert[stays].flatten()
        if emptied:
            STRUCTURES["expert"].cut(model, emptied, stock_only)
        is_done = emptied and all(keep.all() for keep in keeps.values())
        return Cut() if is_done else super().cut(model, keeps, stock_only)

    def restore(self, model: nn.Module, targets: Sequence[UnitTarget], record: Record) -> None:
        widths = {}
        for target in targets:
            experts, units = record.original_experts(target.name, target.widths)
            widths[target] = units // experts
        stock_model = self._restore_config(model, widths) if isinstance(model, PreTrainedModel) else None
        for target, width in widths.items():
            target.widen(model, width, stock_model)

    def _restore_config(self, model: PreTrainedModel, widths: Mapping[UnitTarget, int]) -> nn.Module:
        """Put the original widths back where pruning wrote smaller ones, and return a model of that config."""
        changes = None
        if (twin := stock_config.meta_model(model, {})) is not None:
            twins = {target.name: target for target in self.find(twin) if isinstance(target, UnitTarget)}
            changes = self.config_changes(twin, {twins[target.name]: width for target, width in widths.items()})
        if changes is None:
            raise PruningError(f"The config of {type(model).__name__} cannot describe the original widths.")
        own_config(model)
        stock_config.reconfigure(model, changes)
        return stock_config.build_on_meta(model, model.config)
