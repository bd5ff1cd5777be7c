"""Describing smaller layers with the model's own config, so that stock transformers loads them."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .base import Slot

#: The way to a value from the top config: names of sub-configs, a key and, in a list, an index.
Path = tuple[str | int, ...]
ConfigChanges = dict[Path, int]
Shapes = dict[str, list[int]]
#: Keys that may be None, for a width that follows from the hidden size.
_DERIVED_WIDTHS = ("n_inner", "intermediate_size")


def config_changes_for(
    model: nn.Module, sizes: Iterable[tuple[Slot, int, int]], values: Iterable[tuple[int, int]], keys: str = ".*"
) -> ConfigChanges | None:
    """Return the config changes that give each tensor's dimension its size and change nothing else, if there are any.

    `values` are the old and new values to look for, under the names that `keys` matches. Which key sizes which layer
    is found by trying it on a model with no storage.
    """
    if not isinstance(model, PreTrainedModel):
        return None
    before = _shapes(model)
    wanted = copy.deepcopy(before)
    names = {module: name for name, module in model.named_modules()}
    for slot, dim, size in sizes:
        wanted[f"{names[slot.module]}.{slot.attribute}"][dim] = size
    changes: ConfigChanges = {}
    current = before
    for old, new in dict.fromkeys(values):
        for path in paths(model.config, old):
            key = [step for step in path if isinstance(step, str)][-1]
            if old != new and current != wanted and path not in changes and re.fullmatch(keys, key):
                trial = meta_model(model, {**changes, path: new})
                shapes = None if trial is None else _shapes(trial)
                if shapes is not None and shapes != current and _is_between(before, shapes, wanted):
                    changes[path], current = new, shapes
    return changes if current == wanted and (not changes or _loads_again(model, changes, wanted)) else None


def _loads_again(model: PreTrainedModel, changes: Mapping[Path, int], shapes: Shapes) -> bool:
    """Whether the config still gives these shapes once it is read again, which checks values and derives some anew."""
    changed = copy.deepcopy(model.config)
    _change_config(changed, changes)
    try:
        return _shapes(build_on_meta(model, type(changed).from_dict(changed.to_dict()))) == shapes
    except Exception:  # each family's checks raise what they like
        return False


def reconfigure(model: PreTrainedModel, changes: Mapping[Path, int]) -> None:
    """Change the model's config, and the sizes that its modules copied from it."""
    before, after = meta_model(model, {}), meta_model(model, changes)
    modules = dict(model.named_modules())
    for (name, attribute), (old, new) in changed_counters(before, after).items():
        if name in modules and vars(modules[name]).get(attribute) == old:
            setattr(modules[name], attribute, new)
    _change_config(model.config, changes)


def changed_counters(before: PreTrainedModel, after: PreTrainedModel) -> dict[tuple[str, str], tuple[int, int]]:
    """Both values of each whole-number attribute that differs between the modules of two models."""
    return {
        (name, attribute): (value, vars(other)[attribute])
        for (name, module), other in zip(before.named_modules(), after.modules(), strict=True)
        for attribute, value in vars(module).items()
        if type(value) is int and vars(other).get(attribute, value) != value
    }


def _change_config(config: PreTrainedConfig, changes: Mapping[Path, int]) -> None:
    for path, value in changes.items():
        owner = config
        for step in path[:-1]:
            owner = getattr(owner, str(step))
        if isinstance(path[-1], int):
            owner[path[-1]] = value
        else:
            setattr(owner, path[-1], value)


def paths(config: PreTrainedConfig, width: int) -> Iterator[Path]:
    """Every value of the config that may be what gives a tensor this size."""
    for key, value in vars(config).items():
        if key in config.sub_configs and value is not None:
            yield from ((key, *path) for path in paths(value, width))
        elif isinstance(value, list):
            yield from ((key, index) for index, item in enumerate(value) if item == width)
        elif value == width or (value is None and key in _DERIVED_WIDTHS):
            yield (key,)


def _shapes(model: nn.Module) -> Shapes:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def build_on_meta(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        return type(model)(config)


def meta_model(model: PreTrainedModel, changes: Mapping[Path, int]) -> PreTrainedModel | None:
    """The model that a changed copy of the config builds, with no storage. None if it builds none."""
    try:
        config = copy.deepcopy(model.config)
        _change_config(config, changes)
        return build_on_meta(model, config)
    except Exception:  # the key was another one that happens to hold this value, and the model objects
        return None


def _is_between(before: Shapes, shapes: Shapes, wanted: Shapes) -> bool:
    """Whether every size is either the old or the wanted one."""
    return shapes.keys() == before.keys() and all(
        size in ends for name in before for size, *ends in zip(shapes[name], before[name], wanted[name], strict=True)
    )
