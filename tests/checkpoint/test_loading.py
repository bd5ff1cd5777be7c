import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning
from hf_prune.layouts import bitmask
from hf_prune.workflow.output import output_folder
from tests import tiny

COMPACT = {
    "experts": ("qwen3_moe", FisherConfig(sparsity=0.37, group_size=3)),
    "units": ("llama", FisherConfig(sparsity=0.37, exclude_modules=["layers.1"])),
    "bitmask": ("granitemoe", MagnitudeConfig(sparsity=0.37, layout="compact")),
}
every_kind = pytest.mark.parametrize("kind", COMPACT)


def save(kind, folder, **options):
    family, config = COMPACT[kind]
    model = apply_pruning(tiny.build(family), config, tiny.token_ids())
    model.save_pretrained(folder, **options)
    return family, model


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_new_process_loads_exactly_or_raises(tmp_path, run_python):
    """Portable and masked checkpoints load with no plugin; compact ones raise without it and are exact with it."""
    models = {f"compact-{kind}": save(kind, tmp_path / f"compact-{kind}") for kind in COMPACT}
    for family in tiny.MOES:
        models[f"compact-{family}"] = family, apply_pruning(tiny.build(family), COMPACT["experts"][1], tiny.token_ids())
    for family in ("llama", "qwen2", "phi3", "gpt2", "bert", "distilbert", "vit", "t5", "whisper"):
        config = MagnitudeConfig(sparsity=0.37, structure="unit", layout="portable")
        models[f"stock-{family}"] = family, apply_pruning(tiny.build(family), config)
    models["stock-masked"] = "qwen3_moe", apply_pruning(tiny.build("qwen3_moe"), MagnitudeConfig(sparsity=0.37))
    for name, (_, model) in models.items():
        model.save_pretrained(tmp_path / name)
    code = f"""
import sys, torch, pytest
from tests import tiny
families, folder, logits = { {name: family for name, (family, _) in models.items()} }, sys.argv[1], dict()
for name, family in families.items():
    if name.startswith("stock"):
        logits[name] = tiny.logits(tiny.load(family, folder + "/" + name))
        continue
    with pytest.raises(ValueError, match="hf_prune"):
        tiny.load(family, folder + "/" + name, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError):
        tiny.load(family, folder + "/" + name, experts_implementation="eager")
assert "hf_prune" not in sys.modules
import hf_prune
for name in families.keys() - logits.keys():
    logits[name] = tiny.logits(tiny.load(families[name], folder + "/" + name))
torch.save(logits, folder + "/logits.pt")
"""
    run_python("-c", code, tmp_path)
    logits = torch.load(tmp_path / "logits.pt")
    assert all(torch.equal(logits[name], tiny.logits(model)) for name, (_, model) in models.items())


@every_kind
def test_shards_device_maps_and_other_dtypes(kind, tmp_path):
    family, model = save(kind, tmp_path, max_shard_size="10KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    offloaded = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    offloaded |= {"model.layers.0": "disk", "model.layers.1": "cpu"}
    for options in ({}, {"device_map": "cpu"}, {"device_map": offloaded, "offload_folder": tmp_path / "offload"}):
        assert torch.equal(tiny.logits(tiny.load(family, tmp_path, **options)), tiny.logits(model))
    assert tiny.same_state(tiny.load(family, tmp_path, dtype=torch.bfloat16), model.bfloat16().state_dict())


@every_kind
def test_pipelines_and_other_heads(kind, tmp_path):
    _, model = save(kind, tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path)
    [result] = transformers.pipeline("text-generation", str(tmp_path))(
        "Hi", max_new_tokens=5, do_sample=False, return_tensors=True
    )
    expected = model.generate(**tokenizer("Hi", return_tensors="pt"), max_new_tokens=5, do_sample=False)
    assert result["generated_token_ids"] == expected[0].tolist()
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert tiny.same_state(base, model.model.state_dict())
    base.save_pretrained(tmp_path / "base")
    assert tiny.same_state(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").model, base.state_dict()
    )


@every_kind
def test_any_missing_tensor_raises(kind, tmp_path):
    family, _ = save(kind, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for missing in tensors:
        save_file({k: v for k, v in tensors.items() if k != missing}, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(PruningError, match="lacks the tensor"):
            tiny.load(family, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layout: layout.update(format_version=99), "upgrade hf_prune"),
        (lambda layout: layout["experts"].update({"layers.0.mlp.experts": [10**12] * 4}), "not within"),
        (lambda layout: layout["experts"].update({"layers.0.mlp.experts": [1] * 4}), "its config implies"),
        (lambda layout: layout["experts"].update({"layers.9.mlp.experts": [1] * 4}), "no experts there"),
    ],
)
def test_a_config_that_disagrees_raises(change, message, tmp_path):
    family, _ = save("experts", tmp_path)
    edit_config(tmp_path, lambda config: change(config["quantization_config"]))
    with pytest.raises(PruningError, match=message):
        tiny.load(family, tmp_path, ignore_mismatched_sizes=True)


def test_a_file_cut_short_raises(tmp_path):
    family, _ = save("experts", tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(PruningError, match="cut short"):
        tiny.load(family, tmp_path)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.floats(0, 1),
)
def test_bitmasks_round_trip(shape, dtype, sparsity):
    torch.manual_seed(0)
    tensor = (torch.randn(shape) * (torch.rand(shape) >= sparsity)).to(dtype)
    assert torch.equal(bitmask.unpack(*bitmask.pack(tensor), shape), tensor)


def test_a_half_sparse_bf16_layer_takes_under_57_percent(tmp_path):
    model = apply_pruning(tiny.build("llama", dtype=torch.bfloat16), MagnitudeConfig(structure="2:4", layout="compact"))
    model.save_pretrained(tmp_path)
    stored = sum(t.nbytes for name, t in load_file(tmp_path / "model.safetensors").items() if "0.mlp.up_proj" in name)
    assert stored / model.model.layers[0].mlp.up_proj.weight.nbytes == 0.5625


def test_an_output_folder_is_written_whole_or_not_at_all(tmp_path):
    with output_folder(tmp_path / "out") as folder:
        (folder / "config.json").write_text("first")
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path / "out", overwrite=True) as folder:
        (folder / "config.json").write_text("second")
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert (tmp_path / "out" / "config.json").read_text() == "first"
    for path, overwrite, message in ((tmp_path / "out", False, "--overwrite"), (tmp_path, True, "will not delete")):
        with pytest.raises(PruningError, match=message), output_folder(path, overwrite):
            pass
