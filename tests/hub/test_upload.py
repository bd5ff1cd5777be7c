import copy
import json

import pytest
import transformers
from huggingface_hub import HfApi, ModelCard
from safetensors.torch import save_file

from hf_prune import (
    FisherConfig,
    GateConfig,
    LeNetConfig,
    LeNetForImageClassification,
    MagnitudeConfig,
    PruningCallback,
    PruningError,
    apply_pruning,
)
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation
from hf_prune.hub import push, write_card
from tests import tiny
from tests.hub.loopback import TOKEN

#: Runs each card's snippet, the stock checkpoint's first, and compares the logits.
_PULL = """
import re, sys
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

for name in ("stock", "moe", "bitmask", "lenet"):
    scope, tensors = {}, load_file(f"{sys.argv[1]}/{name}.safetensors")
    exec(re.search("```python\\n(.*?)```", ModelCard.load(f"user/{name}").text, re.DOTALL)[1], scope)
    assert ("hf_prune" in sys.modules) == (name != "stock")
    expected = tensors.pop("logits")
    with torch.no_grad():
        assert torch.equal(scope["model"](**tensors).logits, expected), name
    print("same:", name)
"""


def pruned_moe(sparsity=0.25):
    return apply_pruning(tiny.build("granitemoe"), FisherConfig(sparsity=sparsity, group_size=4), tiny.token_ids())


def card_of(hub, name):
    return ModelCard(hub.repos[name].files["README.md"].decode())


def test_a_new_process_pulls_the_same_model_by_the_cards_snippet(hub, tmp_path, run_python):
    models = {
        "stock": apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5)),
        "moe": pruned_moe(),
        "bitmask": apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5, layout="compact")),
        "lenet": apply_pruning(
            LeNetForImageClassification(LeNetConfig()).eval(), MagnitudeConfig(sparsity=0.5, structure="unit")
        ),
    }
    for name, model in models.items():
        push(model, f"user/{name}", tokenizer=None if name == "lenet" else tiny.tokenizer(), max_shard_size="60KB")
        assert hub.repos[f"user/{name}"].commits == 1
        save_file({**tiny.inputs(model, 2, seed=7), "logits": tiny.logits(model)}, tmp_path / f"{name}.safetensors")
    assert run_python("-c", _PULL, tmp_path, **hub.environment).count("same:") == 4


def test_from_a_hub_model_to_a_card_that_names_it_and_leaks_nothing(hub, tmp_path, capsys):
    tiny.build("granitemoe").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "README.md").write_text("---\nlicense: mit\n---\n")
    HfApi().upload_folder(repo_id=HfApi().create_repo("org/base").repo_id, folder_path=tmp_path / "base")
    text, out = tmp_path / "notes.txt", str(tmp_path / "out")
    text.write_text("A private sentence about zebras; 0123456789.\n" * 40)
    shared = ["--eval-text", str(text), "--eval-samples", "3", "--eval-length", "64", "--device", "cpu"]
    prune = ["prune", "org/base", "--sparsity", "0.25", "--group-size", "4", "--calibration", str(text)]
    assert main([*prune, "--output", out, *shared]) == 0
    assert main(["eval", out, "--card", *shared]) == 0
    (tmp_path / "out" / "optimizer.pt").write_text("not for the Hub")
    (tmp_path / "out" / "notes.txt").write_text(text.read_text())
    assert main(["push", out, "user/small", "--private"]) == 0

    repo, card = hub.repos["user/small"], card_of(hub, "user/small")
    assert repo.private
    assert {"tokenizer.json", "pruning-experts.png", "pruning-changes.png", "pruning_config.json"} < repo.files.keys()
    assert "optimizer.pt" not in repo.files
    for secret in (str(tmp_path), "zebras", TOKEN):
        assert not [name for name, data in repo.files.items() if secret.encode() in data]
    assert (card.data.base_model, card.data.license, card.data.pipeline_tag) == ("org/base", "mit", "text-generation")
    assert "from notes.txt" in card.text and "tokens/s" in card.text and '"user/small"' in card.text
    saved = {metric["name"]: metric["after"] for metric in json.loads(repo.files["evaluation.json"])["metrics"]}
    assert {r.metric_type: r.metric_value for r in card.data.eval_results} == pytest.approx(saved, abs=1e-6)


def test_a_second_push_leaves_no_stale_files_and_keeps_the_authors(hub):
    model = tiny.build("granitemoe")
    baseline = Baseline(model, Evaluation(texts=tiny.token_ids(), speed=False))
    results = baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.5)))
    push(model, "user/m", results, max_shard_size="30KB")
    repo = hub.repos["user/m"]
    assert len([name for name in repo.files if name.endswith(".safetensors")]) > 1
    repo.files["README.md"] = repo.files["README.md"].replace(b"tags:", b"language: cy\ntags:") + b"\nMy own words.\n"
    repo.files["thanks.txt"] = b"mine"
    repo.commits += 1

    push(pruned_moe(), "user/m")
    assert [name for name in repo.files if "safetensors" in name] == ["model.safetensors"]
    assert not {"evaluation.json", "pruning-changes.png"} & repo.files.keys()
    card = card_of(hub, "user/m")
    assert "My own words." in card.text and card.data.language == "cy" and "thanks.txt" in repo.files
    assert "has not been measured" in card.text and not card.data.eval_results
    assert tiny.same_state(transformers.AutoModelForCausalLM.from_pretrained("user/m"), pruned_moe().state_dict())


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no token", "hf auth login"), ("wrong token", "401"), ("upload", "local copy"), ("public", "is public")],
)
def test_a_failed_push_names_its_cause_and_changes_nothing(fault, message, hub, tmp_path, monkeypatch, capsys):
    folder, model = tmp_path / "model", pruned_moe()
    model.save_pretrained(folder)
    write_card(model, folder)
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    hub.refuse_uploads = fault == "upload"
    if fault == "public":
        HfApi().create_repo("user/m")
    if "token" in fault:
        monkeypatch.setenv("HF_TOKEN", "" if fault == "no token" else "hf_wrong")
    assert main(["push", str(folder), "user/m", "--private"]) == 1
    assert message in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    assert not any(repo.files for repo in hub.repos.values())


def test_an_unpruned_model_is_refused_before_a_repository_is_made(hub):
    with pytest.raises(PruningError, match="not been pruned"):
        push(tiny.build("llama"), "user/m")
    assert not hub.repos


def test_the_models_own_push_replaces_older_weights_and_tells_how_it_was_pruned(hub):
    tiny.build("granitemoe").push_to_hub("user/m")
    model = copy.deepcopy(pruned_moe())
    model.push_to_hub("user/m", max_shard_size="30KB", tags=["mine"], commit_message="Prune")
    card = card_of(hub, "user/m")
    assert "by the method fisher" in card.text and {"mine", "pruned"} < set(card.data.tags)
    assert tiny.same_state(transformers.AutoModelForCausalLM.from_pretrained("user/m"), model.state_dict())


def test_the_trainers_push_gives_a_loadable_repository_that_tells_how_it_was_pruned(hub, tmp_path):
    model = apply_pruning(tiny.build("granitemoe"), GateConfig(sparsity=0.25, structure="unit"))
    args = transformers.TrainingArguments(tmp_path / "run", max_steps=3, hub_model_id="user/t", use_cpu=True)
    data = [{"input_ids": ids, "labels": ids} for ids in tiny.token_ids()]
    trainer = transformers.Trainer(model, args, train_dataset=data, callbacks=[PruningCallback()])
    trainer.train()
    trainer.push_to_hub()
    assert "hf_prune" in card_of(hub, "user/t").data.tags
    assert b"by the method gate" in hub.repos["user/t"].files["PRUNING.md"]
    assert tiny.same_state(transformers.AutoModelForCausalLM.from_pretrained("user/t"), model.state_dict())


def test_another_model_in_the_same_repository_gets_its_own_licence_and_tokenizer(hub, tmp_path):
    for licence in ("mit", "cc-by-nc-4.0"):
        base, tokenizer = tmp_path / licence, tiny.tokenizer()
        tokenizer.chat_template = tokenizer.chat_template if licence == "mit" else None
        for part in (tiny.build("llama"), tokenizer):
            part.save_pretrained(base)
        (base / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
        push(apply_pruning(tiny.load("llama", base), MagnitudeConfig(sparsity=0.5)), "user/m")
        assert card_of(hub, "user/m").data.license == licence
        assert ("chat_template.jinja" in hub.repos["user/m"].files) == (licence == "mit")


def test_an_authors_text_and_pictures_survive_pruning_again_and_results_a_push_from_memory(hub, tmp_path):
    for part in (tiny.build("llama"), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    out = tmp_path / "out"
    prune = ["prune", str(tmp_path / "base"), "--method", "magnitude", "--output", str(out), "--overwrite"]
    assert main([*prune, "--sparsity", "0.2"]) == 0
    (out / "img" / "deep").mkdir(parents=True)
    for name in ("img/deep/my-data.jpeg", "data.jpeg"):
        (out / name).write_bytes(b"picture")
    (out / "README.md").write_text((out / "README.md").read_text() + "Mine. ![a](img/deep/my-data.jpeg)")
    assert main([*prune, "--sparsity", "0.5", "--eval-text", "python:held-out", "--eval-samples", "2"]) == 0
    push(out, "user/m")
    transformers.AutoModelForCausalLM.from_pretrained("user/m").push_to_hub("user/m")
    assert [name for name in hub.repos["user/m"].files if name.endswith(".jpeg")] == ["img/deep/my-data.jpeg"]
    assert all(part in card_of(hub, "user/m").text for part in ("Mine.", "**KL", "50.0% sparsity"))


def test_eval_does_not_blame_pruning_for_what_training_did(hub, tmp_path, capsys):
    tiny.build("llama").push_to_hub("org/base")
    model = tiny.load("llama", "org/base")
    model.model.norm.weight.data += 1
    apply_pruning(model, MagnitudeConfig(sparsity=0.5)).save_pretrained(tmp_path / "out")
    assert main(["eval", str(tmp_path / "out")]) == 1
    assert "--unpruned" in capsys.readouterr().err
