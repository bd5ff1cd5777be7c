"""What every one-shot method, structure and layout must do, a third party's too."""

import copy
import json
from dataclasses import dataclass

import pytest
import torch

from hf_prune import (
    FisherConfig,
    HeaprConfig,
    MagnitudeConfig,
    PruningConfig,
    PruningError,
    RandomConfig,
    SparseGPTConfig,
    WandaConfig,
    apply_pruning,
    calibrate,
    finalize_pruning,
    pruning_report,
    register_method,
)
from hf_prune.structures.structure import recorded_targets
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")


@dataclass
class NoisyConfig(PruningConfig):
    statistics = ("activation",)
    noise: float = 0.5


@register_method("noisy", NoisyConfig)
def noisy_score(target, statistics, config):
    activation = statistics["activation"]
    signal = activation[:, None] * target.weight.abs() if target.kind == "weight" else activation
    return signal * (1 + config.noise * torch.rand(target.shape)) - 1


METHODS = (FisherConfig, HeaprConfig, RandomConfig, MagnitudeConfig, WandaConfig, SparseGPTConfig, NoisyConfig)
CASES = [
    pytest.param(family, method, structure, layout, id=f"{family}-{method.__name__}-{structure}-{layout}")
    for family in ("qwen3_moe", "llama")
    for method in METHODS
    for structure, layouts in {
        "unit": ("masked", "compact", *(["portable"] if family == "llama" else [])),
        "weight": ("masked", "compact"),
        "2:4": ("compact",),
    }.items()
    if structure.replace("2:4", "N:M") in method.structures
    for layout in layouts
]
every_case = pytest.mark.parametrize(("family", "method", "structure", "layout"), CASES)
with_any_sparsity = pytest.mark.parametrize(
    ("family", "method", "structure", "layout"), [case for case in CASES if case.values[2] != "2:4"]
)


def prune(model, method, structure, layout, sparsity=0.37, calibration=None, **settings):
    config = method(
        sparsity=None if structure == "2:4" else sparsity, structure=structure, layout=layout, group_size=1, **settings
    )
    return apply_pruning(model, config, [tiny.inputs(model)] if calibration is None else calibration)


def saved_bytes(model, folder):
    model.save_pretrained(folder)
    data = (folder / "model.safetensors").read_bytes()
    return len(data) - 8 - int.from_bytes(data[:8], "little")


def assert_round_trip(family, model, folder):
    report = pruning_report(model)
    assert saved_bytes(model, folder) == report.bytes_after
    loaded = tiny.load(family, folder)
    assert tiny.same_state(loaded, model.state_dict())
    assert torch.equal(tiny.logits(loaded), tiny.logits(model))
    assert pruning_report(loaded) == report
    return loaded


@every_case
def test_odd_sparsity_is_reported_saved_and_reloaded(family, method, structure, layout, tmp_path):
    model = tiny.build(family)
    parameters, embedding = model.num_parameters(), model.get_input_embeddings().weight.clone()
    before = saved_bytes(model, tmp_path / "before")
    report = pruning_report(prune(model, method, structure, layout))
    assert report.requested_sparsity == (0.5 if structure == "2:4" else 0.37)
    assert report.sparsity == pytest.approx(report.requested_sparsity, abs=0.011 if structure == "unit" else 5e-4)
    assert 0 < report.model_sparsity < report.sparsity
    assert (report.parameters_before, report.bytes_before) == (parameters, before)
    if layout == "masked":
        assert report.bytes_after == before
        assert 'saves nothing. layout="compact"' in str(report)
    else:
        assert report.bytes_after < before
        assert report.parameters_after < parameters
    loaded = assert_round_trip(family, model, tmp_path / "after")
    assert torch.equal(loaded.get_input_embeddings().weight, embedding)
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) == model.config.tie_word_embeddings
    assert_round_trip(family, finalize_pruning(loaded), tmp_path / "again")


@every_case
def test_an_excluded_layer_is_untouched(family, method, structure, layout, tmp_path):
    model = tiny.build(family)
    state, spared = tiny.snapshot(model), tiny.snapshot(model.model.layers[0])
    if layout == "portable":
        with pytest.raises(PruningError, match="cannot describe"):
            prune(model, method, structure, layout, calibration="no such file.txt", exclude_modules=["layers.0"])
        assert tiny.same_state(model, state)
        return
    prune(model, method, structure, layout, exclude_modules=["layers.0"])
    assert tiny.same_state(model.model.layers[0], spared)
    assert not tiny.same_state(model, state)
    assert_round_trip(family, model, tmp_path)


@with_any_sparsity
def test_sparsity_from_nothing_to_nearly_all(family, method, structure, layout):
    original = tiny.build(family)
    assert torch.equal(tiny.logits(prune(copy.deepcopy(original), method, structure, layout, 0)), tiny.logits(original))
    left = [original.num_parameters()]
    for sparsity in (0.1, 0.5, 0.9, 0.99):
        model = copy.deepcopy(original)
        if structure == "unit" and sparsity == 0.99:
            with pytest.raises(PruningError, match=r"highest possible sparsity is 0\.9(583|791)"):
                prune(model, method, structure, layout, sparsity)
            continue
        report = pruning_report(prune(model, method, structure, layout, sparsity))
        left.append(report.parameters_after - (report.zeros if layout == "masked" else 0))
        assert left[-1] < left[-2]
        assert tiny.logits(model).isfinite().all()


@every_case
def test_equal_weights_in_bf16_lose_exactly_the_requested_count(family, method, structure, layout):
    model = tiny.build(family, dtype=torch.bfloat16)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "proj" in name:
                parameter.fill_(0.05)
    report = pruning_report(prune(model, method, structure, layout, 0.25))
    assert report.sparsity == (0.5 if structure == "2:4" else 0.25)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@every_case
def test_zeros_last_through_adamw_and_a_deep_copy(family, method, structure, layout):
    model = copy.deepcopy(prune(tiny.build(family), method, structure, layout)).train()
    before = tiny.snapshot(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=0.1)
    for _ in range(20):
        model(tiny.token_ids(2, 8), labels=tiny.token_ids(2, 8)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter == 0, before[name] == 0), name
        assert not torch.equal(parameter, before[name]), name


@every_case
def test_seed_and_statistics_give_the_same_result(family, method, structure, layout):
    first, second, third = (tiny.build(family) for _ in range(3))
    random_state = torch.get_rng_state()
    prune(first, method, structure, layout, seed=3)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.rand(5)
    assert tiny.same_state(prune(second, method, structure, layout, seed=3), first.state_dict())
    config = method(sparsity=0.5, structure=structure, group_size=1, seed=3)
    prune(third, method, structure, layout, seed=3, calibration=calibrate(third, config, [tiny.inputs(third)]))
    if method is SparseGPTConfig:  # on data, each block sees the pruned blocks before it
        assert pruning_report(third).zeros == pruning_report(first).zeros
        first, third = first.model.layers[0], third.model.layers[0]
    torch.testing.assert_close(third.state_dict(), first.state_dict())


@every_case
def test_one_short_text_and_dead_units_give_a_finite_model(family, method, structure, layout):
    model = tiny.build(family)
    with torch.no_grad():
        mlp = model.model.layers[0].mlp
        (mlp.experts.gate_up_proj[:, :4] if family == "qwen3_moe" else mlp.gate_proj.weight[:4]).fill_(1e-30)
    prune(model, method, structure, layout, calibration=tiny.token_ids(1, 3))
    assert tiny.logits(model).isfinite().all()
    assert pruning_report(model).sparsity > 0.35


@with_any_sparsity
def test_a_second_pruning_counts_from_the_original(family, method, structure, layout, tmp_path):
    model = prune(tiny.build(family), method, structure, layout, 0.25)
    dead = {target.name: ~target.alive() for target in recorded_targets(model)}
    report = pruning_report(prune(model, method, structure, layout, 0.5))
    assert report.sparsity == pytest.approx(0.5, abs=1e-3)
    assert report.parameters_before == tiny.build(family).num_parameters()
    if layout == "masked":
        assert not any((target.alive() & dead[target.name]).any() for target in recorded_targets(model))
    assert_round_trip(family, model, tmp_path)
    with pytest.raises(PruningError, match="pruned already"):
        prune(model, method, structure, layout, 0.1)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_matches_its_masked_twin_and_reloads(family, tmp_path):
    for structure, method in (("unit", FisherConfig), ("weight", SparseGPTConfig), ("2:4", FisherConfig)):
        masked, compact = (prune(tiny.build(family), method, structure, layout) for layout in ("masked", "compact"))
        torch.testing.assert_close(tiny.logits(compact), tiny.logits(masked))
        assert not torch.allclose(tiny.logits(compact), tiny.logits(tiny.build(family)))
        assert_round_trip(family, masked, tmp_path / f"masked {method.__name__} {structure[0]}")
        assert_round_trip(family, compact, tmp_path / f"compact {method.__name__} {structure[0]}")


SUBLAYER_GOALS = {
    "head": {"structure": "head", "sparsity": 0.25, "scope": "global"},
    "layer": {"structure": "layer", "sparsity": 0.5},
    "mix": {"flops": 0.6, "group_size": 4},
}
SUBLAYER_CASES = [
    *((family, FisherConfig) for family in ("llama", "qwen3_moe", "gpt2", "bert", "vit", "t5")),
    *(("llama", method) for method in METHODS[1:] if "unit" in method.structures),
]


@pytest.mark.parametrize("goal", SUBLAYER_GOALS)
@pytest.mark.parametrize(("family", "method"), SUBLAYER_CASES)
def test_heads_and_sublayers_match_their_masked_twin_and_reload(family, method, goal, tmp_path):
    original = tiny.build(family)
    masked, compact = (
        apply_pruning(copy.deepcopy(original), method(**SUBLAYER_GOALS[goal], layout=layout), [tiny.inputs(original)])
        for layout in ("masked", "compact")
    )
    torch.testing.assert_close(tiny.logits(compact), tiny.logits(masked))
    assert not torch.equal(tiny.logits(compact), tiny.logits(original))
    assert compact.num_parameters() < masked.num_parameters() == original.num_parameters()
    assert pruning_report(compact).sparsity == pytest.approx(pruning_report(masked).sparsity)
    assert_round_trip(family, masked, tmp_path / "masked")
    assert_round_trip(family, compact, tmp_path / "compact")


PORTABLE_GOALS = {"head": {"structure": "head", "sparsity": 0.5}, "mix": {"flops": 0.85, "group_size": 4}}
LOAD_WITHOUT_HF_PRUNE = """
import pathlib, sys, torch
from tests import tiny
for folder in pathlib.Path(sys.argv[1]).iterdir():
    model, info = tiny.load(folder.name.split()[0], folder, output_loading_info=True)
    assert not any(info.values()), (folder.name, info)
    torch.testing.assert_close(tiny.logits(model), torch.load(folder / "logits.pt"))
    print(folder.name)
assert "hf_prune" not in sys.modules
"""


def test_portable_heads_and_mixes_load_in_stock_transformers(tmp_path, run_python):
    cases = [(family, "head") for family in ("llama", "qwen3", "qwen3_moe")]
    cases += [(family, "mix") for family in ("llama", "qwen3", "qwen3_moe", "gpt2", "bert", "vit", "t5", "whisper")]
    for family, goal in cases:
        model = tiny.build(family)
        apply_pruning(model, FisherConfig(**PORTABLE_GOALS[goal], layout="portable"), [tiny.inputs(model)])
        report, folder = pruning_report(model), tmp_path / f"{family} {goal}"
        assert report.sparsity == 0.5 if goal == "head" else report.flops_after <= 0.85 * report.flops_before
        assert_round_trip(family, model, folder)
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
        torch.save(tiny.logits(model), folder / "logits.pt")
    assert len(run_python("-c", LOAD_WITHOUT_HF_PRUNE, tmp_path).splitlines()) == len(cases)


@pytest.mark.parametrize("family", ["gpt2", "bert", "whisper"])
def test_portable_heads_are_refused_where_the_config_derives_their_width(family):
    model = tiny.build(family)
    state = tiny.snapshot(model)
    with pytest.raises(PruningError, match=r'cannot describe.*layout="compact"'):
        apply_pruning(model, FisherConfig(**PORTABLE_GOALS["head"], layout="portable"), [tiny.inputs(model)])
    assert tiny.same_state(model, state)
    with pytest.raises(PruningError, match="no stock config describes a block without one"):
        FisherConfig(structure="layer", sparsity=0.5, layout="portable")


def test_units_and_then_weights_round_trip(tmp_path):
    model = prune(tiny.build("llama"), MagnitudeConfig, "unit", "compact", exclude_modules=["layers.0"])
    prune(model, WandaConfig, "weight", "compact")
    assert_round_trip("llama", model, tmp_path / "both")
    prune(model, FisherConfig, "unit", "compact", 0.6)
    assert pruning_report(assert_round_trip("llama", model, tmp_path / "more")).zeros > 0


def test_a_bad_score_is_refused_with_the_model_unchanged():
    @dataclass
    class BrokenConfig(PruningConfig):
        fault: str = "shape"

    @register_method("broken", BrokenConfig)
    def score(target, statistics, config):
        if "layers.1" not in target.name:
            return torch.rand(target.shape)
        return torch.ones(3) if config.fault == "shape" else torch.full(target.shape, torch.nan)

    model = tiny.build("llama")
    state = tiny.snapshot(model)
    for fault, message in (("shape", "a tensor of shape"), ("nan", "NaN")):
        with pytest.raises(PruningError, match=message):
            apply_pruning(model, BrokenConfig(sparsity=0.5, scope="layer", fault=fault))
    assert tiny.same_state(model, state)
    assert not hasattr(model.config, "hf_prune")
