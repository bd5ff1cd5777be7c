"""Elimination scores, against removing each unit in turn and refitting the rest by least squares."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_prune.structures.elimination import elimination_scores


def problem(inputs, seed):
    generator = torch.Generator().manual_seed(seed)
    weights, x, g = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((5, inputs), (3 * inputs, inputs), (20, 5))
    )
    return weights, x.T @ x / len(x) + 0.01 * torch.eye(inputs), g.T @ g / len(g)


def harm_without(units, width, weights, covariance, sensitivity):
    kept = torch.tensor([place // width not in units for place in range(len(covariance))])
    error = weights.clone()
    error[:, kept] -= torch.linalg.solve(covariance[kept][:, kept], covariance[kept] @ weights.T).T
    return float(torch.trace(error @ covariance @ error.T @ sensitivity)) / 2


@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 1000))
def test_each_step_removes_the_cheapest_unit_and_the_harms_add_up(units, width, seed):
    matrices = problem(units * width, seed)
    scores = elimination_scores(*matrices, width)
    order = scores.argsort().tolist()
    assert len(set(scores.tolist())) == units and (scores > 0).all()
    for step in range(units):
        harms = [harm_without({*order[:step], unit}, width, *matrices) for unit in order[step:]]
        assert harms[0] == pytest.approx(min(harms), rel=1e-2)
    assert float(scores.sum()) == pytest.approx(harm_without(set(order), width, *matrices), rel=1e-2)


@pytest.mark.parametrize("units", [6, 200])
def test_one_of_two_twins_goes_first_and_the_other_last(units):
    weights, covariance, sensitivity = problem(units, seed=0)
    twins = torch.tensor([0, 0, *range(2, units)])
    weights[:, :2] = 10
    covariance = covariance[twins][:, twins] + 1e-7 * torch.eye(units)
    scores = elimination_scores(weights, covariance, sensitivity, 1)
    assert {int(scores.argmin()), int(scores.argmax())} == {0, 1}
    everything = harm_without(set(range(units)), 1, weights, covariance, sensitivity)
    assert float(scores.sum()) == pytest.approx(everything, rel=1e-2)
