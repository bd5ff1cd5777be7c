"""Compact checkpoints loaded through one of transformers' quantizers."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hf_prune import MagnitudeConfig, PruningError, RandomConfig, apply_pruning, pruning_report, restore_shapes
from tests import tiny

UNITS = RandomConfig(sparsity=0.37, structure="unit", exclude_modules=["layers.1"])
COMPACT = {
    "units": ("llama", UNITS),
    "renamed": ("vit", RandomConfig(sparsity=0.37, structure="unit")),
    "experts": ("qwen3_moe", RandomConfig(sparsity=0.37, structure="unit", group_size=3)),
    "bitmask": ("qwen2", MagnitudeConfig(sparsity=0.37, layout="compact")),
}


@register_quantization_config("swapping")
class SwappingConfig(QuantizationConfigMixin):
    def __init__(self, suffix, **_):
        self.quant_method, self.suffix = "swapping", suffix


@register_quantizer("swapping")
class Swapping(HfQuantizer):
    """Puts a copy in the place of each module whose name has the suffix."""

    is_trainable = False

    def is_serializable(self):
        return True

    def _process_model_before_weight_loading(self, model, **_):
        for name, module in list(model.named_modules()):
            if name.endswith(self.quantization_config.suffix):
                model.set_submodule(name, copy.deepcopy(module))

    def _dequantize(self, model, dtype=None):
        return model


def int8():
    return transformers.TorchAoConfig(Int8WeightOnlyConfig())


def save(kind, folder):
    family, config = COMPACT[kind]
    model = apply_pruning(tiny.build(family), config)
    model.save_pretrained(folder)
    return family, model


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", COMPACT)
def test_the_quantizer_works_on_the_pruned_model_and_the_result_reloads_exactly(kind, tmp_path):
    family, model = save(kind, tmp_path / "plain")
    plain = tiny.logits(model)
    quantized = tiny.load(family, tmp_path / "plain", quantization_config=int8())
    quantize_(model, Int8WeightOnlyConfig(), lambda m, name: type(m) is torch.nn.Linear and name != "lm_head")
    assert torch.equal(tiny.logits(quantized), tiny.logits(model)) and not torch.equal(tiny.logits(model), plain)

    quantized.save_pretrained(tmp_path / "int8")
    config = read_config(tmp_path / "int8")
    assert config["quantization_config"]["quant_method"] == "torchao"
    assert config["hf_prune_shapes"] == read_config(tmp_path / "plain")["quantization_config"] | {"bitmasks": []}
    assert config["experts_implementation"] == "hf_prune"
    assert torch.equal(tiny.logits(tiny.load(family, tmp_path / "int8")), tiny.logits(model))


@pytest.mark.parametrize("is_quantized", [False, True])
@pytest.mark.parametrize("damage", ["shape", "missing", "cut"])
def test_a_damaged_checkpoint_raises(damage, is_quantized, tmp_path):
    family, _ = save("units", tmp_path)
    options = {"quantization_config": int8()}
    if is_quantized:
        tiny.load(family, tmp_path, **options).save_pretrained(tmp_path / "int8")
        tmp_path, options = tmp_path / "int8", {}
    config, file = read_config(tmp_path), tmp_path / "model.safetensors"
    if damage == "shape":
        config["hf_prune_shapes" if is_quantized else "quantization_config"]["shapes"] = {}
        (tmp_path / "config.json").write_text(json.dumps(config))
    elif damage == "missing":
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        save_file({k: v.clone() for k, v in load_file(file).items() if "0.mlp.up_proj" not in k}, file, metadata)
    else:
        file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(PruningError, match={"shape": "implies", "missing": "lacks", "cut": "cut short"}[damage]):
        tiny.load(family, tmp_path, **options)


def test_a_quantizer_that_would_change_compact_experts_is_refused(tmp_path):
    family, _ = save("experts", tmp_path)
    by_name = transformers.TorchAoConfig(FqnToConfig({r"re:.*experts\.down_proj": Int8WeightOnlyConfig()}))
    for config in (SwappingConfig("experts"), by_name):
        with pytest.raises(PruningError, match="cannot quantize the compact experts"):
            tiny.load(family, tmp_path, quantization_config=config)


def test_an_unknown_quantizer_is_refused(tmp_path):
    family, _ = save("units", tmp_path)
    config = read_config(tmp_path)
    config |= {"hf_prune_shapes": config["quantization_config"], "quantization_config": {"quant_method": "unknown"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(PruningError, match="does not know"):
        tiny.load(family, tmp_path)


@pytest.mark.parametrize("function", [pruning_report, restore_shapes, lambda model: apply_pruning(model, UNITS)])
def test_what_needs_plain_weights_says_so(function, tmp_path):
    family, _ = save("units", tmp_path)
    model = tiny.load(family, tmp_path, quantization_config=int8())
    before = tiny.logits(model)
    with pytest.raises(PruningError, match="is quantized"):
        function(model)
    assert torch.equal(tiny.logits(model), before)


@pytest.mark.parametrize("layout", ["masked", "portable"])
def test_a_quantized_stock_layout_is_not_reported_as_unpruned(layout, tmp_path):
    config = RandomConfig(sparsity=0.5, structure="unit", layout=layout)
    apply_pruning(tiny.build("llama"), config).save_pretrained(tmp_path)
    with pytest.raises(PruningError, match="is quantized"):
        pruning_report(tiny.load("llama", tmp_path, quantization_config=int8()))


def test_a_pipeline_quantizes_too_and_the_model_takes_adapters(tmp_path):
    family, _ = save("units", tmp_path)
    expected = tiny.logits(tiny.load(family, tmp_path, quantization_config=int8()))
    options = {"tokenizer": tiny.tokenizer(), "model_kwargs": {"quantization_config": int8()}}
    model = transformers.pipeline("text-generation", str(tmp_path), **options).model
    assert torch.equal(tiny.logits(model), expected)
    assert torch.equal(tiny.logits(peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))), expected)


def test_a_dequantized_copy_saves_as_the_plain_model_does(tmp_path):
    family, _ = save("renamed", tmp_path / "plain")
    model = tiny.load(family, tmp_path / "plain", quantization_config=SwappingConfig("proj"))
    model.hf_quantizer = pickle.loads(pickle.dumps(model.hf_quantizer))
    copy.deepcopy(model).dequantize().save_pretrained(tmp_path / "again")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()


def test_other_models_get_their_quantizer_untouched(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    model = tiny.load("llama", tmp_path, quantization_config=int8())
    assert not any(map(callable, vars(model.hf_quantizer).values()))
    assert "hf_prune" not in model.config.to_json_string()


OTHER_QUANTIZERS = {
    "bitsandbytes 8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "bitsandbytes 4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "quanto": lambda: transformers.QuantoConfig("int8"),
}


@pytest.mark.parametrize("quantizer", OTHER_QUANTIZERS)
@pytest.mark.parametrize(("family", "structure"), [("llama", "unit"), ("granitemoe", "unit"), ("bert", "all")])
def test_bitsandbytes_and_quanto_load_a_compact_model_of_default_widths(family, structure, quantizer, tmp_path):
    model = tiny.build(family, hidden_size=128, intermediate_size=512, initializer_range=0.03, num_labels=32)
    apply_pruning(model, RandomConfig(size=0.6, structure=structure)).save_pretrained(tmp_path)
    quantized = tiny.load(family, tmp_path, quantization_config=OTHER_QUANTIZERS[quantizer]())
    assert any(type(module).__module__.startswith(("bitsandbytes", "optimum")) for module in quantized.modules())
    can_save = quantizer != "quanto"  # transformers cannot save its models
    if can_save:  # before it runs, for bitsandbytes then rearranges its weights for the CPU
        quantized.save_pretrained(tmp_path / "quantized")
    logits, expected = tiny.logits(quantized), tiny.logits(model)
    assert 0 < (logits - expected).norm() / expected.norm() < 0.4
    assert not can_save or torch.equal(tiny.logits(tiny.load(family, tmp_path / "quantized")), logits)
