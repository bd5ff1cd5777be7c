"""What the commands write, carry over and replace."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import HfApi
from safetensors.torch import load_file, save_file

from hf_prune import GradualConfig, MagnitudeConfig, apply_pruning, pruning_report
from hf_prune.cli.main import main
from hf_prune.hub import push
from tests import tiny

TEXT = "The quick brown fox jumps over the lazy dog; 0123456789.\n" * 20
MEASURE = ["--eval-text=text.txt", "--eval-samples=2", "--eval-length=16", "--no-speed"]
RECIPE = """
model: %s
pruning: {method: magnitude, sparsity: 0.5}
evaluation: {speed: false}
runs: {a: {}, b: {}}
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny.build("llama"), tiny.tokenizer()):
        part.save_pretrained("model")
    (tmp_path / "text.txt").write_text(TEXT)


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def command(kind, model="model"):
    if kind == "run":
        with open("recipe.yaml", "w") as file:
            file.write(RECIPE % model)
    return {
        "prune": ["prune", model, "--method=magnitude", "--sparsity=0.5"],
        "sweep": ["sweep", model, "--methods=magnitude", "--sparsities=0.5", *MEASURE],
        "run": ["run", "recipe.yaml"],
    }[kind] + ["--output=out", "--overwrite"]


@pytest.mark.parametrize("kind", ["prune", "sweep", "run"])
def test_overwrite_keeps_what_the_user_put_there(kind, tmp_path):
    assert main(command(kind)) == 0
    mine = {"thesis.tex": "mine", "a/notes.txt": "mine", "figures/results.json": "{}", "pruning-mine.png": "mine"}
    write(tmp_path / "out", mine)
    shutil.copytree("model", "out/base")
    assert main(command(kind, "out/base")) == 0
    assert {name: (tmp_path / "out" / name).read_text() for name in mine} == mine
    assert contents(tmp_path / "out" / "base") == contents(tmp_path / "model")


@pytest.mark.parametrize("kind", ["prune", "sweep", "run"])
@pytest.mark.parametrize("name", ["config.json", "results.json"])
def test_overwrite_refuses_a_folder_of_someone_elses(kind, name, tmp_path, capsys):
    write(tmp_path / "out", {name: '{"theme": "dark"}', "thesis.tex": "mine"})
    before = contents(tmp_path / "out")
    assert main(command(kind)) == 1
    assert "will not delete" in capsys.readouterr().err and contents(tmp_path / "out") == before


@pytest.mark.parametrize("kind", ["prune", "sweep", "run"])
@pytest.mark.parametrize("linked", [False, True])
def test_overwrite_never_replaces_the_source_model(kind, linked, tmp_path, capsys):
    shutil.copytree("model", "out")
    (tmp_path / "links").mkdir()
    for file in (tmp_path / "out").iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    assert main(command(kind, "links" if linked else "out")) == 1
    assert "This run reads" in capsys.readouterr().err and contents(tmp_path / "out") == contents(tmp_path / "model")


def test_overwrite_never_replaces_the_runs_data(tmp_path, capsys):
    shutil.copytree("model", "out")
    write(tmp_path / "out", {"vocab.txt": TEXT, "calibration.txt": TEXT})
    wanda = [*command("prune"), "--method=wanda", "--set=calibration_samples=2", "--set=calibration_length=16"]
    for options in (["--calibration=out/vocab.txt"], ["--calibration=text.txt", "--eval-text=out/vocab.txt"]):
        assert main([*wanda, *options]) == 1
        assert "out/vocab.txt" in capsys.readouterr().err
    assert main([*wanda, "--calibration=out/calibration.txt"]) == 0
    assert (tmp_path / "out" / "calibration.txt").read_text() == TEXT


def test_overwrite_leaves_nothing_of_the_earlier_output_but_an_authors_words(tmp_path):
    out = tmp_path / "out"
    write(tmp_path / "model", {"LICENSE": "first"})
    assert main(command("run")) == 0
    write(out, {"a/README.md": (out / "a" / "README.md").read_text() + "My words."})
    (tmp_path / "model" / "LICENSE").unlink()
    assert main([*command("run"), "--only=a"]) == 0
    assert "My words." in (out / "a" / "README.md").read_text()
    assert not (out / "b").exists() and not (out / "a" / "LICENSE").exists()


def test_overwrite_refuses_to_replace_or_mix_with_a_file_of_the_users(tmp_path, capsys):
    out = tmp_path / "out"
    assert main(command("prune")) == 0
    write(out, {"LICENSE": "mine"})
    write(tmp_path / "model", {"LICENSE": "theirs"})
    before = contents(out)
    assert main(command("prune")) == 1
    assert "LICENSE is in the way" in capsys.readouterr().err and contents(out) == before
    assert list(tmp_path.glob("out-unfinished-*/results/model.safetensors"))
    write(out, {"adapter_config.json": "{}"})
    assert main(command("prune")) == 1
    assert "adapter_config.json" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_a_sentence_transformer_stays_one(source, hub, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    for part in (tiny.build("bert").bert, tiny.tokenizer()):
        part.save_pretrained("bert")
    parts = [modules.Transformer("bert"), modules.Pooling(32, "cls"), modules.Dense(32, 8), modules.Normalize()]
    original = library.SentenceTransformer(modules=parts, device="cpu", prompts={"query": "Q: "})
    original.save("base", create_model_card=False)
    dense = tmp_path / "base" / "2_Dense"
    torch.save(load_file(dense / "model.safetensors"), dense / "pytorch_model.bin")
    (dense / "model.safetensors").unlink()
    behind = ["onnx/model.onnx", "openvino/config.json", "tf_model.h5", "license_keys.csv", "1_Pooling/data.jsonl"]
    write(tmp_path / "base", dict.fromkeys([*behind, "LICENSE.txt", "tokenizer.model"], "text"))
    if source == "hub":
        HfApi().upload_folder(repo_id=HfApi().create_repo("org/base").repo_id, folder_path="base")
    name = "org/base" if source == "hub" else "base"

    assert main(command("prune", name)) == 0
    apply_pruning(original[0].auto_model, MagnitudeConfig(sparsity=0.5))
    expected = original.encode(["a fox"], prompt_name="query")
    assert main(["push", "out", "user/folder"]) == 0
    push(transformers.AutoModel.from_pretrained("out"), "user/memory")
    for files in (contents(tmp_path / "out"), hub.repos["user/folder"].files, hub.repos["user/memory"].files):
        assert {"LICENSE.txt", "tokenizer.model", "modules.json", "2_Dense/model.safetensors"} < files.keys()
        assert not {*behind, "2_Dense/pytorch_model.bin"} & files.keys()
    for place in ("out", "user/folder"):
        loaded = library.SentenceTransformer(place, device="cpu")
        assert loaded.encode(["a fox"], prompt_name="query") == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("path", "message"), [("../private", "outside"), ("1_Pooling", "missing")])
def test_a_broken_list_of_modules_is_refused(path, message, tmp_path, capsys):
    write(tmp_path, {"model/modules.json": json.dumps([{"path": path, "type": "Pooling"}]), "private/config.json": ""})
    assert main(command("prune")) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_offline_a_hub_model_is_pruned_from_the_cache(hub, tmp_path, monkeypatch):
    write(tmp_path / "model", {"LICENSE": "text"})
    HfApi().upload_folder(repo_id=HfApi().create_repo("org/base").repo_id, folder_path="model")
    tiny.load("llama", "org/base"), transformers.AutoTokenizer.from_pretrained("org/base")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(command("prune", "org/base")) == 0


@pytest.mark.parametrize("route", ["python", "command"])
@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_text"])
def test_a_config_does_not_declare_dropped_prediction_layers(family, route, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16, "vocab_size": 260}
    key, tensor, extra = {
        "glm4_moe": ("num_nextn_predict_layers", "model.layers.1.eh_proj.weight", {}),
        "qwen3_5_text": ("mtp_num_hidden_layers", "mtp.fc.weight", {"layer_types": ["full_attention"]}),
    }[family]
    config = transformers.AutoConfig.for_model(
        family, num_attention_heads=2, num_key_value_heads=2, **sizes, **extra, **{key: 1}
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    file = "model/model.safetensors"
    save_file({**load_file(file), tensor: torch.ones(32, 64)}, "with_layer", {"format": "pt"})
    shutil.move("with_layer", file)
    if route == "python":
        model = apply_pruning(tiny.load("llama", "model"), MagnitudeConfig(sparsity=0.5))
        assert "multi-token" in pruning_report(model).summary()
        model.save_pretrained("out")
    else:
        assert main(command("prune")) == 0
    assert tensor not in load_file("out/model.safetensors")
    assert json.loads((tmp_path / "out" / "config.json").read_text())[key] == 0
    assert "multi-token" in pruning_report(tiny.load("llama", "out")).summary()


@pytest.mark.parametrize("route", ["python", "command"])
def test_a_model_whose_code_was_not_used_loads_with_and_without_trust(route, tmp_path):
    for name, classes in {
        "config.json": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        "tokenizer_config.json": {"AutoTokenizer": ["own.Tokenizer", None]},
    }.items():
        file = tmp_path / "model" / name
        file.write_text(json.dumps({**json.loads(file.read_text()), "auto_map": classes}))
    if route == "python":
        apply_pruning(tiny.load("llama", "model"), MagnitudeConfig(sparsity=0.5)).save_pretrained("out")
    else:
        assert main(command("prune")) == 0
        assert transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True).chat_template
    for trust in (False, True):
        assert type(tiny.load("llama", "out", trust_remote_code=trust)) is transformers.LlamaForCausalLM


@pytest.mark.parametrize(
    ("kind", "option", "message"),
    [
        ("prune", "--calibration=text.txt", "--calibration"),
        ("prune", "--cache=cache", "--cache"),
        ("prune", "--set=sparsity=0.2", "disagree"),
        ("prune", "--batch-size=4", "batch_size"),
        ("prune", "--split=test", "--split"),
        ("prune", "--text-column=body", "--text-column"),
        ("sweep", "--calibration=text.txt", "--calibration"),
        ("sweep", "--set=sparsity=0.2", "--sparsities"),
        ("sweep", "--set=method=wanda", "--methods"),
    ],
)
def test_an_option_without_effect_is_refused(kind, option, message, capsys):
    assert main([*command(kind), option]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--low-memory", "--device=cuda:1", "training.push_to_hub=true"])
def test_a_training_recipe_refuses_what_it_cannot_honour(option, capsys):
    assert main(["run", "cifar10_gates", "data.path=nowhere", option]) == 1
    assert option.partition("=")[0].removeprefix("training.") in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["prune", "run"])
def test_a_checkpoint_from_the_middle_of_training_is_refused(kind, capsys):
    apply_pruning(tiny.build("llama"), GradualConfig(sparsity=0.5)).save_pretrained("model")
    assert main(command(kind)) == 1
    assert "being pruned in training" in capsys.readouterr().err


def test_installed_structures_are_imported(tmp_path, monkeypatch, capsys):
    about = {"METADATA": "Name: extra\n", "entry_points.txt": "[hf_prune.structures]\nrings = no_such_module\n"}
    write(tmp_path / "site" / "extra-1.0.dist-info", about)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert main(command("prune")) == 0
    assert "no_such_module, for the structure rings" in capsys.readouterr().err
