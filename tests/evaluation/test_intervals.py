import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hf_prune.evaluation.intervals import mean_change, share_change


@given(st.integers(2, 60), st.integers(0, 99))
def test_the_interval_of_a_mean_is_the_paired_t_interval(count, seed):
    before, after = np.random.default_rng(seed).normal(size=(2, count))
    assert mean_change(before, after) == pytest.approx(tuple(stats.ttest_rel(after, before).confidence_interval()))


@pytest.mark.parametrize(("count", "lost", "gained"), [(132, 0.15, 0.05), (40, 0.02, 0.0), (1000, 0.05, 0.05)])
def test_the_interval_of_a_share_covers_the_truth(count, lost, gained):
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        change = random.choice([-1, 1, 0], count, p=[lost, gained, 1 - lost - gained])
        low, high = share_change(change == -1, change == 1)
        covered += low <= gained - lost <= high
    assert covered >= 930


def test_one_example_has_no_interval():
    assert mean_change(np.ones(1), np.zeros(1)) is None
