"""REAP, Fisher scores for whole experts, and what goes with an expert."""

import copy
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_prune import (
    FisherConfig,
    GateConfig,
    HeaprConfig,
    MagnitudeConfig,
    PruningError,
    RandomConfig,
    ReapConfig,
    apply_pruning,
    calibrate,
    pruning_report,
)
from hf_prune.allocation.selection import removable_groups, select_units
from hf_prune.methods import reap
from hf_prune.structures.routed import routed_layers
from tests import families, tiny
from tests.family_survey import assert_reloads, assert_same_choices
from tests.methods.test_expert_scores import atoms, routed
from tests.training import trainers

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")


def counts(model):
    return [len(layer.widths) for layer in routed_layers(model)]


@pytest.mark.parametrize("family", tiny.MOES)
def test_reap_and_fisher_equal_their_formulas(family):
    model, ids = tiny.build(family), tiny.token_ids()
    reap_statistics = calibrate(model, ReapConfig(sparsity=0.25), ids)
    fisher_statistics = calibrate(model, FisherConfig(sparsity=0.25, structure="expert"), ids)
    calls = {}
    for layer in routed_layers(model):
        layer.module.register_forward_pre_hook(calls.__setitem__)
    for (name, expert), module, x, gradient, _ in routed(model, ids, backward=True):
        _, index, weights = calls[module]
        outputs = atoms(module, expert, x) @ module.down_proj[expert].T
        score = reap.score(None, reap_statistics[f"{name}.*"], None)[expert]
        torch.testing.assert_close(score, (weights[index == expert] * outputs.norm(dim=1)).mean())
        expected = (outputs * gradient).sum(1).square().sum()
        torch.testing.assert_close(fisher_statistics[f"{name}.*"]["fisher"][expert], expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "config",
    [
        ReapConfig(sparsity=0.25),
        FisherConfig(sparsity=0.25, structure="expert"),
        HeaprConfig(sparsity=0.25, group_size=4),
        FisherConfig(sparsity=0.25, group_size=8, layout="portable"),
    ],
)
def test_one_calibration_serves_every_method(config, tmp_path):
    model, ids = families.build("granitemoe"), tiny.token_ids()
    calibrate(model, FisherConfig(sparsity=0.1, group_size=4), ids).save_pretrained(tmp_path)
    expected = apply_pruning(copy.deepcopy(model), config, ids)
    assert tiny.same_state(apply_pruning(model, config, tmp_path), expected.state_dict())


@pytest.mark.parametrize("family", ["laguna", "deepseek_v3"])
def test_the_pruned_model_is_the_original_with_those_experts_never_chosen(family):
    original = families.build(family)
    router = original.model.layers[1].mlp.gate
    router.e_score_correction_bias.data.uniform_(0, 0.3)
    statistics = calibrate(original, ReapConfig(sparsity=0.5), tiny.token_ids())
    model = apply_pruning(copy.deepcopy(original), ReapConfig(sparsity=0.5), statistics)
    groups = reap.score(None, statistics["model.layers.1.mlp.experts.*"], None).view(
        getattr(router, "num_group", 1), -1
    )
    router.e_score_correction_bias.data[(groups <= groups.median(1, keepdim=True).values).flatten()] = -1e4
    torch.testing.assert_close(tiny.logits(model), tiny.logits(original))


@given(st.integers(1, 3), st.integers(2, 6), st.integers(1, 3), st.integers(0, 40), st.booleans())
def test_every_routing_group_loses_its_worst_and_as_many_as_the_others(groups, size, layers, count, ties):
    torch.manual_seed(count)
    scores = [torch.randint(2 if ties else 1000, (groups * size,)).float() for _ in range(layers)]
    masks = select_units(
        scores, [removable_groups(groups * size, groups, 2 * groups)] * layers, count, lanes=[groups] * layers
    )
    assert abs(sum(int((~mask).sum()) for mask in masks) - min(count, layers * groups * (size - 2))) <= groups / 2
    for layer, mask in zip(scores, masks, strict=True):
        runs, kept = layer.view(groups, -1), mask.view(groups, -1)
        assert len(set(kept.sum(1).tolist())) == 1 and kept[0].sum() >= 2
        assert (runs.masked_fill(kept, -1).amax(1) <= runs.masked_fill(~kept, 1e9).amin(1)).all()


@pytest.mark.parametrize("family", families.installed("granitemoe", "gpt_oss", "zaya", "llama4"))
def test_layers_may_keep_different_counts(family):
    original = families.build(family)
    model = apply_pruning(
        copy.deepcopy(original), ReapConfig(sparsity=0.25, exclude_modules=["layers.1"]), tiny.token_ids()
    )
    assert counts(model) == [6, 8]
    assert_same_choices(original, model)
    loaded = assert_reloads(model, needs_plugin=True)
    apply_pruning(loaded, RandomConfig(sparsity=0.5, structure="unit", group_size=4))
    assert pruning_report(assert_reloads(loaded, needs_plugin=True)).sparsity == 0.5


def test_global_ranking_stops_at_top_k(tmp_path):
    model = families.build("granitemoe")
    model.model.layers[0].block_sparse_moe.experts.gate_up_proj.data /= 100
    apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="expert", scope="global"))
    assert counts(model) == [2, 6]
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["format_version"] == config["hf_prune"]["format_version"] == 2
    config["quantization_config"]["expert_counts"]["layers.0.block_sparse_moe.experts"] = 9
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PruningError, match="not within"):
        tiny.load("granitemoe", tmp_path)


def test_the_report_counts_from_the_original_through_several_steps():
    model = families.build("gpt_oss")
    before = pruning_report(model)
    for sparsity, count in ((0.25, 6), (0.5, 4)):
        report = pruning_report(apply_pruning(model, RandomConfig(sparsity=sparsity, structure="expert")))
        assert [(row.kind, row.size, row.kept) for row in report.layers] == [("expert", 8, count)] * 2
        assert (report.sparsity, report.parameters_after) == (sparsity, model.num_parameters())
        assert (report.bytes_before, report.active_parameters_before) == (
            before.bytes_before,
            before.active_parameters_before,
        )
        assert report.active_parameters_before - report.active_parameters_after == 2 * (8 - count) * 33  # the routers
    with pytest.raises(PruningError, match="pruned already"):
        apply_pruning(model, RandomConfig(sparsity=0.25, structure="unit", group_size=4))
    report = pruning_report(apply_pruning(model, RandomConfig(sparsity=0.75, structure="unit", group_size=4)))
    assert (report.sparsity, report.active_parameters_before) == (0.75, before.active_parameters_before)
    with pytest.raises(PruningError, match="Remove whole experts first"):
        apply_pruning(model, RandomConfig(sparsity=0.7, structure="expert"))


def test_an_expert_that_a_short_text_missed_is_not_the_first_to_go():
    model, ids = families.build("granitemoe"), tiny.token_ids(1, 2)
    tokens = calibrate(model, ReapConfig(sparsity=0.125), ids)["model.layers.1.block_sparse_moe.experts.*"]["tokens"]
    unseen = model.model.layers[1].block_sparse_moe.router.weight[tokens == 0]
    left = apply_pruning(model, ReapConfig(sparsity=0.125), ids).model.layers[1].block_sparse_moe.router.weight
    assert len(unseen) and (unseen[:, None] == left).all(2).any(1).all()


def test_masks_and_the_balancing_loss_survive(tmp_path):
    model = apply_pruning(
        families.build("qwen3_moe", output_router_logits=True), MagnitudeConfig(sparsity=0.5, layout="compact")
    )
    with pytest.raises(PruningError, match="load-balancing"):
        apply_pruning(model, ReapConfig(sparsity=0.25, scope="global"), "no such file.txt")
    zeros = pruning_report(apply_pruning(model, ReapConfig(sparsity=0.25), tiny.token_ids())).zeros
    trainers.train(model, tmp_path, steps=2)
    assert pruning_report(assert_reloads(model.eval(), needs_plugin=True)).zeros == zeros > 0


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("granitemoe", {"sparsity": 0.9}, r"needs 2 experts, so the highest possible sparsity is 0\.75"),
        ("deepseek_v3", {"sparsity": 0.75}, r"needs 4 experts, so the highest possible sparsity is 0\.5"),
        ("granitemoe", {"layout": "portable", "exclude_modules": ["layers.0"]}, "cannot describe"),
        ("granitemoe", {"layout": "portable", "scope": "global"}, "cannot rank globally"),
        ("granitemoe", {"layout": "masked"}, "experts of zeros"),
        ("granitemoe", {"keep_experts": True}, "contradicts"),
        ("llama", {}, "Nothing in this model"),
    ],
)
def test_refusals_come_before_calibration(family, settings, message):
    model = tiny.build(family) if family == "llama" else families.build(family)
    with pytest.raises(PruningError, match=message):
        apply_pruning(model, ReapConfig(**{"sparsity": 0.25, **settings}), "no such file.txt")


def test_training_methods_refuse_whole_experts_by_name():
    with pytest.raises(PruningError, match="GateConfig's structure"):
        GateConfig(sparsity=0.5, structure="expert")
