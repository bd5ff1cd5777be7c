"""Pruned models under threads, second derivatives, outliers and the Hub's kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import peft
import pytest
import torch
from torch import nn

from hf_prune import (
    FisherConfig,
    GateConfig,
    HealConfig,
    MagnitudeConfig,
    Teacher,
    apply_pruning,
    finalize_pruning,
    heal,
)
from hf_prune.kernels import matmul
from tests import tiny

ATOMS = {"sparsity": 0.5, "structure": "unit", "group_size": 4}


def gated():
    model = apply_pruning(tiny.build("llama"), GateConfig(l1=1))
    for name, parameter in model.named_parameters():
        if name.endswith("_pruning_gate"):
            nn.init.normal_(parameter)
    return model


def with_lora():
    model = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)).eval()


def an_up_projection(model):
    return [module for name, module in model.named_modules() if name.endswith(("up_proj", "up_proj.base_layer"))][-1]


@pytest.mark.parametrize("make", [gated, with_lora])
def test_four_threads_in_one_layer_get_the_logits_of_one(make):
    model, barrier = make(), threading.Barrier(4, timeout=20)
    expected = tiny.logits(model)
    an_up_projection(model).register_forward_pre_hook(lambda *_: [barrier.wait(), None][1])
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(logits, expected) for logits in pool.map(tiny.logits, [model] * 4))


def test_ctrl_c_inside_a_gated_layer_does_not_gate_it_twice():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = gated()
    expected = tiny.logits(model)
    with an_up_projection(model).register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        tiny.logits(model)
    with pytest.warns(UserWarning, match="No gate closed"):
        torch.testing.assert_close(tiny.logits(finalize_pruning(model)), expected)


def second_derivatives(loss, tensors):
    first = torch.autograd.grad(loss, tensors, create_graph=True)
    return torch.autograd.grad(sum(part.square().sum() for part in first), tensors)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_second_derivatives_through_compact_experts_are_those_of_stock_ones(dtype, error):
    results = []
    for layout in ("compact", "masked"):
        model = apply_pruning(tiny.build("qwen3_moe", dtype=dtype), MagnitudeConfig(layout=layout, **ATOMS))
        model = model if layout == "compact" else model.float()
        model.config._experts_implementation = "eager"
        experts, generator = model.model.layers[0].mlp.experts, torch.Generator().manual_seed(0)
        given = [
            torch.rand(9, size, generator=generator).to(dtype).to(model.dtype).requires_grad_() for size in (32, 2)
        ]
        output = experts(given[0], torch.arange(18).view(9, 2) % 4, given[1])
        results.append(second_derivatives(output.square().sum(), given))
    assert all((ours - theirs).norm() < error * theirs.norm() for ours, theirs in zip(*results, strict=True))


def test_second_derivatives_through_gates_follow_the_formula():
    layer, x = apply_pruning(nn.Linear(4, 3), GateConfig(l1=1)), torch.randn(5, 4)
    nn.init.normal_(layer.weight_pruning_gate)
    plain = nn.functional.linear(x, 2 * layer.weight * layer.weight_pruning_gate.sigmoid(), layer.bias)
    ours, theirs = (second_derivatives(y.square().sum(), list(layer.parameters())) for y in (layer(x), plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_an_outlier_costs_compact_experts_no_precision_in_bf16(monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_lacks", lambda dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    model = tiny.build("qwen3_moe", dtype=torch.bfloat16, hidden_size=512, moe_intermediate_size=256)
    experts = apply_pruning(model, MagnitudeConfig(**ATOMS)).model.layers[0].mlp.experts
    hidden, routes = torch.randn(200, 512).bfloat16(), (torch.zeros(200, 1).long(), torch.ones(200, 1))
    hidden[:, 0], experts.gate_up_proj[:, 0] = 1e4, 0
    narrow, wide = experts(hidden, *routes), experts.float()(hidden.float(), *routes)
    assert (narrow - wide).norm() < 0.01 * wide.norm()


@pytest.fixture
def hub_kernels(monkeypatch):
    """transformers kernelizes as on a GPU, with stand-ins that refuse to run. Gives the modules that have one."""
    hub = pytest.importorskip("transformers.integrations.hub_kernels")
    if not hasattr(hub, "_kernels_kernelize"):
        pytest.skip("transformers swaps in no kernels here")

    def refuse(*args, **options):
        raise RuntimeError("This kernel runs on a GPU, without gradients.")

    def layers(model):
        inner = [layer for module in model.modules() for layer in getattr(module, "_kernel_funcs", {}).values()]
        return [layer for layer in (*model.modules(), *inner) if hasattr(layer, "kernel_layer_name")]

    def kernelize(model, **options):
        for layer in layers(model):
            layer.forward = MethodType(refuse, layer)

    monkeypatch.setattr(hub, "_kernels_kernelize", kernelize)
    return layers


def test_calibration_probes_and_healing_run_the_plain_modules(hub_kernels):
    states = []
    for use_kernels in (False, True):
        model = tiny.build("qwen3_moe")
        model.set_use_kernels(use_kernels)
        teacher = Teacher(model, tiny.token_ids(), HealConfig(rank=2))
        apply_pruning(model, FisherConfig(**ATOMS), tiny.token_ids())
        states.append(heal(model, teacher).state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert model.use_kernels and {layer.forward.__name__ for layer in hub_kernels(model)} == {"refuse"}
