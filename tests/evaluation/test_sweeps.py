import json
import weakref

import pytest

from hf_prune import FisherConfig, HeaprConfig, PruningError, WandaConfig, apply_pruning
from hf_prune.calibration import collect
from hf_prune.cli.main import main
from hf_prune.engine.sharing import calibrate_for_all
from hf_prune.evaluation import Evaluation, Reference, sweep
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


def test_methods_with_their_default_amounts_share_the_largest_draw():
    model, short = tiny.build("granitemoe"), {**UNITS, "calibration_length": 8}
    configs = [HeaprConfig(**short), FisherConfig(**short)]
    statistics = calibrate_for_all(model, configs, "python", tiny.tokenizer())(Cache())
    assert configs[0].calibration_samples < configs[1].calibration_samples == statistics.data["samples"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": [FisherConfig(**UNITS), HeaprConfig(**UNITS, calibration_samples=8)]}, "must agree"),
        ({"sparsities": [0.25, 0.99]}, "highest possible"),
        ({"sparsities": [25]}, "0.25 for 25%"),
        ({"budget": {"perplexty": 0.1}}, "Did you mean 'perplexity'"),
        ({"methods": ["gradual"]}, "during training"),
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
