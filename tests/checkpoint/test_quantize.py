"""`quantize`: packed matrices in memory and on disk, against llama.cpp's own reading of the same bytes."""

import copy
import json

import gguf
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from hf_prune import (
    GateConfig,
    MagnitudeConfig,
    PruningError,
    RandomConfig,
    apply_pruning,
    finalize_pruning,
    heal,
    pruning_report,
    quantize,
    restore_shapes,
)
from hf_prune.engine import quantizing
from hf_prune.kernels import cpu_experts, packing
from hf_prune.runtime.experts import CompactExperts
from hf_prune.runtime.packed import PackedLayer, PackedLinear
from hf_prune.structures import layers
from tests import embedders, families, tiny
from tests.checkpoint.test_quantizers import int8
from tests.gpu import layers as expert_layers

UNITS = RandomConfig(sparsity=0.25, structure="unit", group_size=3)
CASES = {
    **{family: (family, UNITS) for family in (*tiny.MOES, "llama", "gpt2", "bert", "vit", "t5", "bart", "whisper")},
    "portable": ("granitemoe", RandomConfig(sparsity=0.25, structure="expert", layout="portable")),
    "child": ("qwen3_moe", RandomConfig(sparsity=0.25, structure="unit", group_size=4, routing="child")),
    "bitmask": ("qwen2", MagnitudeConfig(sparsity=0.6, layout="compact")),
    "masked": ("qwen3_moe", MagnitudeConfig(sparsity=0.5)),
    "sublayers": ("bert", RandomConfig(sparsity=0.5, structure=["head", "layer"])),
}


def pruned(case, **changes):
    family, config = CASES[case]
    return family, apply_pruning(tiny.build(family, **changes), config)


def as_llama_cpp_reads(packed, columns):
    kind = next(kind for kind, size in packing.BLOCK_BYTES.items() if size == packed.shape[-1])
    return torch.from_numpy(gguf.dequantize(packed.flatten(1).numpy(), gguf.GGMLQuantizationType[kind]))[:, :columns]


def with_rounded_weights(plain, quantized):
    """The plain model, given the values that the quantized one holds."""
    for name, module in quantized.named_modules():
        if isinstance(module, PackedLayer):
            layers.matrix(plain.get_submodule(name)).copy_(as_llama_cpp_reads(module.packed_weight, module.columns))
        elif isinstance(module, CompactExperts):
            twin = copy.deepcopy(module)
            for attribute in ("gate_up_proj", "down_proj"):
                values = as_llama_cpp_reads(getattr(module, attribute), plain.config.hidden_size)
                setattr(twin, attribute, torch.nn.Parameter(values))
            plain.set_submodule(name, twin)
    return plain


@given(
    st.sampled_from(list(packing.BLOCK_BYTES)),
    st.integers(1, 9),
    st.integers(1, 130),
    st.integers(-9, 3),
    st.integers(1, 12),
)
def test_every_way_to_read_a_matrix_agrees_with_llama_cpp(kind, rows, columns, power, tokens):
    torch.manual_seed(rows)
    packed = packing.pack(torch.randn(rows, columns) * 10.0**power, kind)
    expected, x = as_llama_cpp_reads(packed, columns), torch.randn(tokens, columns)
    assert torch.equal(packing.unpack(packed, columns, torch.float32), expected)
    assert torch.equal(packing.reference_unpack(packed)[:, :columns], expected)
    layer = PackedLinear(torch.nn.Parameter(packed, requires_grad=False), columns, torch.float32, None)
    torch.testing.assert_close(layer(x), x @ expected.T, atol=1e-4 * 10.0**power, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", packing.BLOCK_BYTES)
@pytest.mark.parametrize("kind", expert_layers.KINDS)
def test_the_cpu_kernel_equals_the_reference_forward(kind, block, dtype):
    layer = expert_layers.build([1, 70, 19], 96, kind, dtype, "cpu", block)
    hidden, index, weights = expert_layers.route(layer, 5, 2, 96, dtype)
    expert_layers.check(cpu_experts.decode, layer, hidden, index.contiguous(), weights)


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("case", CASES)
def test_it_computes_with_the_rounded_weights_and_reloads_exactly(case, precision, tmp_path):
    family, model = pruned(case)
    plain, before = copy.deepcopy(model), pruning_report(model)
    assert quantize(model, precision) is model
    logits = tiny.logits(model)
    assert 0 < (logits - tiny.logits(plain)).norm() / logits.norm() < (0.1 if precision == "int8" else 0.6)
    torch.testing.assert_close(logits, tiny.logits(with_rounded_weights(plain, model)), atol=1e-4, rtol=1e-4)

    model.save_pretrained(tmp_path)
    loaded, report = tiny.load(family, tmp_path), pruning_report(model)
    assert tiny.same_state(loaded, tiny.snapshot(model)) and torch.equal(tiny.logits(loaded), logits)
    assert pruning_report(loaded) == report and report.layers == before.layers
    assert 0 < (tmp_path / "model.safetensors").stat().st_size - report.bytes_after < 16_000
    assert report.bytes_after < 0.85 * before.bytes_after
    assert json.loads((tmp_path / "config.json").read_text())["hf_prune"]["format_version"] == 4
    loaded.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "family", families.installed("gpt_oss", "nemotron_h", "llama4_text", "deepseek_v3", "switch_transformers")
)
def test_other_layouts_of_experts(family, tmp_path):
    model = apply_pruning(families.build(family), RandomConfig(sparsity=0.25, structure="unit", group_size=2))
    before = tiny.logits(model)
    quantize(model, "int8").save_pretrained(tmp_path)
    assert 0 < (tiny.logits(model) - before).norm() / before.norm() < 0.2
    loaded = type(model).from_pretrained(tmp_path)
    assert tiny.same_state(loaded, tiny.snapshot(model))
    torch.testing.assert_close(tiny.logits(loaded), tiny.logits(model))


def test_experts_get_four_bits_routers_none_and_the_rest_eight():
    _, model = pruned("granitemoe", num_local_experts=32)
    kinds = quantize(model, "int4").config.quantization_config.packed
    assert {name for name, kind in kinds.items() if kind == "Q4_0"} == {
        f"layers.{n}.block_sparse_moe.experts" for n in (0, 1)
    }
    assert {kinds["embed_tokens"], kinds["layers.0.self_attn.q_proj"]} == {"Q8_0"}
    assert model.lm_head.packed_weight is model.model.embed_tokens.packed_weight
    assert not any("router" in name for name in kinds)


def test_the_first_of_sixteen_layers_of_experts_keeps_eight_bits():
    kinds = quantize(pruned("granitemoe", num_hidden_layers=16)[1], "int4").config.quantization_config.packed
    assert [kinds[f"layers.{n}.block_sparse_moe.experts"] for n in range(3)] == ["Q8_0", "Q4_0", "Q4_0"]


def test_it_generates_casts_and_copies():
    _, model = pruned("granitemoe")
    quantize(model, "int8")
    prompt, options = tiny.token_ids(1, 12), {"max_new_tokens": 5, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), model.generate(prompt, use_cache=False, **options))
    twin = copy.deepcopy(model)
    assert torch.equal(tiny.logits(twin), tiny.logits(model))
    packed = model.lm_head.packed_weight.clone()
    assert tiny.logits(model.to(torch.bfloat16)).dtype == model.lm_head.weight.dtype == torch.bfloat16
    assert torch.equal(model.lm_head.packed_weight, packed)


def test_gradients_pass_through_it():
    _, model = pruned("qwen3_moe")
    plain = with_rounded_weights(copy.deepcopy(model), quantize(model, "int4"))
    for each in (model, plain):
        each(tiny.token_ids(1, 3), labels=tiny.token_ids(1, 3)).loss.backward()
    torch.testing.assert_close(*(each.model.layers[0].input_layernorm.weight.grad for each in (model, plain)))


def nan_weights():
    _, model = pruned("llama")
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("build", "precision", "message"),
    [
        (lambda: pruned("llama")[1], "int3", "int8"),
        (lambda: tiny.build("llama"), "int8", "pruning is finished"),
        (lambda: apply_pruning(tiny.build("llama"), GateConfig(sparsity=0.5)), "int8", "pruning is finished"),
        (lambda: quantize(pruned("llama")[1], "int8"), "int4", "is quantized"),
        (nan_weights, "int8", "layers.1.mlp.up_proj: its weight holds NaN"),
    ],
)
def test_refusals_change_nothing(build, precision, message):
    model = build()
    modules, config = list(model.modules()), model.config.to_json_string()
    with pytest.raises(PruningError, match=message):
        quantize(model, precision)
    assert list(model.modules()) == modules and model.config.to_json_string() == config


def test_a_failure_half_way_is_undone(monkeypatch):
    _, model = pruned("masked")
    state, config = tiny.snapshot(model), model.config.to_json_string()
    monkeypatch.setattr(quantizing, "note_packed", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quantize(model, "int4")
    assert tiny.same_state(model, state) and model.config.to_json_string() == config


def test_what_needs_plain_weights_says_so(tmp_path):
    family, model = pruned("granitemoe")
    quantize(model, "int4").save_pretrained(tmp_path)
    for action in (
        lambda: apply_pruning(model, RandomConfig(sparsity=0.5, structure="unit")),
        lambda: restore_shapes(model),
        lambda: heal(model, tiny.build(family), tiny.token_ids()),
        lambda: tiny.load(family, tmp_path, quantization_config=int8()),
    ):
        with pytest.raises(PruningError, match="quantize"):
            action()
    assert finalize_pruning(model) is model


def test_an_embedder_loads_again(tmp_path):
    embedder = quantize(apply_pruning(embedders.build(tmp_path / "plain"), UNITS), "int8")
    embedder.save_pretrained(str(tmp_path / "packed"))
    assert (type(embedder)(str(tmp_path / "packed")).encode("Some text.") == embedder.encode("Some text.")).all()


def test_a_classifier_stays_plain_and_can_be_replaced(tmp_path):
    family, model = pruned("vit", num_labels=40)
    quantize(model, "int8").save_pretrained(tmp_path)
    loaded = tiny.load(family, tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert loaded.classifier.weight.requires_grad and tiny.logits(loaded).abs().max() < 10


def test_layers_that_float16_would_overflow_stay_in_float32(tmp_path):
    family, model = pruned("t5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 2e5
    model.save_pretrained(tmp_path / "plain")
    model = quantize(tiny.load(family, tmp_path / "plain", dtype=torch.float16), "int8")
    model.save_pretrained(tmp_path / "packed")
    assert torch.equal(tiny.logits(tiny.load(family, tmp_path / "packed")), tiny.logits(model))


def test_a_weight_is_unpacked_only_to_compute_with(monkeypatch):
    layer = PackedLinear(torch.nn.Parameter(packing.pack(torch.eye(32), "Q4_0"), False), 32, torch.float32, None)
    assert torch.equal(torch.ones(32) @ layer.weight.T, torch.ones(32))
    monkeypatch.setattr(layer, "unpacked", None)
    assert (layer.weight.dtype, layer.weight.shape) == (torch.float32, (32, 32))


def test_gemmas_scaled_embedding_is_packed_with_its_head(tmp_path):
    settings = tiny.FAMILIES["qwen3"][1]
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("gemma2", **settings))
    plain = copy.deepcopy(apply_pruning(model.eval(), UNITS))
    quantize(model, "int8").save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.lm_head.packed_weight is loaded.model.embed_tokens.packed_weight
    torch.testing.assert_close(
        tiny.logits(loaded), tiny.logits(with_rounded_weights(plain, model)), atol=1e-4, rtol=1e-4
    )


def test_what_could_not_be_packed_is_named():
    _, model = pruned("vit", image_size=64, patch_size=32)
    assert "were not quantized. The largest is vit.embeddings.patch" in str(pruning_report(quantize(model, "int8")))
