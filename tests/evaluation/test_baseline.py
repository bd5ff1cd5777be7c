import copy
import functools

import datasets
import numpy as np
import pytest
import torch
from sklearn import metrics

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning
from hf_prune.checkpoint.fingerprints import model_key
from hf_prune.evaluation import Baseline, Evaluation, classification_metric
from hf_prune.evaluation.memory import peak_bytes
from hf_prune.evaluation.paired import Paired
from tests import tiny


def count_calls(model, monkeypatch, fail_at=None):
    """Through the class, as a model with a hook is never cached."""
    calls, forward = [], type(model).forward

    @functools.wraps(forward)
    def note(*args, **kwargs):
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        calls.append(1)
        return forward(*args, **kwargs)

    monkeypatch.setattr(type(model), "forward", note)
    return calls


def test_an_interrupted_run_goes_on_and_a_second_one_costs_nothing(tmp_path, monkeypatch):
    model, ids = tiny.build("llama"), tiny.token_ids(6, 512)
    evaluation = Evaluation(texts=ids, speed=False, cache=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_calls(model, patch, fail_at=2)
        Baseline(model, evaluation)
    calls = count_calls(model, monkeypatch)
    Baseline(model, evaluation)
    assert len(calls) == 1
    baseline = Baseline(model, evaluation)
    assert len(calls) == 1
    fresh = Baseline(tiny.build("llama"), Evaluation(texts=ids, speed=False, cache=False))
    apply_pruning(model, MagnitudeConfig(sparsity=0.5))
    assert baseline.compare(model) == baseline.compare(model) == fresh.compare(model)


def test_the_key_covers_every_weight_and_setting():
    model = tiny.build("llama")
    keys = [model_key(model)]
    assert model_key(tiny.build("llama").train()) == keys[0]
    for change in (
        lambda: model.lm_head.weight.data[5, 7].add_(1e-6),
        lambda: setattr(model.model.norm, "variance_epsilon", 1.0),
        lambda: setattr(model.generation_config, "repetition_penalty", 2.0),
        lambda: model.bfloat16(),
    ):
        change()
        keys.append(model_key(model))
    assert len(set(keys)) == 5


def test_a_changed_file_is_read_again(tmp_path):
    model, file, losses = tiny.build("llama"), tmp_path / "text.txt", []
    for text in ("abc " * 50, "xyz " * 50):
        file.write_text(text)
        baseline = Baseline(
            model, Evaluation(texts=file, length=32, speed=False, cache=tmp_path / "c"), tiny.tokenizer()
        )
        losses.append(baseline.compare(model)["text.txt", "loss"].before)
    assert losses[0] != losses[1]


def test_a_moe_gets_each_domain_and_every_cost():
    model = tiny.build("granitemoe", logits_scaling=3.0)
    pruned = apply_pruning(copy.deepcopy(model), FisherConfig(sparsity=0.5, group_size=4), tiny.token_ids())
    texts = {"a": tiny.token_ids(seed=1), "b": ["some words " * 30]}
    results = Baseline(model, Evaluation(texts=texts, length=32), tiny.tokenizer()).compare(pruned, beside=model)
    for metric in results.metrics:
        assert metric.interval[0] < metric.after - metric.before < metric.interval[1]
    assert results["a", "loss"].after == pytest.approx(pruned(texts["a"], labels=texts["a"]).loss.item(), rel=1e-5)
    assert results["b", "kl"].is_worse
    assert all(results.costs[name][1] < results.costs[name][0] for name in ("bytes", "active_parameters"))
    assert {"peak_bytes", "latency", "prefill", "decode"} < results.costs.keys()


def test_peak_memory_counts_what_is_held_at_once():
    layer = torch.nn.Linear(10, 10, bias=False)

    def run():
        for _ in range(3):
            torch.zeros(1000).add_(1)[:5].view(5, 1)
        return torch.zeros(1000) + 1

    assert 400 + 8000 <= peak_bytes(layer, run) <= 400 + 8016


def test_a_classifier_gets_scikit_learns_scores_from_rows_of_text():
    model = tiny.build(
        "bert", num_labels=3, id2label=dict(enumerate("xyz")), label2id={"x": 0, "y": 1, "z": 2}, initializer_range=1.0
    )
    texts, true = [f"number {n**3}" for n in range(70)], np.arange(70) % 3
    rows = datasets.Dataset.from_dict({"Sentence": texts, "Label": ["xyz"[n] for n in true]})
    baseline = Baseline(model, Evaluation(labelled=rows, labelled_name="mine", speed=False), tiny.tokenizer())
    results = baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.5)))
    predicted = model(**tiny.tokenizer()(texts, padding=True, return_tensors="pt")).logits.argmax(-1)
    assert results["mine", "accuracy"].after == pytest.approx(metrics.accuracy_score(true, predicted))
    assert results.confusion["after"] == metrics.confusion_matrix(true, predicted).tolist()
    assert results.confusion["labels"] == list("xyz")


def test_the_evaluate_metric_equals_scikit_learns():
    true, predicted = np.random.default_rng(0).integers([[4], [5]], size=(2, 90))
    scores = classification_metric().compute(predictions=predicted, references=true)
    expected = metrics.precision_recall_fscore_support(true, predicted, average="macro", zero_division=0)[:3]
    assert [scores[f"macro {name}"] for name in ("precision", "recall", "F1")] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"texts": ["text"]}, "causal language model"),
        ("bert", {"tasks": "mmlu"}, "generates text"),
        ("bert", {"labelled": [{"text": "a", "class": 1}]}, "Call the label"),
        ("bert", {"labelled": [{"text": "a", "label": -1}]}, "not a class number"),
        ("bert", {"labelled": [{"text": "a", "label": 7}]}, "up to 7"),
        ("bert", {"labelled": [{"text": None, "label": 1}]}, "text in every row"),
        ("llama", {"texts": {"wiki": ["text"]}, "samples": {"wikki": 2}}, "Did you mean 'wiki'"),
        ("llama", {"tasks": "cruxeval_output_cot"}, "run-code"),
        ("llama", {"tasks": "missing.yaml"}, "no lm-eval task"),
    ],
)
def test_what_cannot_be_measured_is_refused(family, settings, message):
    with pytest.raises(PruningError, match=message):
        Baseline(tiny.build(family), Evaluation(**settings), tiny.tokenizer())


def scorer_of(rows):
    return Paired.labelled(tiny.build("bert"), tiny.tokenizer(), Evaluation(labelled=rows)).scorer


def test_class_numbers_are_read_as_spreadsheets_save_them():
    assert scorer_of([{"text": "a", "label": n} for n in (1.0, "0")]).true.tolist() == [1, 0]


def test_both_texts_of_a_pair_reach_the_model():
    [batch] = scorer_of([{"question": "ab", "sentence": "cde", "label": 1}]).batches
    assert batch.inputs["input_ids"].tolist() == [tiny.tokenizer()("ab", "cde")["input_ids"]]
