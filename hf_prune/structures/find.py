"""From a model and a config to the list of targets."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..config import PruningConfig
from ..support.errors import PruningError, suggest
from . import layers
from .base import Target
from .candidates import candidates, lineage, shared_parameters


def find_targets(model: nn.Module, config: PruningConfig) -> list[Any]:
    """Return what the config asks to prune, or refuse it."""
    if getattr(model, "is_quantized", False):
        raise PruningError(
            "The model is quantized. Prune the plain model, then quantize it. FP8 and MXFP4 checkpoints load as plain "
            "ones with dequantize=True in their quantization config."
        )
    found = candidates(model, config.structure if config.is_structured else "weight")
    targets = [target for target in found if target.default]
    if config.target_modules is not None:
        chosen: set[Target] = set()
        for hits in _matches(found, config.target_modules, "target_modules", model):
            named = [target for target, directly in hits if directly]
            within = [target for target, _ in hits]
            chosen.update(named or [target for target in within if target.default] or within)
        covered = {member for target in chosen for member in getattr(target, "members", ())}
        targets = [target for target in found if target in chosen - covered]
    for hits in _matches(found, config.exclude_modules, "exclude_modules", model):
        excluded = {target for target, _ in hits}
        targets = [part for target in targets if target not in excluded for part in _without(target, excluded)]
    if not targets:
        reason = next((f" {t.name}, for one, cannot be pruned: {t.refusal}." for t in found if t.refusal), "")
        raise PruningError(f"Nothing in this model is left to prune with structure={config.structure!r}.{reason}")
    shared = shared_parameters(model)
    for target in targets:
        if problem := _problem(target, config, shared):
            raise PruningError(f"Cannot prune {target.name}: {problem}. exclude_modules can spare it.")
    _check_other_weights(model, targets)
    return targets


def _check_other_weights(model: nn.Module, targets: Sequence[Target]) -> None:
    """A NaN outside the targets would spoil a whole calibration, and the pruned model, too."""
    checked = {id(slot.tensor) for target in targets for slot in target.slots()}
    for name, tensor in model.named_parameters():
        is_readable = type(tensor) is nn.Parameter and tensor.is_floating_point() and not tensor.is_meta
        if (
            id(tensor) not in checked
            and is_readable
            and tensor.numel()
            and tensor.itemsize > 1
            and tensor.detach().amax().isnan()
        ):
            raise PruningError(f"The weight {name} holds NaN.")


def _without(target: Target, excluded: set[Target]) -> list[Any]:
    """The target or, if only some of a list of experts are excluded, the others."""
    members = getattr(target, "members", [])
    return [member for member in members if member not in excluded] if excluded.intersection(members) else [target]


def passed_over(model: nn.Module, config: PruningConfig) -> list[str]:
    """A note that names the traced layers whose units the defaults left alone, and why."""
    reasons = collections.defaultdict(list)
    for target in candidates(model, "unit") if config.target_modules is None else []:
        if target.refusal and not target.default:
            reasons[target.refusal].append(target.name)
    return [f"Left whole, because {reason}: {', '.join(names)}." for reason, names in reasons.items()]


def _matches(
    targets: Sequence[Target], patterns: str | Sequence[str] | None, setting: str, model: nn.Module
) -> Iterator[list[tuple[Target, bool]]]:
    """For each pattern: the targets that it names (True) and those inside a module that it names (False)."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns or []:
        matches = re.compile(pattern if isinstance(patterns, str) else rf"(.*\.)?{re.escape(pattern)}").fullmatch
        hits = [
            (target, any(map(matches, target.modules)))
            for target in targets
            if any(matches(name) for module in target.modules for name in lineage(module))
        ]
        names = [name for name, _ in layers.walk(model)]
        if not hits and (setting == "target_modules" or not any(map(matches, names))):
            known = {name.split(".", depth)[-1] for t in targets for name in t.modules for depth in range(8)}
            hint = " A string is a regular expression for the whole name." if isinstance(patterns, str) else ""
            raise PruningError(
                f"{setting}: {pattern!r} matches nothing that can be pruned.{suggest(pattern, known)}{hint}"
            )
        yield hits


def _problem(target: Target, config: PruningConfig, shared: set[int]) -> str | None:
    if target.refusal:
        return target.refusal
    if getattr(getattr(target, "module", None), "child_routing", None):
        return "it has child routing, which depends on the order of its atoms. Start from the original model"
    for slot in target.slots():
        if problem := layers.unusable(slot.module, slot.attribute):
            return problem
        if id(slot.tensor) in shared:
            return f"its {slot.attribute} is tied to another module's"
    if config.pattern and target.shape[-1] % config.pattern[1]:
        return f"{config.structure} needs a multiple of {config.pattern[1]} inputs, and it has {target.shape[-1]}"
    return None
