import copy
import dataclasses
import json
import pickle

import pytest
import torch

import hf_prune
from hf_prune import FisherConfig, GateConfig, IMPConfig, MagnitudeConfig, PruningConfig, PruningError, register_method
from tests import tiny

CONFIGS = [value for value in vars(hf_prune).values() if isinstance(value, type) and PruningConfig in value.__mro__[1:]]


@pytest.mark.parametrize("config_class", CONFIGS)
def test_a_saved_config_comes_back_as_its_own_class(config_class, tmp_path):
    config = config_class(sparsity=0.3, exclude_modules={"b", "a"}, seed=4)
    config.save_pretrained(tmp_path)
    assert PruningConfig.from_pretrained(tmp_path) == config


def test_defaults_follow_the_structure():
    assert (FisherConfig(sparsity=0.1).structure, FisherConfig(sparsity=0.1).layout) == ("unit", "compact")
    assert (MagnitudeConfig(sparsity=0.1).structure, MagnitudeConfig(sparsity=0.1).layout) == ("weight", "masked")
    assert MagnitudeConfig(structure="1:4").sparsity == 0.75
    assert FisherConfig(sparsity=0.1, layout="portable").scope == "layer"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sparsity": 25}, "0.25 for 25%"),
        ({"sparsity": float("nan")}, "fraction"),
        ({"sparsity": None}, "fraction"),
        ({"structure": "units"}, "Did you mean 'unit'"),
        ({"structure": "4:2"}, "0 < N < M"),
        ({"structure": "2:4"}, "removes 0.5"),
        ({"layout": "compcat"}, "Did you mean 'compact'"),
        ({"layout": "portable", "scope": "global"}, "one width"),
        ({"group_size": 0}, "at least 1"),
        ({"structure": "weight", "group_size": 8}, 'need structure="unit"'),
        ({"target_modules": "("}, "regular expression"),
        ({"refit": "no"}, "true or false"),
        ({"sparsty": 0.2}, "Did you mean 'sparsity'"),
        ({"method": "fischer"}, "Did you mean 'fisher'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(PruningError, match=message):
        PruningConfig.from_dict({"method": "fisher", "sparsity": 0.2, **settings})


def test_a_field_changed_later_is_checked_too():
    config = MagnitudeConfig(sparsity=0.5)
    config.sparsity = 2
    with pytest.raises(PruningError, match="fraction"):
        hf_prune.apply_pruning(tiny.build("llama"), config)


def test_a_newer_format_and_another_class_are_refused(tmp_path):
    FisherConfig(sparsity=0.1).save_pretrained(tmp_path)
    with pytest.raises(PruningError, match="not a MagnitudeConfig"):
        MagnitudeConfig.from_pretrained(tmp_path)
    file = tmp_path / "pruning_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format_version": 99}))
    with pytest.raises(PruningError, match="upgrade hf_prune"):
        PruningConfig.from_pretrained(tmp_path)


def test_a_saved_config_asks_for_no_newer_release_than_it_needs(tmp_path):
    def saved(**settings):
        FisherConfig(**settings).save_pretrained(tmp_path)
        assert PruningConfig.from_pretrained(tmp_path) == FisherConfig(**settings)
        values = json.loads((tmp_path / "pruning_config.json").read_text())
        return values["format_version"], values.keys() & {"flops", "size", "speedup"}

    assert saved(sparsity=0.5) == (1, set())
    assert saved(sparsity=0.5, structure="head") == (3, set())
    assert saved(flops=0.5, structure="unit") == (3, {"flops"})


def test_a_method_name_is_taken_once():
    with pytest.raises(PruningError, match="already registered"):
        register_method("fisher", type("Other", (PruningConfig,), {}))(print)


def test_imp_derives_the_third_of_sparsity_rounds_and_rate():
    assert IMPConfig(rounds=2).sparsity == pytest.approx(0.36)
    assert IMPConfig(sparsity=0.9).rounds == 11
    assert IMPConfig(sparsity=0.75, rounds=2).sparsity_at(1) == pytest.approx(0.5)
    with pytest.raises(PruningError, match="takes 2 rounds"):
        IMPConfig(sparsity=0.75, rate=0.5, rounds=3)
    with pytest.raises(PruningError, match="either l1"):
        GateConfig(sparsity=0.5, l1=1)


@pytest.mark.parametrize(
    ("config_class", "settings", "changes"),
    [
        (MagnitudeConfig, {"sparsity": 0.5}, {"structure": "unit"}),
        (MagnitudeConfig, {"sparsity": 0.5, "layout": "masked"}, {"structure": "unit"}),
        (MagnitudeConfig, {"structure": "2:4"}, {"structure": "1:4"}),
        (FisherConfig, {"sparsity": 0.5}, {"layout": "portable"}),
        (FisherConfig, {"sparsity": 0.5}, {"structure": "weight"}),
        (FisherConfig, {"sparsity": 0.5}, {"structure": "weight", "layout": "compact", "calibration_samples": 768}),
        (IMPConfig, {"rounds": 2}, {"rounds": 3}),
        (IMPConfig, {"sparsity": 0.5}, {"sparsity": 0.9, "rewind_threshold": 0.1, "metric": "accuracy"}),
    ],
)
def test_a_changed_config_is_as_if_constructed_so(config_class, settings, changes):
    config, expected = config_class(**settings), config_class(**settings | changes)
    assert dataclasses.replace(config, **changes) == expected
    for other in (copy.deepcopy(config), pickle.loads(pickle.dumps(config)), config):
        for name, value in changes.items():
            setattr(other, name, value)
        assert other == expected and other.to_dict() == expected.to_dict()


def test_a_default_that_is_handed_to_another_config_is_a_choice():
    assert MagnitudeConfig(sparsity=0.5, scope=hf_prune.WandaConfig(sparsity=0.5).scope).scope == "layer"


def test_a_method_that_returns_weights_cannot_prune_units():
    @dataclasses.dataclass(kw_only=True)
    class SolvingConfig(PruningConfig):
        statistics = ("activation",)

    register_method("solving", SolvingConfig, solves=True)(lambda target, *_: torch.zeros(target.shape))
    with pytest.raises(PruningError, match="returns weights"):
        hf_prune.apply_pruning(tiny.build("llama"), SolvingConfig(sparsity=0.5, structure="unit"), tiny.token_ids())


def test_a_second_step_keeps_the_notes_of_the_first():
    config = FisherConfig(sparsity=0.25, group_size=4, budget="active")
    model = hf_prune.apply_pruning(tiny.build("qwen3_moe"), config, tiny.token_ids(32))
    hf_prune.apply_pruning(model, MagnitudeConfig(sparsity=0.5, target_modules=["q_proj"]))
    assert "work per token" in str(hf_prune.pruning_report(model))
