"""Experts that are transposed, interleaved, biased, ungated, normed, prescaled or held in a list."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from hf_prune import (
    FisherConfig,
    GateConfig,
    IMPConfig,
    MagnitudeConfig,
    PruningError,
    RandomConfig,
    WandaConfig,
    apply_pruning,
    calibrate,
    control_ticket,
    pruning_report,
)
from hf_prune.runtime.running import measuring
from hf_prune.structures.routed import routed_layers
from tests import families, tiny
from tests.family_survey import assert_reloads
from tests.training import trainers

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning", "ignore:Training ended")
FUSED = families.installed("gpt_oss", "ergo", "llama4")
LAYOUTS = [*FUSED, "switch_transformers"]
UNITS = {"sparsity": 0.5, "structure": "unit", "group_size": 4}


def loss(model):
    return model(**tiny.inputs(model, 2), labels=tiny.token_ids(2, 10 if model.config.is_encoder_decoder else 24)).loss


@pytest.mark.parametrize("family", FUSED)
def test_fisher_of_one_token_is_the_squared_gradient_of_the_stock_model(family):
    model, ids = families.build(family), tiny.token_ids(1, 2)
    statistics = calibrate(model, FisherConfig(**UNITS), ids)
    functional.cross_entropy(model(ids).logits[0, 0], ids[0, 1]).backward()
    for layer in routed_layers(model):
        down = layer.module.down_proj
        expected = layer.flags.matrices(down * down.grad).sum(1).flatten().square()
        torch.testing.assert_close(statistics[layer.name]["fisher"], expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("family", LAYOUTS)
def test_masks_last_through_training_and_pruning_goes_on(family):
    model = apply_pruning(families.build(family), MagnitudeConfig(**UNITS, layout="masked"))
    zeros, optimizer = pruning_report(model).zeros, torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(3):
        loss(model).backward()
        optimizer.step()
    assert pruning_report(model).zeros == zeros > 0
    expected = tiny.logits(model)
    apply_pruning(model, RandomConfig(**UNITS))
    torch.testing.assert_close(tiny.logits(model), expected)
    loss(model).backward()
    assert all(layer.slots()[0].tensor.grad.any() for layer in routed_layers(model)[:1])
    apply_pruning(model, FisherConfig(**UNITS | {"sparsity": 0.75}), [tiny.inputs(model)])
    assert pruning_report(assert_reloads(model, needs_plugin=True)) == pruning_report(model)
    assert pruning_report(control_ticket(model, "reinit")).sparsity == pruning_report(model).sparsity == 0.75


@pytest.mark.parametrize("family", LAYOUTS)
def test_bf16_and_deep_copies(family):
    masked, compact = (
        apply_pruning(families.build(family, torch.bfloat16), RandomConfig(**UNITS, layout=layout))
        for layout in ("masked", "compact")
    )
    twin = copy.deepcopy(compact)
    for parameter in compact.parameters():
        parameter.data.zero_()
    with measuring(masked), measuring(twin):
        assert (tiny.logits(twin) - tiny.logits(masked)).abs().median() < 0.01


@pytest.mark.parametrize("family", LAYOUTS)
def test_active_parameters_count_the_top_k_experts(family):
    model = families.build(family)
    experts = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    top_k, total = 1 if family == "switch_transformers" else 2, model.num_parameters()
    report = pruning_report(apply_pruning(model, RandomConfig(**UNITS)))
    left = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    assert report.active_parameters_before == total - experts + experts * top_k // families.EXPERTS
    assert report.active_parameters_after == total - experts + left * top_k // families.EXPERTS


@pytest.mark.parametrize("family", FUSED)
def test_single_weights_follow_the_layouts_inputs(family):
    model = apply_pruning(
        families.build(family), WandaConfig(structure="2:4", target_modules=["experts"]), tiny.token_ids()
    )
    for layer in routed_layers(model):
        for slot in (layer.slots()[0], layer.slots()[-1]):
            assert layer.flags.matrices(slot.tensor).unflatten(-1, (-1, 4)).count_nonzero(-1).eq(2).all()


@pytest.mark.parametrize("family", families.installed("gpt_oss", "nemotron_h", "switch_transformers"))
@pytest.mark.parametrize(
    "config", [GateConfig(**UNITS, scope="layer"), IMPConfig(**UNITS, rounds=1, save_rounds=False)]
)
def test_training_methods(family, config, tmp_path):
    model = apply_pruning(families.build(family), config)
    trainers.train(model, tmp_path, steps=4)
    report = pruning_report(assert_reloads(model.eval(), needs_plugin=True))
    assert report.sparsity == 0.5
    assert report.active_parameters_before == pruning_report(families.build(family)).active_parameters_before


@pytest.mark.parametrize("layout", ["masked", "compact"])
def test_lora_on_transposed_experts_keeps_the_zeros(layout, tmp_path):
    model = apply_pruning(families.build("gpt_oss"), RandomConfig(**UNITS, layout=layout))
    report, before = pruning_report(model), tiny.logits(model)
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    adapted = peft.get_peft_model(model, lora)
    trainers.train(adapted, tmp_path, steps=2, remove_unused_columns=False)
    assert pruning_report(adapted) == report
    unmerged = tiny.logits(adapted.eval())
    merged = adapted.merge_and_unload()
    torch.testing.assert_close(tiny.logits(merged), unmerged)
    assert pruning_report(merged) == report and not torch.allclose(unmerged, before)


class ListedBlock(nn.Module):
    """Experts as remote code holds them."""

    def __init__(self, config):
        super().__init__()
        mlp = transformers.models.llama.modeling_llama.LlamaMLP
        self.gate, self.top_k = nn.Linear(config.hidden_size, 4), 2
        self.experts, self.shared_experts = nn.ModuleList(mlp(config) for _ in range(4)), mlp(config)

    def forward(self, x):
        weights, index = self.gate(x).softmax(-1).topk(self.top_k)
        total = self.shared_experts(x)
        for number, expert in enumerate(self.experts):
            rows = (index == number).any(-1)
            total[rows] += expert(x[rows]) * weights[index == number][:, None]
        return total


class ListedForCausalLM(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = ListedBlock(config)


def listed():
    return ListedForCausalLM(tiny.build("llama").config).eval()


def test_a_list_of_experts_is_one_layer_and_spares_the_shared_one():
    masked, compact = (
        apply_pruning(listed(), FisherConfig(**UNITS, layout=layout), tiny.token_ids())
        for layout in ("masked", "compact")
    )
    torch.testing.assert_close(tiny.logits(compact), tiny.logits(masked))
    rows = pruning_report(assert_reloads(compact, needs_plugin=True)).layers
    assert [row.name for row in rows] == ["model.layers.0.mlp.experts", "model.layers.1.mlp.experts"]
    assert len({width for row in rows for width in row.widths}) > 1
    assert compact.model.layers[0].mlp.shared_experts.up_proj.out_features == 48


def test_one_expert_of_a_list_can_be_spared():
    model = apply_pruning(listed(), RandomConfig(**UNITS, scope="layer", exclude_modules=["experts.1"]))
    assert [expert.up_proj.out_features for expert in model.model.layers[1].mlp.experts] == [24, 48, 24, 24]


def add_norm(experts):
    experts.inner_norm = nn.RMSNorm(families.WIDTH)


def normalise_in_the_gate(experts):
    experts.act_fn = nn.RMSNorm(families.WIDTH, elementwise_affine=False)


def mix_in_the_gate(experts):
    experts.act_fn = nn.Softmax(-1)


def add_scales(experts):
    experts.down_proj_scales = nn.Parameter(torch.ones(3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (add_norm, "inner_norm .* may span the atoms"),
        (normalise_in_the_gate, "spans the atoms"),
        (mix_in_the_gate, "spans the atoms"),
        (add_scales, "load them dequantized"),
    ],
)
def test_what_the_flags_do_not_explain_is_refused_before_calibration(change, message):
    model = families.build("qwen3_moe")
    change(model.model.layers[1].mlp.experts)
    with pytest.raises(PruningError, match=f"layers.1.mlp.experts.*{message}"):
        apply_pruning(model, FisherConfig(**UNITS), "no such file.txt")


def test_only_what_format_1_cannot_hold_is_written_as_format_2(tmp_path):
    for family, version in (("qwen3_moe", 1), ("switch_transformers", 1), ("gpt_oss", 2), ("nemotron_h", 2)):
        apply_pruning(families.build(family), RandomConfig(**UNITS)).save_pretrained(tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format_version"] == version


def test_a_checkpoint_of_the_first_release_loads_and_prunes_on(tmp_path):
    model = apply_pruning(tiny.build("qwen3_moe"), FisherConfig(**UNITS), tiny.token_ids())
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    record, layout = config["hf_prune"], config["quantization_config"]
    del record["experts"], record["configs"][0]["routing"], record["configs"][0]["keep_experts"]
    del layout["expert_counts"], layout["child_routing"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = tiny.load("qwen3_moe", tmp_path)
    assert pruning_report(loaded) == pruning_report(model)
    assert pruning_report(apply_pruning(loaded, RandomConfig(**UNITS | {"sparsity": 0.75}))).sparsity == 0.75
