"""Child routing against its definition."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_prune import FisherConfig, GradualConfig, PruningError, RandomConfig, apply_pruning, calibrate, pruning_report
from hf_prune.allocation.plan import Plan
from hf_prune.layouts.children import ChildRouted, router_of
from hf_prune.methods import fisher
from hf_prune.runtime.routes import ChildRouting
from hf_prune.structures.routed import routed_layers
from hf_prune.structures.units import Grouping
from tests import families, tiny
from tests.family_survey import assert_reloads
from tests.methods.test_expert_scores import atoms

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
every_router = pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granitemoe", {}),
        ("laguna", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
CHILDREN = FisherConfig(sparsity=0.4, group_size=4, routing="child", refit=False, scope="layer")


@every_router
def test_with_nothing_pruned_it_equals_the_original(family, changes):
    model = families.build(family, **changes)
    expected, layers = tiny.logits(model), routed_layers(model)
    scores = {layer.name: torch.rand(layer.size) for layer in layers}
    plan = Plan({name: score >= 0 for name, score in scores.items()}, scores)
    ChildRouted("compact").commit(model, layers, plan, Grouping(5))
    torch.testing.assert_close(tiny.logits(model), expected)
    for layer in layers:  # also if it has more candidates than it needs
        router_of(model, layer.name).top_k = families.EXPERTS
    torch.testing.assert_close(tiny.logits(model), expected)


def routed(router, x):
    """Logits, weights and indices. Older releases of transformers give granite's the other way round."""
    outputs = router(x)
    return outputs if outputs[0].is_floating_point() else outputs[::-1]


@every_router
def test_a_token_takes_the_best_children_of_its_best_experts(family, changes):
    original, model = families.build(family, **changes), families.build(family, **changes)
    stock = routed_layers(original)[-1]
    router, native = router_of(model, stock.name), router_of(original, stock.name)
    for layer in (router, native) if family == "laguna" else ():
        layer.e_score_correction_bias.data = torch.linspace(0, 0.2, families.EXPERTS)
    statistics = calibrate(model, CHILDREN, tiny.token_ids())
    widths = pruning_report(apply_pruning(model, CHILDREN, statistics)).layers[-1].widths
    by_atom = fisher.score(stock, statistics[stock.name], CHILDREN)
    best_first = by_atom.view(families.EXPERTS, -1).argsort(descending=True, stable=True)
    x = torch.randn(40, 32)
    logits, native_weights, native_index = routed(native, x)
    scores = logits.sigmoid() if family == "laguna" else logits.exp()
    ranking = (scores + getattr(native, "e_score_correction_bias", 0)).argsort(descending=True)
    weights = scores * native_weights[:, :1] / scores.gather(1, native_index[:, :1])
    expected = torch.zeros_like(x)
    for token, experts in enumerate(ranking.tolist()):
        children = [(expert, child) for expert in experts for child in best_first[expert, : widths[expert]].split(4)]
        for expert, child in children[: 2 * families.WIDTH // 4]:
            output = stock.module.down_proj[expert][:, child] @ atoms(stock.module, expert, x[token])[child]
            expected[token] += weights[token, expert] * output
    for tokens in (2, 40):  # the decoding kernel, and the loop
        with torch.no_grad():
            _, ranked_weights, ranked = routed(router, x[:tokens])
            outputs = model.get_submodule(stock.name)(x[:tokens], ranked, ranked_weights)
        torch.testing.assert_close(outputs, expected[:tokens], atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(1, 12), min_size=3, max_size=8), st.integers(1, 3), st.integers(1, 5))
def test_the_candidates_always_fill_the_budget(widths, top_k, group):
    routing, children = ChildRouting(top_k, group, 12, True), -(-torch.tensor(widths) // group)
    ranked = torch.stack([children.argsort(), children.argsort(descending=True)])[:, : routing.candidates(widths)]
    index, _, limits = routing(widths, ranked, torch.ones(ranked.shape))
    taken = torch.minimum(children[ranked], limits // group) * (index < len(widths))
    assert taken.sum(1).tolist() == [min(routing.budget, int(children.sum()))] * 2


@pytest.mark.parametrize("family", tiny.MOES)
def test_it_saves_loads_trains_and_saves_no_work(family):
    model = apply_pruning(families.build(family), CHILDREN, tiny.token_ids())
    loaded = assert_reloads(assert_reloads(model, needs_plugin=True), needs_plugin=True)
    report = pruning_report(loaded)
    assert report == pruning_report(model) and loaded.config.quantization_config.format_version == 2
    assert report.active_parameters_after == report.active_parameters_before
    loaded(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()
    assert all(parameter.grad.any() for parameter in loaded.parameters() if parameter.ndim > 1)
    with pytest.raises(PruningError, match="it has child routing"):
        apply_pruning(loaded, RandomConfig(sparsity=0.6, structure="unit", group_size=4))


def test_refusals_come_before_calibration():
    compact = apply_pruning(tiny.build("laguna"), RandomConfig(sparsity=0.1, structure="unit", group_size=4))
    for model, message in (
        (families.build("mixtral"), "GraniteMoe"),
        (tiny.build("llama"), "GraniteMoe"),
        (compact, "compact"),
    ):
        with pytest.raises(PruningError, match=message):
            apply_pruning(model, CHILDREN, "no such file.txt")
    for config_class, settings in ((FisherConfig, {"layout": "masked"}), (GradualConfig, {"structure": "unit"})):
        with pytest.raises(PruningError, match='routing="child"'):
            config_class(sparsity=0.1, routing="child", **settings)
