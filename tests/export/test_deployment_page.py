"""The deployment page runs from top to bottom, with tiny models under the names that it uses."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import HfApi

from hf_prune.cli.main import main
from hf_prune.runtime.sublayers import EmptyLinear
from tests import embedders, tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"


def publish(folder, name):
    HfApi().upload_folder(repo_id=HfApi().create_repo(name).repo_id, folder_path=folder)


def test_the_page(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my_texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in embedders.SENTENCES))
    Path("held_out.txt").write_text("\n".join(text[::-1] for text in embedders.SENTENCES))
    torch.manual_seed(0)
    config = tiny.build("bert", num_attention_heads=4, num_labels=5, initializer_range=0.3).config
    writer = tiny.build("qwen2", num_hidden_layers=1, num_key_value_heads=1)
    for name, model in (
        ("dslim/bert-base-NER", transformers.BertForTokenClassification(config)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", writer),
    ):
        for part in (model, tiny.tokenizer()):
            part.save_pretrained(folder := name.replace("/", "-"))
        publish(folder, name)
    embedders.build(tmp_path / "bert", layers=1).save("whole", create_model_card=False)
    publish("whole", "sentence-transformers/all-MiniLM-L6-v2")

    scope, last_lines = {}, []
    for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE.read_text(encoding="utf-8")):
        if language == "python":
            exec(code, scope)
        for line in re.findall("(?m)^hf-prune (.*)", code):
            assert main(shlex.split(line)) == 0, capsys.readouterr().err
            last_lines.append(capsys.readouterr().out.splitlines()[-1])

    assert "`import hf_prune` first" in last_lines[0] and "AutoModelForTokenClassification" in last_lines[0]
    np.testing.assert_allclose(scope["vectors"], scope["embeddings"], atol=1e-5)
    tagger = scope["tag"].model
    heads = {layer.attention.self.query.out_features for layer in tagger.bert.encoder.layer}
    assert len(heads) > 1 or any(isinstance(module, EmptyLinear) for module in tagger.modules())
    logits = tagger(**tiny.tokenizer()("Maria Okafor lives in Lisbon.", return_tensors="pt")).logits[0]
    assert np.mean([tagger.config.label2id[tag] for tag in scope["tags"]] == logits.argmax(-1).numpy()) > 0.85
    ids = torch.from_numpy(scope["ids"])
    assert torch.equal(writer.generate(ids[:, :-20], max_new_tokens=20, do_sample=False), ids)

    assert not list(Path("tagger-onnx").glob("*.safetensors"))
    assert not {"quantization_config", "experts_implementation"} & {
        *json.loads(Path("tagger-onnx/config.json").read_text())
    }
    assert b"site-packages" not in Path("tagger-onnx/model.onnx").read_bytes()
