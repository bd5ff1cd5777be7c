import json
import random
from pathlib import Path

import lm_eval.tasks
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_prune import MagnitudeConfig, PruningError, apply_pruning
from hf_prune.evaluation import Baseline, Evaluation, Task, shared_prefixes
from hf_prune.evaluation.harness import SharingLM
from hf_prune.evaluation.suites import load_task
from tests import tiny
from tests.evaluation.test_baseline import count_calls

SHIPPED = Path(lm_eval.tasks.__file__).parent


def measure(model, tasks, pruned=None, **settings):
    baseline = Baseline(model, Evaluation(tasks=tasks, speed=False, **settings), tiny.tokenizer())
    return baseline.compare(pruned or model)


def test_scores_and_answers_equal_lm_evals_command_line(local_data, tmp_path, run_python, monkeypatch):
    model = apply_pruning(tiny.build("llama", initializer_range=0.3), MagnitudeConfig(sparsity=0.5))
    for part in (model, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "model")

    def task_file(name, shipped, folder, **changes):
        files = {"data_files": {"test": str(local_data / folder / "test.parquet")}}
        config = {"include": str(SHIPPED / shipped), "task": name, "dataset_path": "parquet", "dataset_name": None}
        config |= {"dataset_kwargs": files, "training_split": None, "validation_split": None, **changes}
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config))
        return str(tmp_path / f"{name}.yaml")

    brier = [{"metric": "brier_score", "aggregation": "brier_score", "higher_is_better": False}]
    files = [
        task_file("arc", "arc/arc_easy.yaml", "arc_easy"),
        task_file("shots", "arc/arc_easy.yaml", "arc_easy", num_fewshot=2),
        task_file("brier", "arc/arc_easy.yaml", "arc_easy", metric_list=brier),
        task_file(
            "gsm",
            "gsm8k/gsm8k-cot.yaml",
            "gsm8k",
            num_fewshot=1,
            generation_kwargs={"until": ["Q:", "e"], "max_gen_toks": 24},
        ),
    ]
    arguments = ["--model_args", f"pretrained={tmp_path / 'model'}", "--device", "cpu", "--limit", "11"]
    output = ["--output_path", tmp_path / "out", "--log_samples"]
    run_python("-m", "lm_eval", *arguments, "--tasks", ",".join(files), *output, HF_HOME=str(tmp_path / "home"))
    theirs = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())["results"]

    answers, generate = [], SharingLM.generate_until

    def noting(lm, requests):
        answers.extend(generate(lm, requests))
        return answers

    monkeypatch.setattr(SharingLM, "generate_until", noting)
    results = measure(model, [Task(file, limit=11) for file in files], cache=False)
    assert len(results.metrics) == 7
    for metric in results.metrics:
        name, _, filter_name = metric.name.partition(", ")
        assert metric.after == pytest.approx(theirs[metric.dataset][f"{name},{filter_name or 'none'}"], rel=1e-4)
    logged = [json.loads(line) for line in next(tmp_path.glob("out/*/samples_gsm*")).read_text().split("\n") if line]
    assert answers == [sample["resps"][0][0] for sample in logged[:11]]
    assert len(set(answers)) > 1
    [suite, _] = measure(model, [Task("arc_easy", limit=11)], local_data=local_data).metrics
    assert suite.after == theirs["arc"]["acc,none"]


def test_each_suite_runs_on_local_copies_and_leaves_the_random_state(local_data):
    tasks = [Task("mmlu", sample=9), Task("mmlu_stem", limit=1), Task("gsm8k_cot", limit=1), "cruxeval_output_cot"]
    model = tiny.build("llama", max_position_embeddings=4096, eos_token_id=list(range(100)))
    state = random.getstate(), torch.get_rng_state().tolist()
    results = measure(model, tasks, local_data=local_data, run_code=True)
    assert (random.getstate(), torch.get_rng_state().tolist()) == state
    assert [
        (metric.dataset, metric.name, metric.examples.removesuffix(", local copy")) for metric in results.metrics
    ] == [
        ("MMLU", "acc", "9 at random of 114, 0-shot"),
        ("MMLU-STEM", "acc", "first 1 of each task: 19 of 38, 5-shot"),
        ("GSM8K-CoT", "exact_match, strict-match", "first 1 of 12, 8-shot"),
        ("GSM8K-CoT", "exact_match, flexible-extract", "first 1 of 12, 8-shot"),
        ("CRUXEval-O CoT", "pass@1", "all 1, 0-shot"),
    ]


def test_answers_are_cached_by_model(local_data, tmp_path, monkeypatch):
    model = tiny.build("llama")
    calls = count_calls(model, monkeypatch)
    first = measure(model, ["arc_easy"], local_data=local_data, cache=tmp_path)
    count = len(calls)
    assert measure(model, ["arc_easy"], local_data=local_data, cache=tmp_path) == first and len(calls) == count
    measure(apply_pruning(model, MagnitudeConfig(sparsity=0.5)), ["arc_easy"], local_data=local_data, cache=tmp_path)
    assert len(calls) == 2 * count


def test_shots_never_come_from_the_test_split_in_place_of_a_missing_one(local_data):
    with pytest.raises(PruningError, match="shots from the split 'train'"):
        measure(tiny.build("llama"), [Task("arc_easy", shots=2, data=local_data / "arc_easy")])


@pytest.mark.parametrize("family", ["granitemoe", "gpt2"])
@settings(max_examples=12)
@given(st.lists(st.lists(st.integers(4, 6), min_size=2, max_size=7), min_size=1, max_size=6), st.integers(1, 2))
@torch.no_grad()
def test_a_tree_of_sequences_equals_each_alone(family, sequences, count):
    model = tiny.build(family)
    tree = shared_prefixes.TokenTree(model)
    for batch in (sequences, [[*sequence, 9] for sequence in sequences[1:]] + sequences[:1], sequences):
        for sequence, logits in zip(batch, tree.logits(batch, [count] * len(batch)), strict=True):
            torch.testing.assert_close(logits, model(torch.tensor([sequence])).logits[0, -count:], atol=1e-4, rtol=0)


def test_models_with_a_window_or_an_encoder_are_left_to_lm_eval():
    windowed = tiny.build("qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    models = (tiny.build("qwen2"), windowed, tiny.build("t5"))
    assert list(map(shared_prefixes.can_share_prefixes, models)) == [True, False, False]


def test_one_subject_takes_only_its_own_rows_of_local_data(local_data):
    task = Task(SHIPPED / "mmlu/default/mmlu_anatomy.yaml", data=local_data / "mmlu")
    [part] = load_task(task, False, None).parts.values()
    assert [row["subject"] for row in part.eval_docs] == ["anatomy"] * 2
