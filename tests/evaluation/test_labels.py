"""Labels mean the classes that the model calls by their names."""

import json

import datasets
import pytest
import torch
import yaml

from hf_prune import PruningError
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation, Results, Task
from tests import tiny


def classifier(names):
    """It always predicts its first class."""
    model = tiny.build("bert", id2label=dict(enumerate(names)), label2id={name: n for n, name in enumerate(names)})
    with torch.no_grad():
        model.classifier.bias[0] = 100
    return model


def saved(model, folder):
    model.save_pretrained(folder), tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def accuracy_of(results):
    return next(metric.before for metric in results.metrics if metric.name == "accuracy")


def accuracy(model, labelled):
    evaluation = Evaluation(labelled=labelled, speed=False, cache=False)
    return accuracy_of(Baseline(model, evaluation, tiny.tokenizer()).compare(model))


@pytest.mark.parametrize(
    ("names", "table"),
    [
        (["true", "false"], "text,label\na,true\nb,TRUE\nc,true\nd,false\n"),
        (["1", "2", "3"], "text,label\na,1\nb,1\nc,1\nd,2\n"),
        (["good", "bad"], "Reviews;\n;\ntext;label\na, b;Good\nb;good\nc;good\nd;bad\n"),
    ],
)
def test_a_csv_files_labels_are_names(names, table, tmp_path):
    (tmp_path / "a.csv").write_text(table)
    command = ["prune", saved(classifier(names), tmp_path / "model"), "--method", "magnitude", "--sparsity", "0.1"]
    assert main([*command, "--labelled", str(tmp_path / "a.csv"), "--output", str(tmp_path / "out")]) == 0
    assert accuracy_of(Results.from_pretrained(tmp_path / "out")) == 0.75


def class_table(names, labels):
    table = datasets.Dataset.from_dict({"text": ["a"] * len(labels), "label": labels})
    return table.cast_column("label", datasets.ClassLabel(names=names))


def test_a_class_label_in_another_order_is_mapped_by_name():
    table = class_table(["bad", "good"], [1, 1, 1, 0])
    assert accuracy(classifier(["good", "bad"]), table) == 0.75
    assert accuracy(classifier(["LABEL_0", "LABEL_1"]), table) == 0.25
    with pytest.raises(PruningError, match="another order"):
        accuracy(classifier(["good", "awful"]), table)


def test_a_recipe_maps_labels_by_name(tmp_path):
    for split in ("train", "test"):
        class_table(["bad", "good"], [1, 1, 1, 0]).to_parquet(tmp_path / f"data/{split}.parquet")
    recipe = {
        "model": saved(classifier(["good", "bad"]), tmp_path / "model"),
        "data": {"path": str(tmp_path / "data"), "input": "text"},
        "training": {"max_steps": 4, "use_cpu": True},
        "pruning": {"method": "gradual", "sparsity": 0.1},
        "evaluation": {"speed": False},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe), encoding="utf-16")
    assert main(["run", str(tmp_path / "recipe.yaml"), "--output", str(tmp_path / "out")]) == 0
    assert accuracy_of(Results.from_pretrained(tmp_path / "out/run/seed-0")) == 0.75


@pytest.mark.parametrize(
    ("labels", "message"), [([[0, 1]], "one class"), ([0, [0, 1]], "one class"), ([1, 2], "may be class numbers")]
)
def test_labels_with_no_single_meaning_are_refused(labels, message):
    with pytest.raises(PruningError, match=message):
        accuracy(classifier(["1", "2", "3"]), [{"text": "a", "label": label} for label in labels])


def test_too_many_rows_are_refused_before_any_is_encoded():
    with pytest.raises(PruningError, match="at most 200,000"):
        accuracy(classifier(["a", "b"]), [{"text": None, "label": 0}] * 200_001)


def test_a_tasks_local_data_leaves_nothing_in_the_cache_of_datasets(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Why?", "target": 1}))
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "a.jsonl")}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_target": "target", "doc_to_choice": ["a", "b"]}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(task))
    for data in (None, tmp_path / "a.jsonl"):
        evaluation = Evaluation(tasks=[Task(tmp_path / "mine.yaml", data=data)], speed=False, cache=False)
        Baseline(tiny.build("llama"), evaluation, tiny.tokenizer())
    assert not list((tmp_path / "cache").rglob("*"))
