"""95% confidence intervals for the change between two models, on the same examples."""

import math
from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]
#: A figure, from the positions of the examples to compute it on.
Statistic = Callable[[np.ndarray], float]
_GROUPS = 200
#: A bootstrap draws about this many examples in all, in a number of resamples within these bounds.
_DRAWS, _FEWEST_RESAMPLES, _MOST_RESAMPLES = 10_000_000, 200, 1000


def jackknife(statistic: Statistic, count: int, groups: int = _GROUPS) -> Interval | None:
    """Leave out each example in turn, or each of some random groups. For a mean this is Student's interval."""
    from scipy.special import stdtrit

    groups = min(groups, count)
    if groups < 2:
        return None
    group_of = np.random.default_rng(0).permutation(count) % groups
    values = np.array([statistic(np.flatnonzero(group_of != group)) for group in range(groups)])
    margin = float(stdtrit(groups - 1, 0.975) * math.sqrt((groups - 1) * values.var()))
    centre = float(statistic(np.arange(count)))
    return (centre - margin, centre + margin) if math.isfinite(centre + margin) else None


def bootstrap(statistic: Statistic, count: int) -> Interval | None:
    """The percentile interval, over resamples of the examples. Those on which the figure is undefined are left out."""
    if count < 2:
        return None
    generator, resamples = np.random.default_rng(0), min(max(_DRAWS // count, _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    values = [statistic(generator.integers(count, size=count)) for _ in range(resamples)]
    if not (defined := list(filter(math.isfinite, values))):
        return None
    low, high = np.percentile(defined, [2.5, 97.5])
    return float(low), float(high)


def share_interval(count: int, total: int) -> Interval:
    """Wilson's interval, for the share itself."""
    from scipy.stats import binomtest

    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_change(before: np.ndarray, after: np.ndarray, weights: np.ndarray | None = None) -> Interval | None:
    change = after - before
    return jackknife(
        lambda kept: np.average(change[kept], weights=None if weights is None else weights[kept]), len(change)
    )


def share_change(before: np.ndarray, after: np.ndarray) -> Interval:
    """For right-or-wrong scores, by Agresti and Min's adjustment: it stays open when no answer has changed."""
    count = len(before) + 2
    gained, lost = np.sum(after > before) + 0.5, np.sum(after < before) + 0.5
    centre = float(gained - lost) / count
    margin = 1.959964 * math.sqrt(gained + lost - count * centre**2) / count
    return max(centre - margin, -1), min(centre + margin, 1)
