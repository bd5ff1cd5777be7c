"""Embedders, taggers, vision and speech are measured by every command, and in their cards."""

import json
from pathlib import Path

import datasets
import pytest

from hf_prune.cli.main import main
from hf_prune.evaluation import Results
from tests import embedders, tiny_media
from tests.evaluation.test_scorers import sentences, tagger, word_tags, word_tokenizer

RECIPES = Path(__file__).parents[2] / "recipes"


def names(results):
    return [metric.name for metric in results.metrics]


@pytest.fixture
def ner(tmp_path):
    model = tagger()
    model.save_pretrained(tmp_path / "model"), word_tokenizer().save_pretrained(tmp_path / "model")
    for split, seed in (("train", 0), ("validation", 1)):
        rows = [{"tokens": text.split(), "ner_tags": word_tags(model, text.split())} for text in sentences(24, seed)]
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / "words" / f"{split}.parquet")
    return str(tmp_path / "model"), str(tmp_path / "words")


def test_a_sweep_takes_a_budget_of_entity_f1(ner, tmp_path):
    model, words = ner
    options = ["--methods", "magnitude", "--sparsities", "0.1", "--budget", "entity_f1=100%", "--no-speed"]
    assert main(["sweep", model, *options, "--labelled", words, "--output", str(tmp_path / "out")]) == 0
    saved = json.loads((tmp_path / "out/results.json").read_text())
    assert saved["best"] and saved["points"][0]["results"]["metrics"][0]["before"] == 1
    assert "words same entities" in (tmp_path / "out/results.md").read_text()


def test_a_trimmed_model_is_measured_through_its_own_tokenizer(ner, tmp_path, capsys):
    (model, _), out = ner, str(tmp_path / "out")
    (tmp_path / "texts.txt").write_text("\n".join(["w9 w8 w77", "w7 w99 w8 w8", "w88 w9"]))
    data = ["--unlabelled", str(tmp_path / "texts.txt")]
    assert main(["prune", model, "--structure", "vocabulary", "--calibration", data[1], *data, "--output", out]) == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["vocab_size"] < 260
    assert Results.from_pretrained(out)["texts.txt", "same entities"].after == 1
    capsys.readouterr()
    assert main(["eval", out, "--unpruned", model, *data, "--json"]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["metrics"][0]["after"] == 1 and "latency" in again["costs"]


def test_a_card_gives_word_error_rate_and_agreement(tmp_path):
    for part in tiny_media.build("wav2vec2"):
        part.save_pretrained(tmp_path / "model")
    speech, out = str(tiny_media.write_captioned(tmp_path / "speech", ".wav", 2)), tmp_path / "out"
    options = ["--method", "magnitude", "--sparsity", "0.3", "--labelled", speech, "--unlabelled", speech]
    assert main(["prune", str(tmp_path / "model"), *options, "--output", str(out)]) == 0
    results, card = Results.from_pretrained(out), (out / "README.md").read_text()
    assert results["speech", "same transcript"].after == results["speech, unlabelled", "same transcript"].after
    assert " | ".join(results["speech", "word error rate"].row()[1:3]) in card.replace("*", "")
    assert "Agreement with the unpruned model on speech: **same transcript" in card
    assert (out / "pruning-changes.png").exists()


def run_recipe(name, folder, *settings):
    """With a few steps of healing in place of its minutes."""
    small = [
        "heal={samples: 16, length: 32, minutes: null, data: null}",
        "pruning.calibration_samples=2",
        "evaluation.speed=false",
    ]
    assert main(["run", str(RECIPES / f"{name}.yaml"), *small, *settings, "--output", str(folder)]) == 0
    record = json.loads((folder / "run/config.json").read_text())["hf_prune"]
    assert record["healing"][0]["trained"] == "all kept weights"
    return Results.from_pretrained(folder / "run"), record["flops"][1] / record["flops"][0]


def test_the_taggers_recipe(ner, tmp_path):
    model, words = ner
    settings = [f"model={model}", f"calibration={words}", f"evaluation.labelled={words}"]
    results, flops = run_recipe("bert_ner", tmp_path / "out", *settings)
    assert names(results) == ["entity F1", "same entities"] and flops <= 0.25
    assert results.metrics[0].before == 1 > results.metrics[0].after
    assert "pruning-confusion.png" in (tmp_path / "out/run/README.md").read_text()


def test_samples_that_judge_healing_are_not_calibrated_on(ner, tmp_path):
    (model, words), out = ner, tmp_path / "out"
    assert main(["prune", model, "--flops", "0.6", "--calibration", words, "--heal", "--output", str(out)]) == 0
    record = json.loads((out / "config.json").read_text())["hf_prune"]
    assert record["calibration"][0]["samples"] == record["healing"][0]["samples"] == 24 - 4


def test_the_embedders_recipe(tmp_path):
    embedders.build(tmp_path / "inner").save(str(tmp_path / "model"), create_model_card=False)
    for split, seed in (("train", 0), ("validation", 2)):
        pairs = {"sentence1": sentences(24, seed), "sentence2": sentences(24, seed + 1), "score": range(24)}
        datasets.Dataset.from_dict(pairs).to_parquet(tmp_path / f"data/stsb/{split}.parquet")
    settings = [f"model={tmp_path / 'model'}", f"local_data={tmp_path / 'data'}"]
    results, flops = run_recipe("minilm_embedder", tmp_path / "out", *settings)
    assert names(results) == ["Spearman correlation", "neighbour overlap", "mean cosine"] and flops <= 0.5
    metric = results["sentence-transformers/stsb validation, local copy", "neighbour overlap"]
    assert (metric.examples, metric.hub_id) == ("10 nearest in a pool of 48", "sentence-transformers/stsb")
