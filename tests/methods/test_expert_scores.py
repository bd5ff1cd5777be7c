"""HEAPr and Fisher against their formulas, written out on the stock weights."""

import pytest
import torch
from torch.nn import functional

from hf_prune import FisherConfig, HeaprConfig, apply_pruning, calibrate, pruning_report
from hf_prune.methods import fisher, heapr
from hf_prune.structures.routed import routed_layers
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
            yield (name, expert), module, x[token], gradient, weights[token, slot, None]


@pytest.mark.parametrize("family", tiny.MOES)
def test_heapr_equals_the_papers_two_passes(family):
    model, ids = tiny.build(family), tiny.token_ids()
    covariances = {key: g.T @ g / len(g) for key, _, _, g, _ in routed(model, ids, backward=True)}
    expected = {}
    for (name, expert), module, x, *_ in routed(model, ids, backward=False):
        outputs = atoms(module, expert, x)[:, :, None] * module.down_proj[expert].T  # [tokens, atoms, hidden]
        score = torch.einsum("tai,ij,taj->a", outputs, covariances[name, expert], outputs) / len(x)
        expected.setdefault(name, []).append(score.detach())
    config = HeaprConfig(sparsity=0.25, group_size=1)
    statistics = calibrate(model, config, ids)
    for name, scores in expected.items():
        torch.testing.assert_close(heapr.score(None, statistics[name], config), torch.cat(scores), rtol=1e-4, atol=0)


@pytest.mark.parametrize("family", tiny.MOES)
def test_the_statistics_are_their_sums_and_the_lowest_atoms_go(family):
    model, ids = tiny.build(family), tiny.token_ids()
    config = FisherConfig(sparsity=0.125, group_size=1, layout="masked")
    statistics = calibrate(model, config, ids)
    for (name, expert), module, x, g, weights in routed(model, ids, backward=True):
        a = atoms(module, expert, x).detach()
        expected = {
            "fisher": (a * (g @ module.down_proj[expert])).square().sum(0),
            "routed_activation": (a * weights).square().sum(0),
            "routed_tokens": weights.square().sum().expand(24),
            "covariance": (a * weights).T @ (a * weights),
        }
        for key, value in expected.items():
            torch.testing.assert_close(statistics[name][key].split(24)[expert], value, rtol=1e-4, atol=1e-5)
    scores = torch.cat([fisher.score(layer, statistics[layer.name], config) for layer in routed_layers(model)])
    apply_pruning(model, config, statistics)
    gone = torch.cat([~layer.alive() for layer in routed_layers(model)])
    assert torch.equal(gone, scores <= scores.kthvalue(len(scores) // 8).values)


@pytest.mark.parametrize("family", tiny.MOES)
def test_the_default_score_is_its_documented_formula(family):
    model, ids, config = tiny.build(family), tiny.token_ids(), FisherConfig(sparsity=0.25, group_size=4)
    statistics, layers = calibrate(model, config, ids), {layer.name: layer for layer in routed_layers(model)}
    energies, reach = {name: [] for name in layers}, dict.fromkeys(layers, 0)
    for (name, expert), module, x, _, weights in routed(model, ids, backward=False):
        outputs = (weights * atoms(module, expert, x))[:, :, None] * module.down_proj[expert].T
        energies[name].append(outputs.square().sum((0, 2)))
        reach[name] += weights.square().sum() * module.down_proj[expert].square().sum()
    for name, layer in layers.items():
        sensitivity, first_order = statistics[name]["kl_gradient"].sum() / reach[name], statistics[name]["kl_fisher"]
        seen = torch.stack(energies[name]) * sensitivity + 0.2 * first_order.view(4, 24)
        experts = layer.module
        gate, up = experts.gate_up_proj.square().sum(2).chunk(2, dim=1)
        sizes = gate * up * experts.down_proj.square().sum(1)
        unseen = seen.median(1, keepdim=True).values * sizes / sizes.median(1, keepdim=True).values
        expected = (seen + 0.5 * unseen) * statistics[name]["harm_scale"]
        torch.testing.assert_close(fisher.score(layer, statistics[name], config), expected.flatten(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("family", tiny.MOES)
def test_the_scores_of_a_layers_lower_half_add_up_to_the_kl_of_removing_it(family):
    model, config = tiny.build(family), FisherConfig(sparsity=0.25, group_size=4)
    ids = tiny.token_ids(1, 8).expand(16, -1)  # so that any sample of it has the same KL
    statistics = calibrate(model, config, ids)
    with torch.no_grad():
        before = model(ids).logits.log_softmax(-1)
        for layer in routed_layers(model):
            scores, weights = fisher.score(layer, statistics[layer.name], config).view(4, 24), layer.module.down_proj
            keep, old = scores > scores.median(1, keepdim=True).values, weights.clone()
            weights *= keep[:, None]
            kl = (before.exp() * (before - model(ids).logits.log_softmax(-1))).sum(-1).mean()
            weights.copy_(old)
            assert float(scores[~keep].sum()) == pytest.approx(float(kl), rel=1e-3)


class ProbeConfig(FisherConfig):
    def statistics_for(self, target):
        return ("kl_fisher",)


def test_the_probe_estimates_the_kl_of_shrinking_a_unit_of_the_last_layer():
    model, ids, step = tiny.build("llama").double(), tiny.token_ids(1, 12), 0.01
    statistics = calibrate(model, ProbeConfig(sparsity=0.5, structure="unit"), ids.expand(1000, -1))
    with torch.no_grad():
        before = model(ids).logits[0, :-1].log_softmax(-1)
        for unit in range(4):
            model.model.layers[1].mlp.down_proj.weight[:, unit] *= 1 - step
            kl = (before.exp() * (before - model(ids).logits[0, :-1].log_softmax(-1))).sum()
            model.model.layers[1].mlp.down_proj.weight[:, unit] /= 1 - step
            estimate = statistics["model.layers.1.mlp"]["kl_fisher"][unit] / 1000 * step**2 / 2
            assert float(estimate) == pytest.approx(float(kl), rel=0.15)


@pytest.mark.parametrize("compact_before", [False, True])
@pytest.mark.parametrize("family", tiny.MOES)
def test_a_kept_atom_takes_over_from_its_removed_copy(family, compact_before):
    errors = []
    for refit in (False, True):
        model = tiny.build(family)
        for layer in routed_layers(model):
            rows = layer.module.gate_up_proj.data.view(4, 2, 2, 12, -1)
            rows[:, :, 1] = rows[:, :, 0]
            layer.module.down_proj.data[..., 12:] *= 0.1
            if compact_before:
                layer.compact(model, torch.arange(layer.size) != 23)
        expected = tiny.logits(model)
        config = FisherConfig(sparsity=0.4, group_size=1, scope="layer", refit=refit)
        errors.append((tiny.logits(apply_pruning(model, config, tiny.token_ids(200))) - expected).norm())
    assert errors[1] < 0.6 * errors[0]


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
    tokens = {key: len(x) for key, _, x, *_ in routed(model, ids, backward=False)}
    others = sum(p.numel() for name, p in model.named_parameters() if ".experts." not in name)
    report = pruning_report(apply_pruning(model, FisherConfig(sparsity=0.5, group_size=4), ids))
    used = sum(tokens[row.name, expert] * width for row in report.layers for expert, width in enumerate(row.widths))
    assert report.active_parameters_before == others + 2 * 2 * 24 * 3 * 32
    assert report.active_parameters_after == pytest.approx(others + used / ids.numel() * 3 * 32, abs=1)
