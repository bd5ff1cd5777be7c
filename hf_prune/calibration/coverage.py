"""What to do about experts and layers that the calibration data hardly reached."""

import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..record.history import JsonObject
from ..structures.base import Target, TargetSums
from ..support.errors import CoverageWarning

FEW_TOKENS = 32
_QUANTILES = 256


def tokens_by_part(target: Target, sums: TargetSums) -> list[int]:
    """How many tokens reached each expert of the target. They are counted for each expert, or for each unit."""
    tokens, sizes = sums["tokens"], target.part_sizes
    return tokens.tolist() if len(tokens) == len(sizes) else [int(part[0]) for part in tokens.split(sizes)]


def unseen_inputs_note(model: nn.Module, data: JsonObject) -> str | None:
    """What the report must say, if the model also reads images or sound and the data held text alone."""
    towers = getattr(getattr(model, "config", None), "sub_configs", {})
    has_others = any(kind in name for name in towers for kind in ("vision", "visual", "audio", "image", "video"))
    if has_others and data.get("tokens") and not data.get("other_inputs"):
        return (
            "Only text was seen in calibration, so the harm on this model's other inputs is unknown. Experts that "
            "got no token were the last to go."
        )
    return None


def warn_of_poor_coverage(tokens: Mapping[str, Sequence[int]]) -> None:
    counts = [(count, name) for name, per_expert in tokens.items() for count in per_expert]
    rare = sorted(pair for pair in counts if pair[0] < FEW_TOKENS)
    if rare:
        unseen = sum(count == 0 for count, _ in rare)
        none = f" {unseen} got none, so their weights' sizes rank them." if unseen else ""
        warnings.warn(
            f"Calibration coverage is thin: {len(rare)} of {len(counts)} experts or layers got fewer than {FEW_TOKENS} "
            f"tokens, for one in {rare[0][1]}.{none} More, and more varied, data gives a better model.",
            CoverageWarning,
            stacklevel=2,
        )


def stand_in_scores(scored: Iterable[tuple[Target, Tensor, Sequence[int]]], go_last: bool) -> Tensor:
    """The quantiles of the scores to give an expert that got no token: a typical expert's, or above all others."""
    profiles, highest = [], 0.0
    for target, scores, tokens in scored:
        profiles.append(_seen_profile(target, scores, tokens))
        highest = max(highest, float(scores.max()))
    return torch.linspace(2, 3, _QUANTILES) * highest if go_last else torch.stack(profiles).mean(0)


def _seen_profile(target: Target, scores: Tensor, tokens: Sequence[int]) -> Tensor:
    """Quantiles of the scores, averaged over those of the target's experts that got a token."""
    seen = [part for part, count in zip(scores.flatten().split(target.part_sizes), tokens, strict=True) if count]
    samples = [part[:: len(part) // 65536 | 1].float().sort().values for part in seen]
    return torch.stack([_resampled(sample.cpu(), _QUANTILES) for sample in samples]).mean(0)


def fill_unseen(target: Target, scores: Tensor, tokens: Sequence[int], stand_in: Tensor) -> Tensor:
    """Score each expert that got no token by `stand_in` or like its layer's others, whichever is higher.

    Within the expert, the smallest weights get the lowest scores.
    """
    if all(tokens):
        return scores
    profile = torch.maximum(stand_in, _seen_profile(target, scores, tokens))
    experts = list(scores.float().flatten().split(target.part_sizes))
    for index, norms in enumerate(target.output_norms().flatten().split(target.part_sizes)):
        if not tokens[index]:
            ranks = norms.argsort(stable=True).argsort().cpu()
            experts[index] = _resampled(profile, len(norms))[ranks].to(scores.device)
    return torch.cat(experts).view(scores.shape)


def _resampled(ordered: Tensor, count: int) -> Tensor:
    if count == 1:
        return ordered.mean()[None]
    return nn.functional.interpolate(ordered[None, None], count, mode="linear", align_corners=True).flatten()
