"""The forms that scorers' metrics take, each with its interval."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..intervals import Interval, bootstrap, mean_change, share_interval
from ..results import AGREEMENT, Metric


def score(name: str, before: float, after: float, interval: Interval | None, examples: str) -> Metric:
    """A score against labels, of which more is better. The baseline names its data."""
    return Metric(
        dataset="",
        name=name,
        before=float(before),
        after=float(after),
        interval=interval,
        examples=examples,
        higher_is_better=True,
        kind="score",
    )


def as_agreement(metric: Metric) -> Metric:
    """Mark a score whose labels are the unpruned model's own predictions."""
    return dataclasses.replace(metric, kind=AGREEMENT)


def share_the_same(name: str, is_same: Sequence[bool], examples: str) -> Metric:
    count = int(sum(is_same))
    low, high = share_interval(count, len(is_same))
    return as_agreement(score(name, 1, count / len(is_same), (low - 1, high - 1), examples))


def mean_score(name: str, before: Sequence[float], after: Sequence[float], examples: str) -> Metric:
    old, new = np.array(before, dtype=float), np.array(after, dtype=float)
    return score(name, old.mean(), new.mean(), mean_change(old, new), examples)


def mean_agreement(name: str, values: Sequence[float], examples: str) -> Metric:
    """For a figure of each example that is 1 where the two models agree."""
    return as_agreement(mean_score(name, [1] * len(values), values, examples))


def resampled(
    name: str, figure: Callable[[np.ndarray], float], before: np.ndarray, after: np.ndarray, examples: str
) -> Metric:
    """For a figure of a whole table with a row for each example, by a paired bootstrap. An undefined one is 0."""
    interval = bootstrap(lambda rows: figure(after[rows]) - figure(before[rows]), len(before))
    old, new = (value if math.isfinite(value := figure(table)) else 0 for table in (before, after))
    return score(name, old, new, interval, examples)


def ratio_score(name: str, before: Sequence[Sequence[int]], after: Sequence[Sequence[int]], examples: str) -> Metric:
    """Each example has two counts. The figure is the sum of the first over that of the second."""

    def ratio(counts: np.ndarray) -> float:
        part, whole = counts.sum(0)
        return part / whole if whole else math.nan

    return resampled(name, ratio, np.array(before), np.array(after), examples)


def rank_correlation(name: str, true: np.ndarray, before: np.ndarray, after: np.ndarray, examples: str) -> Metric:
    from scipy.stats import spearmanr

    def correlation(pairs: np.ndarray) -> float:
        return float(spearmanr(pairs[:, 0], pairs[:, 1]).statistic) if np.ptp(pairs, axis=0).all() else math.nan

    return resampled(name, correlation, np.stack([true, before], 1), np.stack([true, after], 1), examples)
