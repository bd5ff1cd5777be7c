"""The choice of a point on each curve, against brute force."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hf_prune.allocation.curves import Curve, select_on_curves

STEPS = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=4)
CURVES = st.lists(STEPS, min_size=1, max_size=4).map(
    lambda curves: [Curve(*np.cumsum([(0, 0), *steps], axis=0, dtype=float).T) for steps in curves]
)


def totals(curves, options):
    return np.sum([(c.harms[option], c.savings[option]) for c, option in zip(curves, options, strict=True)], axis=0)


def all_totals(curves):
    return [totals(curves, options) for options in itertools.product(*(range(len(c.harms)) for c in curves))]


@given(CURVES, st.floats(0, 1.2))
def test_the_saving_is_reached_within_one_curves_harm_of_the_best(curves, share):
    most = sum(curve.savings[-1] for curve in curves)
    harm, saving = totals(curves, select_on_curves(curves, share * most))
    needed = min(share, 1) * most
    assert saving >= needed - 1e-9
    best = min(harm for harm, saving in all_totals(curves) if saving >= needed)
    assert harm <= best + (max(curve.harms[-1] for curve in curves) if len(curves) > 1 else 0)


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=4), min_size=1, max_size=4), st.data())
def test_equal_steps_of_rising_harm_are_chosen_best(steps, data):
    curves = [Curve(np.cumsum([0.0, *sorted(harms)]), np.arange(len(harms) + 1.0)) for harms in steps]
    count = data.draw(st.integers(1, sum(map(len, steps))))
    harm, saving = totals(curves, select_on_curves(curves, count - 0.5))
    assert saving >= count
    assert harm == sum(sorted(itertools.chain(*steps))[:count])


@given(CURVES, st.floats(0.001, 1), st.sampled_from([2.0**-60, 2.0**60]))
def test_the_units_of_harm_and_saving_do_not_matter(curves, share, scale):
    needed = share * sum(curve.savings[-1] for curve in curves)
    scaled = [Curve(curve.harms * scale, curve.savings / scale) for curve in curves]
    assert select_on_curves(scaled, needed / scale) == select_on_curves(curves, needed)


def test_equal_harms_fall_on_all_curves_alike():
    assert select_on_curves([Curve(np.arange(9.0), np.arange(9.0))] * 4, 16) == [4, 4, 4, 4]
