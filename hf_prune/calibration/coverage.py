"""What to do about experts and layers that the calibration data hardly reached."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..structures.base import Target, UnitTarget
from ..support.errors import CoverageWarning

FEW_TOKENS = 32


def expert_tokens(target: Target, statistics: Mapping[str, Tensor]) -> list[int]:
    """How many tokens reached each expert of the target."""
    tokens = statistics["tokens"]
    return [int(part[0]) for part in tokens.split(target.widths)] if isinstance(target, UnitTarget) else tokens.tolist()


def warn_of_poor_coverage(tokens: Mapping[str, Sequence[int]]) -> None:
    counts = [(count, name) for name, per_expert in tokens.items() for count in per_expert]
    rare = sorted(pair for pair in counts if pair[0] < FEW_TOKENS)
    if rare:
        unseen = sum(count == 0 for count, _ in rare)
        none = f" {unseen} got none, and are pruned like a typical one, by weight size." if unseen else ""
        warnings.warn(
            f"Calibration coverage is thin: {len(rare)} of {len(counts)} experts or layers got fewer than {FEW_TOKENS} "
            f"tokens, for one in {rare[0][1]}.{none} More, and more varied, data gives a better model.",
            CoverageWarning,
            stacklevel=2,
        )


def seen_profile(target: Target, scores: Tensor, tokens: Sequence[int]) -> Tensor:
    """Quantiles of the scores, averaged over those of the target's experts that got a token."""
    experts = scores.flatten().split(_expert_sizes(target))
    samples = [
        part[:: len(part) // 65536 | 1].float().sort().values for part, n in zip(experts, tokens, strict=True) if n
    ]
    return torch.stack([_resampled(sample.cpu(), 256) for sample in samples]).mean(0)


def fill_unseen(target: Any, scores: Tensor, tokens: Sequence[int], typical: Tensor) -> Tensor:
    """Score each expert that got no token as the model's `typical` one or its layer's, whichever is higher.

    Within the expert, the smallest weights get the lowest scores.
    """
    if all(tokens):
        return scores
    profile = torch.maximum(typical, seen_profile(target, scores, tokens)) if any(tokens) else typical
    if target.kind == "expert":
        return torch.where(torch.tensor(tokens, device=scores.device) > 0, scores, float(profile.mean()))
    sizes = target.outgoing().float().norm(dim=1) if isinstance(target, UnitTarget) else target.weight.abs().flatten()
    experts = list(scores.float().flatten().split(_expert_sizes(target)))
    for index, size in enumerate(sizes.split(_expert_sizes(target))):
        if not tokens[index]:
            experts[index] = _resampled(profile, len(size))[size.argsort(stable=True).argsort().cpu()].to(scores.device)
    return torch.cat(experts).view(scores.shape)


def _expert_sizes(target: Target) -> list[int]:
    return target.widths if isinstance(target, UnitTarget) else [target.size // target.shape[0]] * target.shape[0]


def _resampled(ordered: Tensor, count: int) -> Tensor:
    return torch.nn.functional.interpolate(ordered[None, None], count, mode="linear", align_corners=True).flatten()
