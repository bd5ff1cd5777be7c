import dataclasses
import json
import weakref

import pytest

from hf_prune import FisherConfig, HeaprConfig, PruningError, WandaConfig, apply_pruning
from hf_prune.calibration import collect
from hf_prune.cli.main import main
from hf_prune.engine.sharing import calibrate_for_all
from hf_prune.evaluation import Evaluation, Reference, sweep
from hf_prune.evaluation.sweep_grid import Amounts, sweep_grid
from hf_prune.support.cache import Cache
from tests import tiny

UNITS = {"sparsity": 0, "group_size": 4, "structure": "unit"}
SPARSITIES = [0.125, 0.25, 0.5, 0.75]


def test_a_sweep_calibrates_once_holds_one_model_and_names_the_smallest_within_budget(monkeypatch, tmp_path):
    passes, backward, alive = [], collect.backward, weakref.WeakSet()
    monkeypatch.setattr(collect, "backward", lambda *arguments: passes.append(backward(*arguments)))

    def load():
        assert not alive
        alive.add(model := tiny.build("granitemoe"))
        return model

    held_out = tiny.token_ids(seed=1)
    evaluation = Evaluation(texts={"t": held_out}, speed=False, cache=tmp_path)
    methods = [FisherConfig(**UNITS), HeaprConfig(**UNITS), WandaConfig(**UNITS)]
    result = sweep(load, methods, SPARSITIES, evaluation, tiny.token_ids())
    assert len(passes) == 1
    assert [point.method for point in result.points[::4]] == ["fisher", "heapr", "wanda", "random"]
    assert [point.sparsity for point in result.points[-4:]] == SPARSITIES
    sweep(load, methods, [0.25], evaluation, tiny.token_ids())
    assert len(passes) == 1

    model = tiny.build("granitemoe")
    reference = Reference(model, held_out)
    kl = reference.compare(apply_pruning(model, HeaprConfig(sparsity=0.5, group_size=4), tiny.token_ids())).kl
    assert result.points[6].results["t", "kl"].after == pytest.approx(kl)
    result.budget = {"kl": kl}
    assert result.best.sparsity == 0.5 and result.best.results["t", "kl"].after <= kl
    result.budget = {"t/kl": 0}
    assert "No model is within" in result.verdict()


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_a_sweep_over_flops_holds_the_control_to_the_same_budget_on_the_same_data(family, tmp_path):
    evaluation = Evaluation(texts={"t": tiny.token_ids(seed=1)}, speed=False, cache=False)
    config = FisherConfig(sparsity=0.1, group_size=4, calibration_samples=8, calibration_length=24)
    settings = {"evaluation": evaluation, "calibration": tiny.token_ids(), "budget": {"kl": 9}, "random_seeds": 2}
    result = sweep(tiny.build(family), [config], flops=[0.7, 0.9, 0.7], **settings)
    assert [point.label for point in result.points] == [
        f"{method} at {share}.0% of the FLOPs" for method in ("fisher", "random") for share in (90, 70)
    ]
    assert len({(point.flops[0], point.config["structure"]) for point in result.points}) == 1
    for point in result.points:
        assert point.config["flops"] - 0.1 < point.flops[1] / point.flops[0] <= point.config["flops"]
    assert result.best is result.points[1] and "is fisher at 70.0% of the FLOPs" in result.verdict()
    assert ("active parameters" in result.table()[0]) == (family == "granitemoe")

    model = tiny.build(family)
    reference = Reference(model, tiny.token_ids(seed=1))
    apply_pruning(model, dataclasses.replace(config, sparsity=None, flops=0.7), tiny.token_ids())
    assert result.best.results["t", "kl"].after == pytest.approx(reference.compare(model).kl)
    result.save(tmp_path)
    assert (tmp_path / "quality.png").exists()


@pytest.mark.parametrize(
    ("name", "given", "in_order"),
    [("sizes", ["1MiB", "2MB", "1MB"], ["2MB", "1MiB", "1MB"]), ("speedups", [2, 1.5], [1.5, 2])],
)
def test_amounts_go_from_the_least_pruned_to_the_most(name, given, in_order):
    grid = sweep_grid(["magnitude"], Amounts(name, given))
    assert [(method, getattr(config, config.measure)) for method, config in grid] == [
        (method, amount) for method in ("magnitude", "random") for amount in in_order
    ]


def test_methods_with_their_default_amounts_share_the_largest_draw():
    model, short = tiny.build("granitemoe"), {**UNITS, "calibration_length": 8}
    configs = [HeaprConfig(**short), FisherConfig(**short)]
    statistics = calibrate_for_all(model, configs, "python", tiny.tokenizer())(Cache(), [])
    assert configs[0].calibration_samples < configs[1].calibration_samples == statistics.data["samples"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": [FisherConfig(**UNITS), HeaprConfig(**UNITS, calibration_samples=8)]}, "must agree"),
        ({"sparsities": [0.25, 0.99]}, "highest possible"),
        ({"sparsities": [25]}, "0.25 for 25%"),
        ({"budget": {"perplexty": 0.1}}, "Did you mean 'perplexity'"),
        ({"methods": ["gradual"]}, "during training"),
        ({"sparsities": None}, "needs one list"),
        ({"sparsities": []}, "not empty"),
        ({"flops": [0.5]}, "not both sparsities and flops"),
        ({"sparsities": None, "flops": 0.5}, "must be a list"),
        ({"sparsities": None, "flops": [0.9, 0.01]}, "out of reach"),
        ({"evaluation": Evaluation()}, "something to measure"),
    ],
)
def test_a_faulty_sweep_is_refused_before_calibration(changes, message, monkeypatch):
    monkeypatch.setattr(collect, "backward", None)
    evaluation = Evaluation(texts=tiny.token_ids(), speed=False)
    settings = {"methods": [FisherConfig(**UNITS)], "sparsities": [0.25], "evaluation": evaluation, **changes}
    with pytest.raises(PruningError, match=message):
        sweep(tiny.build("granitemoe"), calibration=tiny.token_ids(), **settings)


def test_the_command_writes_json_a_table_and_plots(tmp_path, capsys):
    tiny.build("granitemoe").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    data = ["--calibration", "python", "--set", "calibration_samples=2", "--eval-text", "docs=python:held-out"]
    grid = ["--sparsities", "25%", "0.5", "--group-size", "4", "--budget", "kl=9", "--eval-samples", "2"]
    assert main(["sweep", str(tmp_path / "model"), *data, *grid, "--output", str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out" / "results.json").read_text())["best"].endswith("at 50%")
    assert "| docs kl | speed-up | efficiency |" in (tmp_path / "out" / "results.md").read_text()
    assert sorted(file.stem for file in (tmp_path / "out").glob("*.png")) == ["experts", "quality", "speed"]
