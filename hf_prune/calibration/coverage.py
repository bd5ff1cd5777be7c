"""What to do about experts and layers that the calibration data hardly reached."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import CoverageWarning
from ..structures.base import Target, UnitTarget
from ..structures.weights import WeightTarget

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
        warnings.warn(
            f"Calibration coverage is poor: {len(rare)} of {len(counts)} experts or layers got fewer than "
            f"{FEW_TOKENS} tokens, for one in {rare[0][1]}, and {unseen} got none. Those with none are pruned like a "
            "typical one, by weight size. More, and more varied, data gives a better model.",
            CoverageWarning,
            stacklevel=2,
        )


def fill_unseen(target: Target, scores: Tensor, tokens: Sequence[int], typical: Tensor) -> Tensor:
    """Give each expert that got no token typical scores, with its smallest weights lowest.

    `typical` holds quantiles of the scores, for a target of which no expert got a token.
    """
    if all(tokens):
        return scores
    if isinstance(target, WeightTarget):
        widths, sizes = [target.size // len(tokens)] * len(tokens), target.weight.abs().flatten()
    else:
        assert isinstance(target, UnitTarget)
        widths, sizes = target.widths, target.outgoing().float().norm(dim=1)
    experts = list(scores.float().flatten().split(widths))
    seen = [quantiles(expert) for expert, count in zip(experts, tokens, strict=True) if count]
    profile = (torch.stack(seen).mean(0) if seen else typical).to(scores.device)
    for index, size in enumerate(sizes.split(widths)):
        if not tokens[index]:
            values = torch.nn.functional.interpolate(profile[None, None], len(size), mode="linear", align_corners=True)
            experts[index] = values.flatten()[size.argsort(stable=True).argsort().to(scores.device)]
    return torch.cat(experts).view(scores.shape)


def quantiles(scores: Tensor, count: int = 256) -> Tensor:
    ordered = scores.flatten()[:: scores.numel() // 65536 | 1].float().sort().values
    return ordered[torch.linspace(0, len(ordered) - 1, count).round().long()].cpu()
