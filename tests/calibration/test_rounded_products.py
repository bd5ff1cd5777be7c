"""Calibration may run a float32 model's large layers in bfloat16. These tests make it do so on any CPU."""

import pytest
import torch

from hf_prune import FisherConfig, apply_pruning
from hf_prune.kernels import rounded
from tests import tiny


def set_fast(monkeypatch, is_fast):
    monkeypatch.setattr(rounded, "has_fast_bfloat16", lambda device: is_fast)


@pytest.mark.parametrize("shape", [(37, 256), (3, 50, 256)])
def test_outputs_and_gradients_are_near_the_exact_ones(shape, monkeypatch):
    set_fast(monkeypatch, True)
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(shape, requires_grad=True)
    exact = layer(x)
    with rounded.rounded_products(layer):
        near = layer(x)
    gradients = [torch.autograd.grad(output.square().sum(), x)[0] for output in (near, exact)]
    assert near.dtype == torch.float32 and torch.equal(layer(x), exact)
    assert all(0 < (ours - true).norm() / true.norm() < 0.01 for ours, true in [(near, exact), gradients])


def test_pruning_does_as_little_harm(monkeypatch):
    errors, sizes = [], {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.03}
    original = tiny.logits(tiny.build("llama", **sizes))
    for is_fast in (False, True):
        set_fast(monkeypatch, is_fast)
        model = apply_pruning(tiny.build("llama", **sizes), FisherConfig(sparsity=0.5), tiny.token_ids(32))
        errors.append(float((tiny.logits(model) - original).norm()))
    assert errors[0] != errors[1] == pytest.approx(errors[0], rel=0.05)
