"""Statistics, cached results and a card's figures are those of the model at hand."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, RandomConfig, WandaConfig, apply_pruning, calibrate
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation, Results, sweep
from hf_prune.hub import write_card
from hf_prune.training import HealConfig, heal
from tests import tiny

WANDA = WandaConfig(sparsity=0.5)


def texts(name="wiki", **settings):
    return Evaluation(texts={name: tiny.token_ids()}, speed=False, **settings)


def published(folder, family="llama"):
    model = tiny.build(family)
    baseline = Baseline(model, texts())
    results = baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.5)))
    model.save_pretrained(folder)
    write_card(model, folder, results, "you/model")
    return model, results


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("resnet", lambda model: model.train()(**tiny.inputs(model, seed=1))),
        ("llama", lambda model: model.lm_head.weight.data[0, 1].add_(1)),
        ("llama", lambda model: setattr(model.config, "rms_norm_eps", 0.1)),
    ],
    ids=["batch norm", "one weight", "config"],
)
def test_statistics_are_refused_after_a_change(family, change):
    model = tiny.build(family)
    statistics = calibrate(model, WANDA, [tiny.inputs(model)])
    change(model)
    with pytest.raises(PruningError, match="Calibrate again"):
        apply_pruning(model.eval(), WANDA, statistics)


@pytest.mark.parametrize("family", ["resnet", "granitemoe", "t5", "whisper"])
def test_statistics_survive_a_reload_in_bf16(family, tmp_path):
    model = tiny.build(family)
    statistics = calibrate(model, WANDA, [tiny.inputs(model)])
    model.save_pretrained(tmp_path)
    apply_pruning(tiny.load(family, tmp_path, dtype=torch.bfloat16), WANDA, statistics)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_an_offloaded_model_is_known_by_its_weights(family, tmp_path):
    _, results = published(tmp_path / "model", family)
    options = {"device_map": {"model": "disk", "lm_head": "disk"}, "offload_folder": tmp_path / "offloaded"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert "wiki" in write_card(model, tmp_path / "model", results).text


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_a_model_changed_by_code_is_measured_anew(how, tmp_path):
    model = tiny.build("llama")
    baseline, mlp = Baseline(model, texts(cache=tmp_path)), model.model.layers[0].mlp
    assert baseline.compare(model)["wiki", "kl"].after < 1e-6
    if how == "hook":
        mlp.register_forward_hook(lambda module, args, output: output * 0)
    else:
        mlp.forward = torch.zeros_like
    assert baseline.compare(model)["wiki", "kl"].after > 1e-3
    results = baseline.compare(apply_pruning(model, MagnitudeConfig(sparsity=0.5)))
    with pytest.raises(PruningError, match="hooks"):
        write_card(model, tmp_path / "model", results)


@pytest.mark.parametrize("family", ["bert", "vit", "t5", "whisper"])
def test_speed_is_measured_without_data(family):
    model = tiny.build(family)
    assert Baseline(model, Evaluation(speed=True)).compare(model).costs["latency"][1] > 0


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("resnet", {}, "cannot be timed"),
        ("vit", {"timed_tokens": 8}, "timed_tokens"),
        ("llama", {"texts": tiny.token_ids(), "batch_size": 2}, "batch_size"),
        ("llama", {"samples": 2}, "samples"),
        ("llama", {"length": 8}, "length"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(family, settings, message):
    with pytest.raises(PruningError, match=message):
        Baseline(tiny.build(family), Evaluation(**settings))


def test_saving_new_weights_takes_the_old_figures_off_the_card(tmp_path):
    model, _ = published(tmp_path)
    card = tmp_path / "README.md"
    card.write_text(before := card.read_text() + "\nMy own words.\n")
    model.save_pretrained(tmp_path)
    assert card.read_text() == before
    apply_pruning(model, MagnitudeConfig(sparsity=0.9)).save_pretrained(tmp_path)
    text = card.read_text()
    assert "wiki" not in text and "90.0%" in text and "My own words." in text and '("you/model")' in text
    assert not (tmp_path / "evaluation.json").exists() and not list(tmp_path.glob("*.png"))


def test_figures_leave_the_card_after_a_change_to_the_config(tmp_path):
    model, results = published(tmp_path)
    model.config.rms_norm_eps = 0.1
    model.config.save_pretrained(tmp_path)
    with pytest.raises(PruningError, match="Measure it again"):
        write_card(model, tmp_path, results)
    assert "wiki" not in write_card(model, tmp_path).text


def test_a_card_is_not_written_beside_other_weights(tmp_path):
    model, _ = published(tmp_path)
    before = (tmp_path / "README.md").read_text()
    model.model.norm.weight.data.mul_(2)
    with pytest.raises(PruningError, match="Save it there first"):
        write_card(model, tmp_path, Baseline(tiny.build("llama"), texts()).compare(model))
    assert (tmp_path / "README.md").read_text() == before


def test_figures_against_another_baseline_replace_the_cards(tmp_path):
    published(tmp_path / "pruned")
    tiny.tokenizer().save_pretrained(tmp_path / "pruned")
    (tmp_path / "text.txt").write_text("some words " * 20)
    for seed, expected in enumerate([{"wiki", "new"}, {"new"}]):
        tiny.build("llama", seed).save_pretrained(tmp_path / f"base{seed}")
        options = ["--unpruned", str(tmp_path / f"base{seed}"), "--eval-text", f"new={tmp_path / 'text.txt'}"]
        assert main(["eval", str(tmp_path / "pruned"), *options, "--eval-length", "32", "--no-speed", "--card"]) == 0
        assert {metric.dataset for metric in Results.from_pretrained(tmp_path / "pruned").metrics} == expected


def test_a_baseline_that_is_not_the_base_model_is_named_as_such(tmp_path):
    model = tiny.build("llama")
    model.config.name_or_path = "you/base"
    baselines = [Baseline(base, texts()) for base in (model, tiny.build("llama", seed=1))]
    apply_pruning(model, MagnitudeConfig(sparsity=0.5))
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    cards = [write_card(model, tmp_path, baseline.compare(model)).text for baseline in baselines]
    assert ["of another model" in card for card in cards] == [False, True]


def test_results_saved_by_the_first_release_stay_on_the_card(tmp_path):
    model, _ = published(tmp_path)
    saved = json.loads((tmp_path / "evaluation.json").read_text())
    first = {key: value for key, value in saved.items() if key not in ("baseline_model", "hooked")}
    (tmp_path / "evaluation.json").write_text(json.dumps({**first, "model": saved["model"][:64]}))
    assert "wiki" in write_card(model, tmp_path).text


def test_the_card_gives_the_settings_of_each_step_and_of_healing(tmp_path):
    model = tiny.build("llama")
    teacher = copy.deepcopy(model)
    apply_pruning(model, FisherConfig(sparsity=0.5, refit=False), tiny.token_ids())
    heal(model, teacher, [tiny.token_ids(32)], HealConfig(rank=3, epochs=2))
    apply_pruning(model, MagnitudeConfig(sparsity=0.3))
    first, second = write_card(model, tmp_path).text.split("Step 2:")
    assert "| refit | false |" in first and "| rank | 3 |" in first and "| method | magnitude |" in second


def test_a_sweeps_control_is_drawn_several_times():
    model, evaluation = tiny.build("llama"), texts()
    result = sweep(model, ["magnitude"], [0.5], evaluation)
    baseline = Baseline(model, evaluation)
    draws = [apply_pruning(copy.deepcopy(model), RandomConfig(sparsity=0.5, seed=seed)) for seed in range(3)]
    kls = [baseline.compare(draw)["wiki", "kl"].after for draw in draws]
    assert result.points[1].results["wiki", "kl"].after == pytest.approx(sum(kls) / 3)
    assert f"3 seeds: {min(kls):.3f} to {max(kls):.3f}" in str(result)
    result.points, result.budget = result.points[1:], {"kl": max(kls) - 1e-6}
    assert result.best is None
