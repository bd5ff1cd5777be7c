"""From a model, some structures and the user's patterns to the list of targets."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import nn

from ..support.errors import PruningError, suggest
from . import layers
from .base import Candidate, Target
from .parts import lineage, shared_parameters
from .structure import Structure

#: Names that modules end with, or one regular expression for the whole name.
Patterns = str | Sequence[str] | None


def find_targets(
    model: nn.Module,
    structures: Sequence[Structure],
    target_modules: Patterns,
    exclude_modules: Patterns,
    refuse: Callable[[Mapping[Candidate, str]], None],
) -> list[Target]:
    """Return what is to be pruned. `refuse` gets each chosen part that cannot be, with the reason."""
    if getattr(model, "is_quantized", False):
        raise PruningError(
            "The model is quantized. Prune the plain model, then quantize it. FP8 and MXFP4 checkpoints load as plain "
            "ones with dequantize=True in their quantization config."
        )
    found = [candidate for structure in structures for candidate in structure.find(model)]
    chosen = _named(model, found, target_modules)
    for hits in _matches(found, exclude_modules, "exclude_modules", model):
        chosen = [part for candidate in chosen if candidate not in hits for part in _without(candidate, set(hits))]
    shared = shared_parameters(model)
    problems = {candidate: problem for candidate in chosen if (problem := _problem(candidate, shared))}
    refuse(problems)
    targets = [candidate for candidate in chosen if isinstance(candidate, Target) and candidate not in problems]
    if not any(target.size for target in targets):
        reason = next((f" {c.name}, for one, cannot be pruned: {c.refusal}." for c in found if c.refusal), "")
        names = " or ".join(repr(structure.name) for structure in structures)
        raise PruningError(f"Nothing in this model is left to prune with structure={names}.{reason}")
    _check_other_weights(model, targets)
    return targets


def _named(model: nn.Module, found: Sequence[Candidate], target_modules: Patterns) -> list[Candidate]:
    """Those that the patterns name or, failing that, the default ones inside the modules that they name."""
    if target_modules is None:
        return [candidate for candidate in found if candidate.default]
    chosen: set[Candidate] = set()
    for hits in _matches(found, target_modules, "target_modules", model):
        directly = [candidate for candidate, is_direct in hits.items() if is_direct]
        chosen.update(directly or [candidate for candidate in hits if candidate.default] or hits)
    covered = {member for candidate in chosen for member in candidate.members}
    return [candidate for candidate in found if candidate in chosen and candidate not in covered]


def _without(candidate: Candidate, excluded: set[Candidate]) -> Sequence[Candidate]:
    """The candidate or, if only some of a list of experts are excluded, the others."""
    if excluded.intersection(candidate.members):
        return [member for member in candidate.members if member not in excluded]
    return [candidate]


def _matches(
    found: Sequence[Candidate], patterns: Patterns, setting: str, model: nn.Module
) -> Iterator[dict[Candidate, bool]]:
    """For each pattern: the candidates that it names (True) and those inside a module that it names (False)."""
    for pattern in [patterns] if isinstance(patterns, str) else patterns or []:
        matches = re.compile(pattern if isinstance(patterns, str) else rf"(.*\.)?{re.escape(pattern)}").fullmatch
        hits = {
            candidate: any(map(matches, candidate.modules))
            for candidate in found
            if any(matches(name) for module in candidate.modules for name in lineage(module))
        }
        if not hits and (setting == "target_modules" or not any(matches(name) for name, _ in layers.walk(model))):
            known = {name.split(".", depth)[-1] for c in found for name in c.modules for depth in range(8)}
            hint = " A string is a regular expression for the whole name." if isinstance(patterns, str) else ""
            raise PruningError(
                f"{setting}: {pattern!r} matches nothing that can be pruned.{suggest(pattern, known)}{hint}"
            )
        yield hits


def _problem(candidate: Candidate, shared: set[int]) -> str | None:
    if candidate.refusal or not isinstance(candidate, Target):
        return candidate.refusal
    for slot in candidate.slots():
        if problem := layers.unusable(slot.module, slot.attribute):
            return problem
        if id(slot.tensor) in shared:
            return f"its {slot.attribute} is tied to another module's"
    return candidate.why_final()


def _check_other_weights(model: nn.Module, targets: Sequence[Target]) -> None:
    """A NaN outside the targets would spoil a whole calibration, and the pruned model, too."""
    checked = {id(slot.tensor) for target in targets for slot in target.slots()}
    for name, tensor in model.named_parameters():
        is_plain = type(tensor) is nn.Parameter and tensor.is_floating_point() and tensor.itemsize > 1
        has_values = is_plain and not tensor.is_meta and tensor.numel() > 0
        if has_values and id(tensor) not in checked and tensor.detach().amax().isnan():
            raise PruningError(f"The weight {name} holds NaN.")
