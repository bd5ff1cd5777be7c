import dataclasses
import html

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hf_prune import MagnitudeConfig, PruningError, apply_pruning
from hf_prune.evaluation import Baseline, Evaluation, Metric, Results
from hf_prune.hub import write_card
from hf_prune.support.tables import markdown_table
from tests import tiny


def measured(name="wiki"):
    model = tiny.build("llama")
    baseline = Baseline(model, Evaluation(texts={name: tiny.token_ids()}, speed=False))
    return model, baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.5)))


def score(dataset, before, after, interval, kind):
    about = {"name": "acc", "examples": "all", "higher_is_better": True}
    return Metric(dataset=dataset, before=before, after=after, interval=interval, kind=kind, **about)


def test_the_worst_loss_comes_first_and_what_was_not_measured_is_said(tmp_path):
    model, results = measured()
    mmlu = score("MMLU", 0.734, 0.726, (-0.02, 0.004), "choice")
    gsm8k = score("GSM8K", 0.932, 0.682, (-0.33, -0.17), "generation")
    text = write_card(model, tmp_path, dataclasses.replace(results, metrics=[*results.metrics, mmlu])).text
    assert "No generated answers were scored" in text and "Speed and peak memory were not measured" in text
    text = write_card(model, tmp_path, dataclasses.replace(results, metrics=[*results.metrics, mmlu, gsm8k])).text
    assert text.split("> - ")[1].startswith("**GSM8K (acc) goes from 93.2% to 68.2%: -25.0 points**")
    assert "No generated answers" not in text


def test_an_authors_text_and_metadata_survive_as_they_were_saved(tmp_path):
    other = "model-index:\n- name: m\n  results:\n  - task: {type: t}\n    dataset: {name: d, type: d}\n"
    own = f"---\nlicense: mit\ntags: [mine]\n{other}    metrics: [{{type: bleu, value: 3.0}}]\n---\n# Café\n\nMine.\n"
    (tmp_path / "README.md").write_bytes(own.replace("\n", "\r\n").encode("utf-8-sig"))
    model, results = measured()
    write_card(model, tmp_path, results)
    first = (tmp_path / "README.md").read_bytes()
    write_card(model, tmp_path)
    assert (tmp_path / "README.md").read_bytes() == first
    card = ModelCard.load(tmp_path / "README.md")
    assert card.text.endswith("# Café\r\n\r\nMine.\r\n")
    assert (card.data.license, card.data.tags) == ("mit", ["mine", "hf_prune", "pruned"])
    assert [result.metric_type for result in card.data.eval_results] == ["bleu", "kl", "loss", "perplexity"]


def test_results_of_other_weights_never_reach_a_card(tmp_path):
    model, results = measured()
    write_card(model, tmp_path, results)
    assert Results.from_pretrained(tmp_path) == results
    apply_pruning(model, MagnitudeConfig(sparsity=0.9))
    with pytest.raises(PruningError, match="other weights"):
        write_card(model, tmp_path, results)
    assert "has not been measured" in write_card(model, tmp_path).text


def test_a_name_with_markup_stays_text_in_the_card_and_its_plots(tmp_path):
    model, results = measured("<img src=x> $\\frac$ | <!-- hf_prune: end --> ![a](b)")
    page = MarkdownIt("gfm-like", {"linkify": False}).render(write_card(model, tmp_path, results).text)
    assert "&lt;img src=x&gt; $\\frac$ | &lt;!--" in page and page.count("<img") == 1
    assert write_card(model, tmp_path).text.count("## Quality") == 1


@given(st.text(st.sampled_from("ab1 _*`[]()<>|&#;\\!~-+=.:/$é\n"), min_size=1).filter(str.strip))
def test_any_cell_is_shown_as_it_was_typed(text):
    page = MarkdownIt("gfm-like", {"linkify": False}).render(markdown_table(["h"], [[text]]))
    cell = page.partition("<td>")[2].partition("</td>")[0]
    assert "<" not in cell and html.unescape(cell) == " ".join(text.split())


def test_new_results_are_added_to_those_of_the_same_weights(tmp_path):
    model, results = measured()
    write_card(model, tmp_path, results)
    write_card(model, tmp_path, measured("code")[1])
    assert {metric.dataset for metric in Results.from_pretrained(tmp_path).metrics} == {"wiki", "code"}


def test_a_comparison_with_a_pruned_model_is_not_passed_off_as_one_with_the_original(tmp_path):
    model, _ = measured()
    baseline = Baseline(model, Evaluation(texts=tiny.token_ids(), speed=False))
    text = write_card(model, tmp_path, baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.6)))).text
    assert "was pruned already" in text.split("> - ")[1] and "| unpruned |" not in text


def test_flops_count_from_the_original_and_stay_out_of_a_table_against_a_pruned_model(tmp_path):
    model = apply_pruning(tiny.build("llama"), MagnitudeConfig(flops=0.9, group_size=4), tiny.token_ids())
    baseline = Baseline(model, Evaluation(texts=tiny.token_ids(), speed=False))
    apply_pruning(model, MagnitudeConfig(flops=0.7, group_size=4), tiny.token_ids())
    text = write_card(model, tmp_path, baseline.compare(model)).text
    assert "FLOPs per sample go from" in text and "| FLOPs per sample |" not in text


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_active_parameters_are_shown_only_with_experts(family, tmp_path):
    text = write_card(apply_pruning(tiny.build(family), MagnitudeConfig(sparsity=0.5)), tmp_path).text
    assert ("active parameters" in text) == (family == "granitemoe")
    assert "50.0% sparsity was requested" in text and "FLOPs" not in text


def test_a_lost_class_is_shown_though_accuracy_holds(tmp_path):
    model, results = measured()
    held = dataclasses.replace(score("d", 0.94, 0.95, (-0.01, 0.02), "classification"), name="accuracy")
    lost = dataclasses.replace(score("d", 0.8, 0.5, (-0.4, -0.2), "classification"), name="macro F1")
    text = write_card(model, tmp_path, dataclasses.replace(results, metrics=[held, lost])).text
    assert "macro F1" in text.split("> - ")[1] and "No measured score fell" not in text
