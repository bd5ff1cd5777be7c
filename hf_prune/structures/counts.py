"""Removing whole experts, and with them their part of every router, bias and norm.

What follows from the number of experts is found by doubling that number in a model with no storage.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime.stock import is_stock
from ..support.errors import PruningError
from . import layers, stock_config
from .routers import Routing, block_name

_WAY_OUT = 'exclude_modules can spare it, and structure="unit" leaves routers alone'


@dataclass
class _Coupling:
    """What changes with the number of experts in one layer."""

    path: stock_config.Path
    #: The number of experts that the config gives.
    count: int
    #: For each tensor, the dimension that runs over the experts. Entries for other things come after theirs.
    dims: dict[str, int]
    #: For each module's whole-number attribute, its values with `count` and with twice as many.
    counters: dict[tuple[str, str], tuple[int, int]]


class ExpertCounts:
    """Cuts experts from the named layers. The constructor refuses layers whose experts cannot be removed."""

    def __init__(self, model: PreTrainedModel, names: Sequence[str]) -> None:
        self.model = model
        self.couplings: dict[str, _Coupling] = {}
        base = stock_config.meta_model(model, {}) if isinstance(model, PreTrainedModel) else None
        if base is None:
            raise PruningError('Whole experts can go only from a model that its config builds. Use structure="unit".')
        for name in names:
            if not is_stock(model.get_submodule(name)):
                raise PruningError(f"{name} is compact. Remove whole experts first, and atoms after them.")
            count = len(base.get_submodule(name).down_proj)
            for path in sorted(stock_config.paths(model.config, count), key=lambda path: "expert" not in str(path)):
                if name not in self.couplings and (trial := stock_config.meta_model(model, {path: 2 * count})):
                    self.couplings |= _compare(base, trial, path, count)
            if problem := self._problem(name):
                raise PruningError(f"Cannot remove whole experts from {name}: {problem}. {_WAY_OUT}.")

    def _problem(self, name: str) -> str | None:
        if name not in self.couplings:
            return "no key of the config sets their number and nothing else"
        has_router = any(not tensor.startswith(f"{name}.") for tensor in self.couplings[name].dims)
        if not (has_router and Routing(self.model, name).top_k):
            return "their router was not found beside them"
        if any(not t.is_floating_point() and t.ndim > 1 for t in self.model.get_submodule(block_name(name)).buffers()):
            return "a fixed table routes tokens to them"
        return None

    def config_changes(self, counts: Mapping[str, int]) -> stock_config.ConfigChanges | None:
        """The config changes that give the named layers these counts and leave the others theirs, if there are any."""
        changes: stock_config.ConfigChanges = {}
        for name, coupling in self.couplings.items():
            count = counts.get(name, coupling.count)
            is_as_configured = self.model.get_submodule(name).num_experts == coupling.count
            if not is_as_configured or changes.setdefault(coupling.path, count) != count:
                return None
        return changes

    def cut(self, name: str, keep: Tensor) -> None:
        """Keep these experts of one layer. The model's config stays as it is."""
        coupling, count = self.couplings[name], int(keep.sum())
        for key, dim in coupling.dims.items():
            owner, _, attribute = key.rpartition(".")
            module = self.model.get_submodule(owner)
            tensor = getattr(module, attribute).detach()
            kept = torch.cat([keep.nonzero()[:, 0].cpu(), torch.arange(len(keep), tensor.shape[dim], device="cpu")])
            layers.replace_tensors(module, {attribute: tensor.index_select(dim, kept.to(tensor.device))})
        for (owner, attribute), (once, twice) in coupling.counters.items():
            value = once + (twice - once) * (count - coupling.count) // coupling.count
            setattr(self.model.get_submodule(owner), attribute, value)

    def detach_configs(self, name: str) -> None:
        """Where layers differ, give a router that reads the count from its config a config of its own."""
        key, experts = self.couplings[name].path[-1], self.model.get_submodule(name)
        for owner in {owner for owner, _ in self.couplings[name].counters} - {name}:
            module = self.model.get_submodule(owner)
            if isinstance(key, str) and "config" in vars(module):
                module.config = copy.copy(module.config)
                setattr(module.config, key, experts.num_experts)


def _compare(base: nn.Module, trial: nn.Module, path: stock_config.Path, count: int) -> dict[str, _Coupling]:
    """The couplings of the layers that `path` sizes. None, if it changes anything but their blocks' experts."""
    before, after = _tensor_shapes(base), _tensor_shapes(trial)
    if before.keys() != after.keys():
        return {}
    growth = {key: [new - old for old, new in zip(before[key], after[key], strict=True)] for key in before}
    dims = {key: steps.index(count) if count in steps else None for key, steps in growth.items() if any(steps)}
    counters, couplings = stock_config.changed_counters(base, trial), {}
    for name, module in base.named_modules():
        if is_stock(module) and dims.get(f"{name}.down_proj") == 0:
            block = f"{block_name(name)}."
            own = {key: dim for key, dim in dims.items() if key.startswith(block) and dim is not None}
            within = {key: values for key, values in counters.items() if f"{key[0]}.".startswith(block)}
            couplings[name] = _Coupling(path, count, own, within)
    explained = {key for coupling in couplings.values() for key in coupling.dims}
    return couplings if explained == dims.keys() else {}


def _tensor_shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in (*model.named_parameters(), *model.named_buffers())}
