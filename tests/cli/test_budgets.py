import json
from pathlib import Path

import pytest

from hf_prune import FisherConfig, GradualConfig, MagnitudeConfig, PruningConfig, PruningError, apply_pruning
from hf_prune import pruning_report as report_of
from hf_prune.cli.main import main
from hf_prune.cli.recipe import read_recipe
from hf_prune.engine import limits
from hf_prune.engine.job import PruningJob
from hf_prune.support.tables import format_flops
from tests import tiny

SMALL = ["--group-size=4", "--set=calibration_length=16", "--device=cpu", "--output=out"]
MEASURE = ["--eval-text=text.txt", "--eval-samples=2", "--eval-length=16", "--no-speed"]
RECIPE = """
model: model
calibration: text.txt
pruning: {method: fisher, sparsity: 25%, group_size: 4, calibration_length: 16}
evaluation: {texts: {t: text.txt}, samples: 2, length: 16, speed: false}
runs:
  once: {pruning.flops: 70%}
  swept: {sweep: {methods: {fisher: {}}, sizes: [0.7, 0.9]}}
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny.build("llama"), tiny.tokenizer()):
        part.save_pretrained("model")
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog; 0123456789.\n" * 8)
    Path("recipe.yaml").write_text(RECIPE)


def prune(*options):
    assert main(["prune", "model", *SMALL, *options]) == 0
    return tiny.load("llama", "out")


def recorded_config(model):
    return model.config.hf_prune["configs"][-1]


def test_flops_equals_the_python_api_and_is_on_the_card():
    pruned = prune("--flops=70%", "--calibration=text.txt")
    config = FisherConfig(flops=0.7, group_size=4, calibration_length=16)
    assert tiny.same_state(pruned, apply_pruning(tiny.load("llama", "model"), config, "text.txt").state_dict())
    report, card = report_of(pruned), Path("out/README.md").read_text()
    assert 0.6 < report.flops_after / report.flops_before <= 0.7
    assert "70.0% of the FLOPs was requested" in card and "| flops | 0.7 |" in card
    assert f"| FLOPs per sample | {format_flops(report.flops_before)} | {format_flops(report.flops_after)} |" in card
    assert "active parameters" not in card and "| sparsity |" not in card


def test_the_saved_config_is_the_one_that_ran():
    pruned = prune("--sparsity=0.25", "--calibration=text.txt")
    assert PruningConfig.from_pretrained("out").to_dict() == recorded_config(pruned)


def test_a_size_in_bytes_bounds_the_file():
    prune("--size=100kB", "--method=magnitude")
    assert 80_000 < Path("out/model.safetensors").stat().st_size <= 100_000
    assert "A size of 100kB was requested" in Path("out/README.md").read_text()


def test_a_speedup_is_timed_on_the_data_that_is_given(monkeypatch):
    lengths = set()

    def limit_by_flops(model, targets, request, speedup, batches):
        lengths.update(batch.inputs["input_ids"].shape[1] for batch in batches)
        return limits._flops_limit(model, targets, 1 / speedup, batches)

    monkeypatch.setattr(limits, "TimedLimit", limit_by_flops)
    Path("rows.jsonl").write_text('{"text": "short"}\n')
    report = report_of(prune("--speedup=1.5", "--method=magnitude", "--calibration=rows.jsonl"))
    assert report.flops_before / report.flops_after >= 1.5 and lengths and max(lengths) < 16
    assert "1.5 times the speed was requested" in Path("out/README.md").read_text()


def test_a_method_that_reads_no_data_needs_none_for_flops():
    config = MagnitudeConfig(flops=0.7, group_size=4, calibration_length=16)
    expected = apply_pruning(tiny.load("llama", "model"), config)
    assert tiny.same_state(prune("--flops=0.7", "--method=magnitude"), expected.state_dict())


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        (["--structure=layer"], {"layer"}),
        (["--structure=unit,head"], {"unit", "head"}),
        (["--structure=unit", "--structure=head"], {"unit", "head"}),
        (["--structure=all"], {"unit", "head", "layer"}),
    ],
)
def test_structures_are_named_alone_or_together(options, kinds):
    options = [*options, "--group-size=1", "--sparsity=0.5", "--method=magnitude", "--calibration=text.txt"]
    assert {row.kind for row in report_of(prune(*options)).layers} == kinds


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune"], "Say how much to prune"),
        (["prune", "--flops=0.5", "--sparsity=0.5"], "not both"),
        (["prune", "--flops=0.5", "--set=size=0.5"], "not both"),
        (["prune", "--flops=50"], "share to keep"),
        (["prune", "--size=300"], "300MB"),
        (["prune", "--speedup=0.5"], "at least 1"),
        (["prune", "--flops=0.01"], "out of reach"),
        (["prune", "--flops=0.5", "--structure=unit,haed"], "Did you mean 'head'"),
        (["prune", "--size=0.8", "--structure=unit", "--method=magnitude"], "reads no data"),
        (["sweep", *MEASURE, "--flops", "0.5", "--sizes", "0.5"], "not both"),
        (["sweep", *MEASURE, "--set=speedup=2"], "--speedups"),
        (["sweep", *MEASURE, "--sizes", "0.9", "100kB"], "all sizes as shares"),
        (["sweep", *MEASURE, "--flops", "0.8", "0.01"], "out of reach"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_no_files(arguments, message, capsys):
    assert main([arguments[0], "model", *arguments[1:], *SMALL, "--calibration=text.txt"]) == 1
    assert message in capsys.readouterr().err and not Path("out").exists()


@pytest.mark.parametrize("data", [[], ["--calibration=text.txt"]])
def test_a_sweep_over_flops_with_a_method_that_reads_no_data(data):
    grid = ["--methods=magnitude", "--flops", "60%", "0.8", "--budget=kl=9"]
    assert main(["sweep", "model", *grid, *SMALL, *MEASURE, *data]) == 0
    results = json.loads(Path("out/results.json").read_text())
    assert results["best"].endswith("at 60.0% of the FLOPs")
    assert [point["config"]["flops"] for point in results["points"]] == [0.8, 0.6, 0.8, 0.6]
    assert "| method | asked for | sparsity | stored | FLOPs |" in Path("out/results.md").read_text()


def test_a_recipe_prunes_and_sweeps_under_a_budget():
    assert main(["run", "recipe.yaml", "--output=out", "--device=cpu"]) == 0
    pruned = tiny.load("llama", "out/once")
    assert report_of(pruned).flops_after <= 0.7 * report_of(pruned).flops_before
    assert PruningConfig.from_pretrained("out/once").to_dict() == recorded_config(pruned)
    points = json.loads(Path("out/swept/results.json").read_text())["points"]
    assert [point["config"]["size"] for point in points] == [0.9, 0.7, 0.9, 0.7]
    for point in points:
        before, after = point["results"]["costs"]["bytes"]
        assert after <= point["config"]["size"] * before


def test_an_override_replaces_the_recipes_amount_but_not_another_override():
    config = read_recipe("recipe.yaml", [("pruning.size", "1MB")], ["once"])["once"].pruning
    assert (config.sparsity, config.flops, config.size) == (None, None, "1MB")
    grid = read_recipe("recipe.yaml", [("sweep.speedups", [2])], ["swept"])["swept"].sweep
    assert (grid.sizes, grid.speedups) == (None, [2])
    with pytest.raises(PruningError, match="not both"):
        read_recipe("recipe.yaml", [("pruning.size", 0.5), ("pruning.speedup", 2)], ["once"])


@pytest.mark.parametrize("config", [MagnitudeConfig(sparsity=0.6), GradualConfig(sparsity=0.6)])
def test_every_way_in_refuses_a_model_that_is_being_pruned(config):
    model = apply_pruning(tiny.build("llama"), GradualConfig(sparsity=0.5))
    for start in (apply_pruning, PruningJob):
        with pytest.raises(PruningError, match="being pruned in training"):
            start(model, config, None, None)
