"""Bringing what an earlier release saved up to date. Records and configs need only the defaults of their new fields."""

from torch import Tensor

_OF_FORMAT_1 = {"activation", "gradient", "fisher"}


def with_probe_estimates(sums: dict[str, Tensor]) -> dict[str, Tensor]:
    """A unit target's statistics of format 1 have the loss's gradient alone. Estimate the probe's from those."""
    if "kl_fisher" in sums or not sums.keys() >= _OF_FORMAT_1:
        return sums
    gradient = sums["gradient"]  # it grows with the square of the router's weight
    return sums | {
        "kl_fisher": sums["fisher"],
        "kl_gradient": gradient,
        "routed_tokens": gradient,
        "routed_activation": sums["activation"] * gradient / sums["tokens"].clamp(min=1),
    }
