"""Each private corner of transformers that hf_prune leans on."""

import gc
import pickle
import weakref

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from safetensors.torch import load_file
from transformers import TrainerCallback, TrainerControl
from transformers.trainer_callback import CallbackHandler

from hf_prune import RandomConfig, apply_pruning
from hf_prune.structures.routed import routed_layers
from hf_prune.support import internals, shadows
from tests import families, tiny


def test_the_gate_function_is_the_familys_and_holds_no_weights():
    experts = tiny.build("qwen3_moe").model.layers[0].mlp.experts
    gate, weight = internals.gate_function(experts), weakref.ref(experts.gate_up_proj)
    del experts
    gc.collect()
    assert weight() is None
    x = torch.randn(3, 10)
    assert torch.equal(gate(x), torch.nn.functional.silu(x[:, :5]) * x[:, 5:])


@pytest.mark.parametrize("family", families.installed("ergo", "muse_spark"))
def test_the_post_norm_is_the_familys_and_follows_its_weights(family):
    experts = routed_layers(families.build(family))[0].module
    norm, x, ids = internals.post_norm_function(experts), torch.randn(3, 32), torch.tensor([0, 5, 5])
    before = norm(x, ids)
    experts.post_expert_norm.weight.data.normal_()
    assert norm(x, ids).shape == x.shape and not torch.allclose(norm(x, ids), before)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "vit"])
def test_saved_names_convert_back(family, tmp_path):
    model = tiny.build(family)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert not saved.keys() <= model.state_dict().keys()
    internals.to_model_names(model, saved)
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in saved.items())
    internals.set_weight_conversions(model, [])
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == saved.keys()


def test_a_loaded_model_is_not_quantized_and_uses_stock_experts_where_it_can(tmp_path):
    config = RandomConfig(sparsity=0.5, structure="unit", group_size=4, exclude_modules=["layers.0"])
    apply_pruning(tiny.build("qwen3_moe"), config).save_pretrained(tmp_path)
    model = tiny.load("qwen3_moe", tmp_path)
    assert model.get_experts_implementation() == tiny.build("qwen3_moe").get_experts_implementation()
    assert model.half().dtype == torch.float16
    assert not hasattr(model, "hf_quantizer")


def test_optional_keys_are_a_list_of_patterns():
    assert all(isinstance(pattern, str) for pattern in internals.optional_key_patterns(tiny.build("gpt2")))


def test_a_shadow_is_read_in_place_of_a_parameter_and_never_saved_or_copied():
    layer, zeros = torch.nn.Linear(2, 2), torch.zeros(2, 2)
    shadows.allow_shadows(layer)
    with shadows.shadowed(layer, {"weight": zeros}):
        assert layer.weight is zeros
        assert layer.state_dict()["weight"].any() and pickle.loads(pickle.dumps(layer)).weight.any()
    assert layer.weight.any()


def test_a_callback_can_move_to_the_front():
    class Eager(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            internals.call_first(self)

    handler = CallbackHandler([TrainerCallback(), Eager()], None, None, None, None)
    handler.on_train_begin(None, None, TrainerControl())
    assert [type(callback) for callback in handler.callbacks] == [Eager, TrainerCallback]


def test_a_loaded_model_can_be_drawn_afresh(tmp_path):
    tiny.build("bert").save_pretrained(tmp_path)
    model = tiny.load("bert", tmp_path)
    before = model.classifier.weight.clone()
    internals.reinitialise(model)
    assert not torch.equal(model.classifier.weight, before)


def test_import_is_light_and_changes_no_setting(run_python):
    code = """
import os, sys, torch
settings = lambda: (torch.get_num_threads(), torch.backends.mkldnn.enabled, torch.is_grad_enabled())
torch.set_num_threads(1)
before = settings()
from transformers import LlamaForCausalLM, TrainerCallback
known = set(sys.modules)
import hf_prune
assert not {"numba", "datasets", "peft", "matplotlib"} & (set(sys.modules) - known)
from tests import tiny
config = hf_prune.RandomConfig(sparsity=0.5, structure="unit", group_size=4)
model = hf_prune.apply_pruning(tiny.build("granitemoe"), config)
model.generate(tiny.token_ids(1, 2), max_new_tokens=2)
if hasattr(os, "fork"):  # a forked worker must be able to decode too
    if not os.fork():
        model.generate(tiny.token_ids(1, 2), max_new_tokens=2)
        os._exit(0)
    assert os.wait()[1] == 0
print("numba" in sys.modules, settings() == before)
"""
    assert run_python("-c", code).split() == ["True", "True"]


def test_a_replaced_forward_runs_inside_an_accelerate_hook():
    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    module = add_hook_to_module(torch.nn.Identity(), Doubling())
    with internals.replaced_forward(module, abs):
        assert (module(-3), internals.current_forward(module)) == (6, abs)
    assert module(-3) == -6


def test_device_hooks_tell_what_is_offloaded():
    from accelerate import cpu_offload

    layer = torch.nn.Linear(2, 2)
    assert not internals.device_hooks(layer)
    cpu_offload(layer, "cpu")
    assert [hook.offload for hook in internals.device_hooks(layer)].count(True) == 1


def test_the_attention_implementation_is_the_one_that_was_set():
    model = tiny.build("llama")
    model.set_attn_implementation("eager")
    assert internals.attention_implementation(model) == "eager"


def test_a_file_that_a_model_lacks_is_none(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert internals.optional_file(str(tmp_path), "config.json") == str(tmp_path / "config.json")
    assert internals.optional_file(str(tmp_path), "other.json") is None


def test_a_task_file_is_read_without_importing_its_code(tmp_path):
    (tmp_path / "base.yaml").write_text("task: mine\nprocess_docs: !function absent.prepare")
    (tmp_path / "task.yaml").write_text("include: base.yaml\nnum_fewshot: 2")
    assert internals.read_task_file(tmp_path / "task.yaml", False).items() >= {("task", "mine"), ("num_fewshot", 2)}
