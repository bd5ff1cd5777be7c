"""Bringing what an earlier release saved up to date. Records and configs need only the defaults of their new fields."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

_OF_FORMAT_1 = {"activation", "gradient", "fisher"}


def completed_statistics(
    sums: Mapping[str, Tensor], wanted: Collection[str], energy_harm: Callable[[Mapping[str, Tensor]], Tensor]
) -> dict[str, Tensor]:
    """One target's sums, with estimates of those wanted ones that earlier releases did not take."""
    sums = dict(sums)
    if "harm_scale" in wanted and "harm_scale" not in sums:
        if "kl_fisher" not in sums and sums.keys() >= _OF_FORMAT_1:  # format 1 has the loss's gradient, not the probe's
            gradient = sums["gradient"]  # it grows with the square of the router's weight
            sums |= {"kl_fisher": sums["fisher"], "kl_gradient": gradient, "routed_tokens": gradient}
            sums["routed_activation"] = sums["activation"] * gradient / sums["tokens"].clamp(min=1)
        if "kl_fisher" in sums:  # no layer's harm was measured
            sums["harm_scale"] = torch.ones(1)
            if "elimination" in wanted:
                sums["elimination"] = energy_harm(sums).cpu()
    elif "kl_fisher" in wanted and "kl_fisher" not in sums and "fisher" in sums:
        sums["kl_fisher"] = sums["fisher"]
    if "input_sum" in wanted and "input_sum" not in sums and "covariance" in sums:  # the refit then leaves biases alone
        sums["input_sum"] = torch.zeros(sums["covariance"].shape[:2])
    return sums
