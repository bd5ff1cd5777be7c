"""Whole jobs, through the public names alone."""

import json
import sys
import textwrap

import peft
import pytest
import torch
import transformers

from hf_prune import (
    FisherConfig,
    GradualConfig,
    MagnitudeConfig,
    PruningCallback,
    PruningConfig,
    PruningError,
    apply_pruning,
    pruning_report,
    register_method,
)
from hf_prune.cli.main import main
from tests import tiny
from tests.training import trainers

GREEDY = {"max_new_tokens": 6, "do_sample": False}


def save_tiny(family, folder, **changes):
    for part in (tiny.build(family, **changes), tiny.tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def test_a_chat_moe_is_shrunk_on_conversations_published_and_pulled(hub, tmp_path):
    turns = [[("user", f"What is {n} + {n}?"), ("assistant", f"It is {2 * n}.")] for n in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    original, small = save_tiny("granitemoe", tmp_path / "chat", intermediate_size=192), str(tmp_path / "small")
    data = ["--calibration", str(tmp_path / "chats.jsonl"), "--eval-text", str(tmp_path / "chats.jsonl")]
    assert main(["prune", original, "--sparsity", "25%", *data, "--output", small]) == 0
    assert main(["push", small, "user/small-chat"]) == 0
    assert not any(b"It is 2" in file for file in hub.repos["user/small-chat"].files.values())
    pulled, local = (transformers.pipeline("text-generation", name) for name in ("user/small-chat", small))
    assert pruning_report(pulled.model).sparsity == 0.25
    assert pulled(rows[0]["messages"][:1], **GREEDY) == local(rows[0]["messages"][:1], **GREEDY)


@pytest.mark.parametrize("structure", ["weight", "unit"])
def test_a_classifier_is_pruned_as_it_is_fine_tuned(structure, tmp_path):
    texts = {"aaaa aaa": 0, "zzz zzzz z": 1}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(save_tiny("bert", tmp_path / "base"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    rows = [{**tokenizer(text), "label": label} for text, label in texts.items()] * 4
    apply_pruning(model, GradualConfig(sparsity=0.5, structure=structure, layout="compact"))
    args = transformers.TrainingArguments(tmp_path / "run", max_steps=30, learning_rate=3e-3, use_cpu=True)
    trainer = transformers.Trainer(
        model, args, train_dataset=rows, processing_class=tokenizer, callbacks=[PruningCallback()]
    )
    trainer.train()
    trainer.save_model(tmp_path / "done")
    classify = transformers.pipeline("text-classification", str(tmp_path / "done"))
    assert [result["label"] for result in classify(list(texts))] == ["LABEL_0", "LABEL_1"]
    assert pruning_report(classify.model).sparsity == 0.5
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("done", "base")]
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", FisherConfig(sparsity=0.5, group_size=4)),
        ("llama", MagnitudeConfig(sparsity=0.5, layout="compact")),
    ],
)
def test_a_pruned_model_is_tuned_with_lora_merged_and_served(family, config, tmp_path):
    model = apply_pruning(tiny.load(family, save_tiny(family, tmp_path / "base")), config, tiny.token_ids())
    before, state = pruning_report(model), tiny.snapshot(model)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    trainers.train(adapted, tmp_path / "run", callbacks=[])
    prompt = tiny.tokenizer()("Hi", return_tensors="pt")
    expected = adapted.eval().generate(**prompt, **GREEDY)[0].tolist()
    for part in (adapted.merge_and_unload(), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "done")
    serve = transformers.pipeline("text-generation", str(tmp_path / "done"))
    assert serve("Hi", return_tensors=True, **GREEDY)[0]["generated_token_ids"] == expected
    assert pruning_report(serve.model) == before and not tiny.same_state(serve.model, state)


def test_another_package_adds_a_method_to_the_command_line(tmp_path, monkeypatch, capsys):
    source = """
        from dataclasses import dataclass
        from hf_prune import PruningConfig, register_method

        @dataclass(kw_only=True)
        class OutgoingConfig(PruningConfig):
            structures = ("unit",)
            structure: str = "unit"
            power: float = 2.0

        @register_method("outgoing", OutgoingConfig)
        def score(target, statistics, config):
            return target.outgoing().abs().pow(config.power).sum(1)
    """
    (tmp_path / "outgoing.py").write_text(textwrap.dedent(source))
    (about := tmp_path / "outgoing-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: outgoing\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[hf_prune.methods]\nbroken = no_such_module\noutgoing = outgoing\n")
    monkeypatch.syspath_prepend(tmp_path)
    command = ["prune", save_tiny("llama", tmp_path / "base"), "--sparsity=0.5", "--output", str(tmp_path / "out")]
    assert main([*command, "--method=outgoing", "--set=power=1", "--scope=layer"]) == 0
    assert "cannot import no_such_module" in capsys.readouterr().err
    weights = [tiny.load("llama", tmp_path / name).model.layers[0].mlp.down_proj.weight for name in ("out", "base")]
    assert torch.equal(weights[0], weights[1][:, weights[1].abs().sum(0).topk(24).indices.sort().values])
    del sys.modules["outgoing"]
    again = __import__("outgoing")  # as a notebook's cell that runs twice
    assert PruningConfig.from_pretrained(tmp_path / "out") == again.OutgoingConfig(sparsity=0.5, power=1, scope="layer")
    with pytest.raises(PruningError, match="must be JSON"):
        apply_pruning(tiny.build("llama"), again.OutgoingConfig(sparsity=0.5, power=torch.tensor(1)))


def test_a_config_whose_fields_would_be_ignored_is_refused():
    class ForgetfulConfig(PruningConfig):
        structure: str = "unit"

    with pytest.raises(PruningError, match="needs @dataclass"):
        register_method("forgetful", ForgetfulConfig)
