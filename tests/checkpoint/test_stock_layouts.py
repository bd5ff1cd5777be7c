"""Masked and portable checkpoints, which transformers itself loads, with and without the import."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from hf_prune import MagnitudeConfig, PruningError, apply_pruning, pruning_report, restore_shapes
from tests import tiny

UNITS = {"sparsity": 0.5, "structure": "unit", "group_size": 4}
MODELS = {
    "masked": lambda: apply_pruning(tiny.build("qwen3_moe"), MagnitudeConfig(sparsity=0.5)),
    "masked units": lambda: apply_pruning(tiny.build("qwen3_moe"), MagnitudeConfig(layout="masked", **UNITS)),
    "portable": lambda: apply_pruning(tiny.build("qwen3_moe"), MagnitudeConfig(layout="portable", **UNITS)),
    "restored": lambda: restore_shapes(apply_pruning(tiny.build("qwen3_moe"), MagnitudeConfig(**UNITS))),
}


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kind", ["masked", "masked units"])
def test_a_loaded_masked_model_keeps_its_zeros_in_any_loop(kind, tmp_path):
    MODELS[kind]().save_pretrained(tmp_path)
    with torch.inference_mode():
        tiny.load("qwen3_moe", tmp_path)
    model = tiny.load("qwen3_moe", tmp_path)
    before = tiny.snapshot(model)
    model(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    assert not tiny.same_state(model, before)
    assert all(torch.equal(tensor == 0, before[name] == 0) for name, tensor in model.state_dict().items())
    assert pruning_report(model).sparsity == 0.5


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("part", ["0.self_attn.o_proj", "lm_head", "experts.1.up_proj", "experts.0.down_proj"])
def test_a_missing_tensor_raises(kind, part, tmp_path):
    MODELS[kind]().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop(next(name for name in tensors if part in name)))
    with pytest.raises(PruningError, match=r"lacks|implies"):
        tiny.load("qwen3_moe", tmp_path)


def test_a_tensor_of_another_shape_raises(tmp_path):
    MODELS["portable"]().save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}))
    with pytest.raises(PruningError, match=r"model\.norm\.weight is \[3\]"):
        tiny.load("qwen3_moe", tmp_path, ignore_mismatched_sizes=True)


@pytest.mark.parametrize("layout", ["masked", "compact"])
def test_a_new_head_may_be_missing_or_of_another_size(layout, tmp_path):
    model = transformers.BertForMaskedLM(tiny.build("bert").config)
    apply_pruning(model, MagnitudeConfig(sparsity=0.5, layout=layout)).save_pretrained(tmp_path)
    tiny.load("bert", tmp_path).save_pretrained(tmp_path)
    loaded = tiny.load("bert", tmp_path, num_labels=7, ignore_mismatched_sizes=True)
    assert tiny.same_state(loaded.bert.encoder, model.bert.encoder.state_dict())


def test_without_the_import_masked_adapters_are_refused_and_unpruned_models_do_the_same(tmp_path, run_python):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    MODELS["masked"]().save_pretrained(tmp_path / "masked")
    adapted = peft.get_peft_model(tiny.load("qwen3_moe", tmp_path / "masked"), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    assert lora.to_dict()["init_lora_weights"] is False
    tiny.build("llama").save_pretrained(tmp_path / "dense")
    edit_tensors(tmp_path / "dense", lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight"))
    edit_tensors(tmp_path / "dense", lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"][::2].zero_())
    code = """
import sys, pathlib, peft, pytest, torch
from tests import tiny
folder = pathlib.Path(sys.argv[1])

def use_an_unpruned_model():
    torch.manual_seed(0)
    model, info = tiny.load("llama", folder / "dense", output_loading_info=True)
    model(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    model.save_pretrained(folder / "out")
    lora = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "out" / "adapter")
    modules = [(type(module), sorted(vars(module)), type(module._parameters)) for module in model.modules()]
    files = {file: file.read_bytes() for file in (folder / "out").rglob("*.*")}
    return info, modules, files, tiny.logits(model).tolist()

with pytest.raises(ValueError, match="import hf_prune"):
    peft.PeftModel.from_pretrained(tiny.load("qwen3_moe", folder / "masked"), folder / "adapter")
with pytest.raises(ValueError, match="import hf_prune"):
    tiny.load("qwen3_moe", folder / "adapter")
use_an_unpruned_model()  # peft updates the card that it finds
before = use_an_unpruned_model()
assert "hf_prune" not in sys.modules
import hf_prune
torch.save(tiny.logits(tiny.load("qwen3_moe", folder / "adapter")), folder / "logits.pt")
assert use_an_unpruned_model() == before
"""
    run_python("-c", code, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), tiny.logits(adapted))


def test_a_masked_adapter_stays_marked_and_refuses_a_model_without_masks(tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(MODELS["masked"](), lora).save_pretrained(tmp_path / "first")
    peft.PeftModel.from_pretrained(MODELS["masked"](), tmp_path / "first").save_pretrained(tmp_path / "second")
    assert "hf_prune" in json.loads((tmp_path / "second" / "adapter_config.json").read_text())["init_lora_weights"]
    for model in (tiny.build("qwen3_moe"), MODELS["portable"]()):
        with pytest.raises(ValueError, match="masked"):
            peft.PeftModel.from_pretrained(model, tmp_path / "second")
