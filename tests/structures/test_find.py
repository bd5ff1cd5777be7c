import pytest
import torch
import transformers
from torch import nn

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning, pruning_report
from tests import tiny


def pruned_names(model, **settings):
    return [row.name for row in pruning_report(apply_pruning(model, MagnitudeConfig(sparsity=0.5, **settings))).layers]


def test_defaults_spare_embeddings_head_routers_and_shared_experts():
    names = " ".join(pruned_names(tiny.build("laguna")))
    assert all(part in names for part in ("q_proj", "layers.0.mlp.gate_proj", "experts.gate_up_proj"))
    assert not any(part in names for part in ("embed", "lm_head", "mlp.gate.", "shared"))
    assert not any("classifier" in name or "embed" in name for name in pruned_names(tiny.build("vit")))


def test_units_of_an_moe_are_its_routed_experts_unless_named():
    units = {"structure": "unit", "group_size": 4}
    assert pruned_names(tiny.build("laguna"), **units) == ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
    assert pruned_names(tiny.build("laguna"), target_modules=["layers.1"], **units) == ["model.layers.1.mlp.experts"]
    assert len(pruned_names(tiny.build("laguna"), target_modules=["experts", "shared_experts"], **units)) == 4


def test_names_and_regular_expressions_work_as_in_peft():
    assert len(pruned_names(tiny.build("llama"), target_modules=["q_proj", "v_proj"])) == 4
    assert pruned_names(tiny.build("llama"), target_modules=r".*1\.mlp\.up_proj") == [
        "model.layers.1.mlp.up_proj.weight"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_modules": ["q_proj", "k_prj"]}, "Did you mean 'k_proj'"),
        ({"exclude_modules": ["layers.7"]}, "matches nothing"),
        ({"target_modules": []}, "Nothing in this model"),
        ({"target_modules": ["lm_head"]}, "tied"),
        ({"structure": "2:5", "sparsity": 0.6}, "multiple of 5"),
    ],
)
def test_what_cannot_be_done_is_never_skipped(settings, message):
    with pytest.raises(PruningError, match=message):
        apply_pruning(tiny.build("llama"), MagnitudeConfig(**{"sparsity": 0.5, **settings}))


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda weight: weight.to(torch.float8_e4m3fn), "quantized"),
        (lambda weight: weight.to("meta"), "not loaded"),
        (lambda weight: weight * torch.nan, "NaN"),
    ],
)
def test_unusable_experts_are_refused_before_calibration(convert, message):
    model = tiny.build("qwen3_moe")
    experts = model.model.layers[1].mlp.experts
    experts.down_proj = nn.Parameter(convert(experts.down_proj.detach()))
    with pytest.raises(PruningError, match=f"layers.1.mlp.experts.*{message}"):
        apply_pruning(model, FisherConfig(sparsity=0.5, group_size=4), "no such file.txt")


@pytest.mark.parametrize("structure", ["unit", "weight"])
def test_experts_in_a_layout_of_their_own_are_refused_by_name(structure):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "kv_channels": 8, "vocab_size": 99}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("jetmoe", **sizes))
    with pytest.raises(PruningError, match="layout of its own"):
        apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure=structure))


def test_a_norm_across_the_hidden_units_is_refused_by_name():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model("bitnet", num_hidden_layers=1, **sizes)
    with pytest.raises(PruningError, match="ffn_sub_norm"):
        apply_pruning(transformers.AutoModel.from_config(config), MagnitudeConfig(sparsity=0.5, structure="unit"))


def test_a_model_that_shares_the_config_is_unaffected():
    model = tiny.build("llama")
    twin = type(model)(model.config)
    apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit", layout="portable"))
    assert (model.config.intermediate_size, model.model.config.intermediate_size) == (24, 24)
    assert twin.config.intermediate_size == 48
    assert not hasattr(twin.config, "hf_prune")


def test_a_part_or_a_wrapper_of_a_model_is_refused(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    model, config = tiny.load("llama", tmp_path), MagnitudeConfig(sparsity=0.5, structure="unit")
    for other, message in ((model.model, "Pass the whole model"), (nn.Sequential(model), "at '0' itself")):
        with pytest.raises(PruningError, match=message):
            apply_pruning(other, config)
    assert pruning_report(apply_pruning(transformers.AutoModel.from_pretrained(tmp_path), config)).sparsity == 0.5


def test_a_dense_models_shared_mlp_is_its_mlp():
    sizes = {
        "hidden_size": 32,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 2,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
    }
    config = transformers.AutoConfig.for_model(
        "granitemoehybrid", num_local_experts=0, layer_types=["attention"], vocab_size=99, **sizes
    )
    assert pruned_names(transformers.AutoModel.from_config(config), structure="unit") == ["layers.0.shared_mlp"]
