import json

import pytest
import transformers

from hf_prune import FisherConfig, HealConfig, PruningConfig, apply_pruning, heal
from hf_prune.cli.main import main
from tests import tiny


@pytest.fixture
def command(tmp_path):
    tiny.build("granitemoe").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog; 0123456789.\n" * 20)
    return [
        "prune",
        str(tmp_path / "model"),
        "--output",
        str(tmp_path / "out"),
        "--group-size",
        "4",
        "--device",
        "cpu",
        "--calibration",
        str(tmp_path / "text.txt"),
    ]


def test_prune_equals_the_python_api_and_inspect_reads_it(command, tmp_path, capsys):
    assert main([*command, "--sparsity", "25%", "--eval-text", "python:held-out", "--eval-samples", "2"]) == 0
    assert "perplexity" in capsys.readouterr().out
    config = FisherConfig(sparsity=0.25, group_size=4)
    expected = apply_pruning(tiny.load("granitemoe", tmp_path / "model"), config, tmp_path / "text.txt")
    assert tiny.same_state(tiny.load("granitemoe", tmp_path / "out"), expected.state_dict())
    assert PruningConfig.from_pretrained(tmp_path / "out") == config
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()
    assert main(["inspect", str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sparsity"] == 0.25
    assert main(["inspect", str(tmp_path / "model")]) == 0
    assert "not been pruned" in capsys.readouterr().out


def test_heal_equals_the_python_api_and_is_on_the_card(command, tmp_path):
    assert main([*command, "--sparsity", "50%", "--heal", "length=16", "learning_rate=2e-3", "epochs=3", "rank=8"]) == 0
    model = tiny.load("granitemoe", tmp_path / "model")
    apply_pruning(model, FisherConfig(sparsity=0.5, group_size=4), tmp_path / "text.txt")
    heal(model, tmp_path / "model", tmp_path / "text.txt", HealConfig(length=16, learning_rate=2e-3, epochs=3, rank=8))
    assert tiny.same_state(tiny.load("granitemoe", tmp_path / "out"), model.state_dict())
    assert "healed by distillation" in (tmp_path / "out" / "README.md").read_text()
    assert str(tmp_path) not in (tmp_path / "out" / "config.json").read_text()


def test_a_template_says_how_to_read_every_text(command, tmp_path):
    rows = [{"prompt": f"Say {n}.", "completion": str(n)} for n in range(99)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    texts = [f"--{option}={tmp_path / 'pairs.jsonl'}" for option in ("calibration", "eval-text")]
    healing = ["--heal", "length=16", "epochs=4", "learning_rate=1e-4"]
    assert main([*command, *texts, "--sparsity=0.5", "--text-template={prompt} {completion}", *healing]) == 0
    card = (tmp_path / "out" / "README.md").read_text()
    assert "from pairs.jsonl" in card and "pairs.jsonl: **KL" in card and "distillation" in card


def test_nothing_is_overwritten_unasked(command, tmp_path, capsys):
    assert main([*command, "--sparsity", "0.25"]) == 0
    first = (tmp_path / "out" / "model.safetensors").read_bytes()
    assert main([*command, "--sparsity", "0.5"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == first
    assert main([*command, "--sparsity", "0.5", "--overwrite"]) == 0
    assert (tmp_path / "out" / "model.safetensors").stat().st_size < len(first)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--sparsity", "25"], "0.25 for 25%"),
        (["--sparsity", "0.99"], "highest possible"),
        (["--sparsity", "0.5", "--calibration", "typo.jsonl"], "not a file"),
        (["--sparsity", "0.5", "--set", "min_unit=3"], "min_units"),
        (["--sparsity", "0.5", "--heal", "sample=3"], "samples"),
        (["--sparsity", "0.5", "--heal", "data=typo.jsonl"], "not a file"),
        (["--sparsity", "0.5", "--device", "gpu"], "gpu"),
        (["--sparsity", "0.5", "--method", "gradual", "--structure", "unit"], "hf-prune run"),
    ],
)
def test_a_refusal_is_one_message_and_leaves_no_files(command, extra, message, tmp_path, capsys):
    assert main([*command, *extra]) == 1
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text.txt"]


def test_a_quantized_model_is_measured_gets_a_card_and_can_be_measured_again(command, tmp_path, capsys):
    texts, out = ["--eval-text", "python:held-out", "--eval-samples", "2", "--eval-length", "32"], tmp_path / "out"
    assert main([*command, "--sparsity", "25%", "--quantize", "int4", "--heal", "samples=4", "length=16", *texts]) == 0
    assert "quantized to int4" in capsys.readouterr().out
    card = (out / "README.md").read_text()
    assert "quantized to int4" in card and "Its weights are packed" in card
    assert main(["inspect", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sparsity"] == 0.25
    assert main(["eval", str(out), "--unpruned", str(tmp_path / "model"), *texts, "--card"]) == 0
