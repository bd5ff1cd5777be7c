"""Experts that load in stock transformers, and compact models turned back into stock ones."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_prune import (
    FisherConfig,
    GateConfig,
    IMPConfig,
    LeNetConfig,
    LeNetForImageClassification,
    MagnitudeConfig,
    PruningError,
    RandomConfig,
    ReapConfig,
    apply_pruning,
    pruning_report,
    restore_shapes,
)
from hf_prune.structures.routed import routed_layers
from tests import families, tiny
from tests.family_survey import assert_reloads
from tests.training import trainers

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning", "ignore:Training ended")
PORTABLE = {"structure": "unit", "layout": "portable", "group_size": 8}


def shapes(model):
    return {(len(layer.widths), *set(layer.widths)) for layer in routed_layers(model)}


@pytest.mark.parametrize(
    ("experts", "width", "sparsity"), [(8, 16, 0.5), (4, 32, 0.5), (6, 16, 0.625), (4, 24, 0.625), (8, 24, 0.25)]
)
def test_the_mix_takes_the_shape_that_costs_least(experts, width, sparsity):
    model = families.build("granitemoe", intermediate_size=32)
    for layer in routed_layers(model):  # all but a block of this shape, in scattered places, is next to nothing
        keep = (torch.randperm(8) < experts)[:, None] & (torch.rand(8, 32).argsort(1) < width)
        slot, mask = layer.masks(keep.flatten())[0]
        slot.tensor.data *= torch.where(mask, 1, 1e-4)
    before, expected = pruning_report(model), tiny.logits(model)
    report = pruning_report(apply_pruning(model, MagnitudeConfig(sparsity=sparsity, **PORTABLE)))
    assert shapes(model) == {(experts, width)}
    assert all(layer.incoming().abs().mean(1).min() > 0.1 for layer in routed_layers(model))
    assert (report.sparsity, report.active_parameters_before) == (sparsity, before.active_parameters_before)
    assert report.active_parameters_after == pruning_report(type(model)(unrecorded(model))).active_parameters_after
    if experts == 8:
        torch.testing.assert_close(tiny.logits(model), expected)


def test_an_expert_goes_before_atoms_of_the_same_score_because_its_tokens_are_rerouted():
    model = families.build("granitemoe", intermediate_size=32)
    for layer in routed_layers(model):
        layer.module.gate_up_proj.data.fill_(0.1)
    assert shapes(apply_pruning(model, MagnitudeConfig(sparsity=0.25, **PORTABLE))) == {(6, 32)}


def unrecorded(model):
    config = copy.deepcopy(model.config)
    del config.hf_prune
    return config


@settings(max_examples=10)
@given(st.floats(0, 0.91), st.sampled_from([1, 3, 8, 16]), st.booleans())
def test_any_request_gives_aligned_widths_that_run_in_bf16_or_the_highest_sparsity(sparsity, group, keep_experts):
    model = families.build("qwen3_moe", torch.bfloat16, moe_intermediate_size=48)
    config = RandomConfig(sparsity=sparsity, **PORTABLE | {"group_size": group}, keep_experts=keep_experts)
    try:
        apply_pruning(model, config)
    except PruningError as error:
        assert sparsity > float(str(error).split("sparsity is ")[1].split()[0].rstrip("."))
        return
    [(experts, width)] = shapes(model)
    assert width % 8 == 0 and experts >= (8 if keep_experts else 2)
    assert pruning_report(model).sparsity == pytest.approx(1 - experts * width / (8 * 48))
    assert abs(pruning_report(model).sparsity - sparsity) <= (0.26 if keep_experts else 0.08)
    assert tiny.logits(model).isfinite().all()


def test_a_width_key_that_sizes_the_shared_expert_too():
    report = pruning_report(
        apply_pruning(model := families.build("deepseek_v3"), RandomConfig(sparsity=0.25, **PORTABLE))
    )
    assert shapes(model) == {(6, 24)} and "Only whole experts went" in str(report)
    model = families.build("deepseek_v3", n_shared_experts=2)
    with pytest.raises(PruningError, match="such as shared experts"):
        apply_pruning(model, FisherConfig(sparsity=0.3, **PORTABLE, keep_experts=True), "no such file.txt")
    both = {"target_modules": ["experts", "shared_experts"], "group_size": 1}
    apply_pruning(model, FisherConfig(sparsity=0.3, **PORTABLE | both), tiny.token_ids())
    assert assert_reloads(model, needs_plugin=False).config.moe_intermediate_size == 16


def test_routers_that_cannot_lose_experts_leave_the_nearest_width():
    model = apply_pruning(families.build("granitemoe", num_experts_per_tok=8), RandomConfig(sparsity=0.4, **PORTABLE))
    assert shapes(model) == {(8, 16)} and "No whole expert went" in str(pruning_report(model))


def test_a_spared_layer_cannot_be_portable():
    with pytest.raises(PruningError, match="cannot describe"):
        config = FisherConfig(sparsity=0.5, **PORTABLE, exclude_modules=["layers.0"])
        apply_pruning(families.build("granitemoe"), config, "no such file.txt")


def test_a_second_portable_pruning_counts_from_the_original():
    model = families.build("granitemoe", intermediate_size=32)
    assert tiny.same_state(
        apply_pruning(copy.deepcopy(model), RandomConfig(sparsity=0, **PORTABLE)), model.state_dict()
    )
    for sparsity in (0.25, 0.25, 0.625):
        assert pruning_report(apply_pruning(model, RandomConfig(sparsity=sparsity, **PORTABLE))).sparsity == sparsity
    with pytest.raises(PruningError, match="pruned already"):
        apply_pruning(model, RandomConfig(sparsity=0.25, **PORTABLE))


@pytest.mark.parametrize(
    "config",
    [GateConfig(sparsity=1 / 3, **PORTABLE), IMPConfig(sparsity=1 / 3, rounds=1, save_rounds=False, **PORTABLE)],
)
def test_training_ends_in_one_width(config, tmp_path):
    model = apply_pruning(families.build("granitemoe"), config)
    trainers.train(model, tmp_path, steps=4)
    assert shapes(assert_reloads(model.eval(), needs_plugin=False)) == {(8, 16)}


COMPACT = {
    "experts": ("laguna", FisherConfig(sparsity=0.4, group_size=5)),
    "narrowed experts": ("granitemoe", FisherConfig(sparsity=0.33, **PORTABLE, keep_experts=True)),
    "fused MLPs": ("phi3", FisherConfig(sparsity=0.37)),
    "portable MLPs": ("gpt2", FisherConfig(sparsity=0.37, layout="portable")),
    "filters": ("resnet", MagnitudeConfig(sparsity=0.4, structure="unit")),
    "bitmasks": ("granitemoe", MagnitudeConfig(sparsity=0.5, layout="compact")),
}


@pytest.mark.parametrize("kind", COMPACT)
def test_restored_shapes_are_the_original_ones_and_keep_outputs_and_zeros(kind, tmp_path):
    family, config = COMPACT[kind]
    original = tiny.build(family)
    model = apply_pruning(tiny.build(family), config, [tiny.inputs(original)])
    expected, sparsity = tiny.logits(model), pruning_report(model).sparsity
    restore_shapes(restore_shapes(model)).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    loaded = tiny.load(family, tmp_path)
    assert [t.shape for t in loaded.state_dict().values()] == [t.shape for t in original.state_dict().values()]
    for result in (model, loaded):
        torch.testing.assert_close(tiny.logits(result), expected)
        report = pruning_report(result)
        assert (report.sparsity, report.layout, report.bytes_after) == (sparsity, "masked", report.bytes_before)
    model(**tiny.inputs(model)).logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()
    assert pruning_report(model).zeros == report.zeros


def test_filters_before_a_flatten_are_restored():
    model = apply_pruning(LeNetForImageClassification(LeNetConfig()), MagnitudeConfig(sparsity=0.5, structure="unit"))
    expected = tiny.logits(model.eval())
    torch.testing.assert_close(tiny.logits(restore_shapes(model)), expected)
    assert model.num_parameters() == LeNetForImageClassification(LeNetConfig()).num_parameters()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "not been pruned"),
        (GateConfig(l1=1.0), "finalize_pruning"),
        (RandomConfig(sparsity=0.25, structure="expert", exclude_modules=["layers.0"]), "different numbers"),
        (RandomConfig(sparsity=0.25, structure="unit", group_size=4, routing="child"), "child routing"),
    ],
)
def test_what_stock_shapes_cannot_hold_is_refused(config, message):
    model = apply_pruning(tiny.build("granitemoe"), config) if config else tiny.build("granitemoe")
    state = tiny.snapshot(model)
    with pytest.raises(PruningError, match=message):
        restore_shapes(model)
    assert tiny.same_state(model, state)


def test_a_process_without_hf_prune_loads_stock_experts_and_refuses_compact_multimodal_ones(tmp_path, run_python):
    units = RandomConfig(sparsity=0.4, structure="unit", group_size=4)
    models = {
        "mix": apply_pruning(families.build("granitemoe"), RandomConfig(sparsity=0.5, **PORTABLE)),
        "reap": apply_pruning(families.build("deepseek_v3"), ReapConfig(sparsity=0.25), tiny.token_ids()),
        "restored": restore_shapes(apply_pruning(families.build("gpt_oss"), units)),
    }
    for name, model in {**models, "multimodal": apply_pruning(families.build("llama4"), units)}.items():
        model.save_pretrained(tmp_path / name)
    code = f"""
import sys, torch, pytest, transformers as tf
from tests import tiny
for auto in (tf.AutoModelForImageTextToText, tf.AutoModelForCausalLM):
    with pytest.raises(ValueError, match="hf_prune"):
        auto.from_pretrained(sys.argv[1] + "/multimodal", ignore_mismatched_sizes=True)
logits = [tiny.logits(tf.AutoModelForCausalLM.from_pretrained(sys.argv[1] + "/" + name)) for name in {list(models)}]
assert "hf_prune" not in sys.modules
torch.save(logits, sys.argv[1] + "/logits.pt")
"""
    run_python("-c", code, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), [tiny.logits(model) for model in models.values()])
