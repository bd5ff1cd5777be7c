import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from hf_prune import FisherConfig, MagnitudeConfig, SparseGPTConfig, WandaConfig, apply_pruning, calibrate
from tests import tiny


def layer_and_inputs(inputs=16, tokens=200):
    torch.manual_seed(0)
    return nn.Linear(inputs, 6, bias=False), torch.randn(tokens, inputs) @ torch.randn(inputs, inputs)


def test_global_magnitude_agrees_with_torch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(32, 20), nn.Linear(20, 2))
    twin = copy.deepcopy(model)
    apply_pruning(model, MagnitudeConfig(sparsity=0.37))
    prune.global_unstructured([(twin[0], "weight"), (twin[2], "weight")], prune.L1Unstructured, amount=0.37)
    assert all(torch.equal(model[index].weight, twin[index].weight) for index in (0, 2, 3))


def test_wanda_takes_the_lowest_half_of_each_row():
    layer, x = layer_and_inputs()
    scores = layer.weight.abs() * x.norm(dim=0)
    apply_pruning(layer, WandaConfig(sparsity=0.5), x)
    assert torch.equal(layer.weight != 0, scores > scores.kthvalue(8, keepdim=True).values)


@pytest.mark.parametrize("structure", ["weight", "2:4"])
def test_sparsegpt_is_optimal_brain_surgery_from_left_to_right(structure):
    layer, x = layer_and_inputs()
    expected, hessian = layer.weight.detach().double(), (x.T @ x).double()
    hessian += 0.01 * hessian.diag().mean() * torch.eye(16)
    apply_pruning(layer, SparseGPTConfig(sparsity=0.5, structure=structure, block_size=8), x)
    for column in range(16):
        inverse = torch.linalg.inv(hessian[column:, column:])
        lost = expected[:, column] * (layer.weight[:, column] == 0)
        expected[:, column:] -= lost[:, None] * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(layer.weight.detach(), expected.float(), atol=1e-4, rtol=1e-3)
    assert (layer.weight == 0).sum() == 48


def test_each_method_beats_the_simpler_one_on_a_layers_outputs():
    layer, x = layer_and_inputs(64)
    x *= torch.logspace(-1, 1, 64)
    errors = [
        (apply_pruning(copy.deepcopy(layer), method(sparsity=0.5), x)(x) - layer(x)).norm()
        for method in (SparseGPTConfig, WandaConfig, MagnitudeConfig)
    ]
    assert errors == sorted(errors)


@pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
@pytest.mark.parametrize("scale", [0, 1])
def test_sparsegpt_survives_a_singular_hessian(scale):
    layer, x = layer_and_inputs(tokens=2)
    x[:, 3] = 0
    apply_pruning(layer, SparseGPTConfig(sparsity=0.5, damping=0), x * scale)
    assert layer.weight.isfinite().all()
    assert (layer.weight == 0).sum() == 48


@pytest.mark.parametrize("family", ["llama", "t5", "resnet", "whisper"])
def test_sparsegpt_by_block_equals_pruning_one_block_after_another(family):
    model, twin = tiny.build(family), tiny.build(family)
    blocks = {
        "llama": ["layers.0", "layers.1"],
        "t5": ["encoder.block.0", "encoder.block.1", "decoder.block.0", "decoder.block.1"],
        "whisper": ["encoder.layers.0", "encoder.layers.1", "decoder.layers.0", "decoder.layers.1"],
        "resnet": ["stages.0", "stages.1"],
    }[family]
    data = [tiny.inputs(model)]
    apply_pruning(model, SparseGPTConfig(sparsity=0.5, target_modules=blocks), data)
    for block in blocks:
        config = SparseGPTConfig(sparsity=0.5, target_modules=[block])
        apply_pruning(twin, config, calibrate(twin, config, data))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_an_interrupt_in_a_later_block_undoes_the_earlier_ones():
    model = tiny.build("llama")
    state, calls = tiny.snapshot(model), []

    def interrupt(module, args):
        calls.append(None)
        if len(calls) > 1:
            raise KeyboardInterrupt

    model.model.layers[1].mlp.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        apply_pruning(model, SparseGPTConfig(sparsity=0.5), tiny.token_ids())
    assert tiny.same_state(model, state)


def test_the_fisher_of_a_weight_sums_squared_gradients_over_tokens():
    model, ids = tiny.build("llama"), tiny.token_ids(2, 20)
    layer, seen = model.model.layers[1].mlp.down_proj, []
    with layer.register_forward_hook(lambda module, args, output: seen.extend([args[0], output])):
        loss = model(ids, labels=ids).loss * 38
    per_token = torch.autograd.grad(loss, seen[1])[0][..., None] * seen[0][..., None, :]
    statistics = calibrate(model, FisherConfig(sparsity=0.5, structure="weight"), ids)
    torch.testing.assert_close(
        statistics["model.layers.1.mlp.down_proj.weight"]["fisher"][0], per_token.square().sum((0, 1))
    )


@pytest.mark.parametrize("family", ["gpt2", "granitemoe"])
def test_patterns_run_along_the_inputs(family):
    model = apply_pruning(tiny.build(family), MagnitudeConfig(structure="1:4"))
    weight = (
        model.transformer.h[0].mlp.c_fc.weight.T
        if family == "gpt2"
        else model.model.layers[0].block_sparse_moe.experts.down_proj
    )
    assert (weight.reshape(-1, 4).ne(0).sum(1) == 1).all()
