import copy

import peft
import pytest
import torch

from hf_prune import GateConfig, MagnitudeConfig, PruningError, apply_pruning, pruning_report
from tests import tiny
from tests.training import trainers

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LORA = {
    "llama": {"target_modules": "all-linear", "lora_dropout": 0.1},
    "gpt2": {"target_modules": ["c_fc", "c_proj"], "fan_in_fan_out": True},
    "qwen3_moe": EXPERTS,
}


@pytest.mark.parametrize("layout", ["masked", "compact"])
@pytest.mark.parametrize("structure", ["weight", "unit"])
@pytest.mark.parametrize("family", LORA)
def test_merging_keeps_the_zeros_and_the_outputs(family, structure, layout, tmp_path):
    model = apply_pruning(
        tiny.build(family), MagnitudeConfig(sparsity=0.5, structure=structure, layout=layout, group_size=1)
    )
    model.save_pretrained(tmp_path / "base")
    before, report = tiny.snapshot(model), pruning_report(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **LORA[family]))
    trainers.train(adapted, tmp_path, steps=3)
    adapted.save_pretrained(tmp_path / "adapter")
    assert pruning_report(adapted) == report
    unmerged = tiny.logits(adapted.eval())
    again = peft.PeftModel.from_pretrained(tiny.load(family, tmp_path / "base"), tmp_path / "adapter")
    for merged in (copy.deepcopy(adapted).merge_and_unload(), again.merge_and_unload()):
        torch.testing.assert_close(tiny.logits(merged), unmerged)
        for name, tensor in merged.state_dict().items():
            assert torch.equal(tensor == 0, before[name] == 0)
            if name.endswith(("down_proj", "down_proj.weight", "c_fc.weight")):
                assert not torch.equal(tensor, before[name])
    merged.save_pretrained(tmp_path / "merged")
    assert tiny.same_state(tiny.load(family, tmp_path / "merged"), merged.state_dict())


def test_convolutions_too():
    model = apply_pruning(tiny.build("resnet"), MagnitudeConfig(sparsity=0.5))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["convolution"], init_lora_weights=False))
    unmerged = tiny.logits(adapted.eval())
    merged = adapted.merge_and_unload()
    torch.testing.assert_close(tiny.logits(merged), unmerged, atol=1e-4, rtol=1e-4)
    assert pruning_report(merged).sparsity == 0.5


def test_an_unpruned_model_gets_plain_lora():
    apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    adapted = peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    assert type(adapted.model.model.layers[0].self_attn.q_proj) is peft.tuners.lora.Linear


def test_what_would_lose_zeros_or_gates_is_refused(tmp_path):
    masked = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    with pytest.raises(PruningError, match="DoRA"):
        peft.get_peft_model(masked, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    gated = peft.get_peft_model(
        apply_pruning(tiny.build("llama"), GateConfig(l1=1)), peft.LoraConfig(target_modules=["q_proj"])
    )
    with pytest.raises(PruningError, match="finalize_pruning before adding adapters"):
        trainers.train(gated, tmp_path)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoHaConfig(target_modules=["q_proj"]), "Only plain LoRA"),
        (peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa"), "zeros are lost"),
    ],
)
def test_other_ways_to_lose_zeros_raise(config, message):
    with pytest.raises(PruningError, match=message):
        peft.get_peft_model(apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5)), config)


def test_an_adapter_does_not_name_the_unpruned_model_as_its_base(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "dense")
    model = apply_pruning(tiny.load("llama", tmp_path / "dense"), MagnitudeConfig(sparsity=0.5))
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    assert not peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path
