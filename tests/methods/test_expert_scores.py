"""HEAPr and Fisher against their formulas, written out on the stock weights."""

import pytest
import torch
from torch.nn import functional

from hf_prune import FisherConfig, HeaprConfig, apply_pruning, calibrate, pruning_report
from hf_prune.methods import heapr
from tests import tiny


def summed_loss(model, ids):
    return functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")


def atoms(experts, expert, x):
    gate, up = (x @ experts.gate_up_proj[expert].T).chunk(2, dim=-1)
    return functional.silu(gate) * up


def routed(model, ids, backward):
    """For each layer and expert: the module, its inputs, and the gradient at the expert's own output."""
    seen = {}
    layers = {name: module for name, module in model.named_modules() if name.endswith(".experts")}

    def remember(module, args, output):
        if backward:
            output.retain_grad()
        seen[module] = (*args, output)

    hooks = [module.register_forward_hook(remember) for module in layers.values()]
    with torch.set_grad_enabled(backward):
        loss = summed_loss(model, ids)
    if backward:
        loss.backward()
    for hook in hooks:
        hook.remove()
    for name, module in layers.items():
        x, index, weights, output = seen[module]
        for expert in range(module.num_experts):
            token, slot = torch.where(index == expert)
            gradient = output.grad[token] * weights[token, slot, None] if backward else None
            yield (name, expert), module, x[token], gradient


@pytest.mark.parametrize("family", tiny.MOES)
def test_heapr_equals_the_papers_two_passes(family):
    model, ids = tiny.build(family), tiny.token_ids()
    covariances = {key: g.T @ g / len(g) for key, _, _, g in routed(model, ids, backward=True)}
    expected = {}
    for (name, expert), module, x, _ in routed(model, ids, backward=False):
        outputs = atoms(module, expert, x)[:, :, None] * module.down_proj[expert].T  # [tokens, atoms, hidden]
        score = torch.einsum("tai,ij,taj->a", outputs, covariances[name, expert], outputs) / len(x)
        expected.setdefault(name, []).append(score.detach())
    config = HeaprConfig(sparsity=0.25, group_size=1)
    statistics = calibrate(model, config, ids)
    for name, scores in expected.items():
        torch.testing.assert_close(heapr.score(None, statistics[name], config), torch.cat(scores), rtol=1e-4, atol=0)


@pytest.mark.parametrize("family", tiny.MOES)
def test_fisher_is_the_sum_of_squared_products_and_the_lowest_atoms_go(family):
    model, ids = tiny.build(family), tiny.token_ids()
    expected = {}
    for (name, expert), module, x, g in routed(model, ids, backward=True):
        products = atoms(module, expert, x) * (g @ module.down_proj[expert])
        expected.setdefault(name, []).append(products.square().sum(0).detach())
    config = FisherConfig(sparsity=0.125, group_size=1, layout="masked")
    statistics = calibrate(model, config, ids)
    scores = torch.cat([torch.cat(parts) for parts in expected.values()])
    torch.testing.assert_close(torch.cat([statistics[name]["fisher"] for name in expected]), scores, rtol=1e-4, atol=0)
    apply_pruning(model, config, statistics)
    gone = torch.cat([model.get_submodule(name).down_proj.eq(0).all(1).flatten() for name in expected])
    assert torch.equal(gone, scores <= scores.kthvalue(len(scores) // 8).values)


@pytest.mark.parametrize("family", tiny.MOES)
def test_groups_scope_and_floor(family):
    def widths(**settings):
        model = tiny.build(family)
        others = {name: t.clone() for name, t in model.state_dict().items() if ".experts." not in name}
        apply_pruning(model, FisherConfig(sparsity=0.4, **settings), tiny.token_ids())
        assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in others.items())
        return [row.widths for row in pruning_report(model).layers]

    assert {width for layer in widths(group_size=5) for width in layer} <= {5, 10, 15, 20, 24}
    assert len({sum(layer) for layer in widths(group_size=1)}) > 1
    assert {sum(layer) for layer in widths(group_size=1, scope="layer")} == {58}
    assert min(min(layer) for layer in widths(group_size=1, min_units=13)) == 13


def test_active_parameters_follow_the_routing():
    model, ids = tiny.build("qwen3_moe"), tiny.token_ids()
    tokens = {key: len(x) for key, _, x, _ in routed(model, ids, backward=False)}
    others = sum(p.numel() for name, p in model.named_parameters() if ".experts." not in name)
    report = pruning_report(apply_pruning(model, FisherConfig(sparsity=0.5, group_size=4), ids))
    used = sum(tokens[row.name, expert] * width for row in report.layers for expert, width in enumerate(row.widths))
    assert report.active_parameters_before == others + 2 * 2 * 24 * 3 * 32
    assert report.active_parameters_after == pytest.approx(others + used / ids.numel() * 3 * 32, abs=1)
