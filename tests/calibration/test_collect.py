import dataclasses

import pytest
import torch
from safetensors.torch import save_file

from hf_prune import (
    CoverageWarning,
    FisherConfig,
    HeaprConfig,
    PruningError,
    RandomConfig,
    Statistics,
    WandaConfig,
    apply_pruning,
    calibrate,
    pruning_report,
)
from hf_prune.calibration import blocks, objective, source
from hf_prune.evaluation import Reference
from hf_prune.offloading.paging import on_disk
from tests import tiny

FISHER = FisherConfig(sparsity=0.5, group_size=1)


def assert_close(first, second):
    for name, sums in first.sums.items():
        for key, value in sums.items():
            torch.testing.assert_close(second[name][key], value, rtol=1e-3, atol=float(value.abs().max()) * 1e-5)


@pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["laguna", "gpt2", "bert", "t5"])
def test_padding_and_batch_size_do_not_count(family, side):
    model, tokenizer = tiny.build(family), tiny.tokenizer()
    texts = ["A short one.", "A longer sentence, with more in it.", "Same length."]
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    alone = [tokenizer(text, return_tensors="pt") for text in texts]
    one_by_one = FisherConfig(sparsity=0.5, group_size=1, calibration_batch_size=1)
    assert_close(calibrate(model, one_by_one, alone), calibrate(model, FISHER, [padded]))


@pytest.fixture
def long_data(monkeypatch):
    """Token ids that count as three parts, dealt in runs of two samples."""
    monkeypatch.setattr(objective, "_PART_TOKENS", 8 * 24)
    monkeypatch.setattr(objective, "_RUN_TOKENS", 2 * 24)
    return tiny.token_ids(rows=24)


def test_long_data_is_probed_in_part_and_measured_whole(long_data, monkeypatch):
    model = tiny.build("granitemoe")
    thinned = calibrate(model, FISHER, long_data)
    assert_close(thinned, calibrate(model, dataclasses.replace(FISHER, calibration_batch_size=3), long_data))
    monkeypatch.undo()
    whole = calibrate(model, FISHER, long_data)
    silenced = long_data.clone()
    silenced[torch.arange(24) // 2 % 3 > 0] = -100
    part = calibrate(model, FISHER, {"input_ids": long_data, "labels": silenced})
    for target, sums in whole.sums.items():
        sums.update({name: 3 * total for name, total in part[target].items() if name.startswith("kl_")})
        if "harm_scale" in sums:  # the same trial, over scores that are three times as large
            sums["harm_scale"] = part[target]["harm_scale"] / 3
    assert_close(whole, thinned)


@pytest.mark.parametrize(("family", "passes"), [("granitemoe", 1), ("llama", 4)])
def test_long_data_takes_few_passes_and_prunes_as_its_statistics_do(family, passes, long_data):
    """A dense model's refit takes three more: of the unpruned model, and to fit and advance the pruned one."""
    model, twin, rows = tiny.build(family), tiny.build(family), {"forward": 0, "backward": 0}
    apply_pruning(twin, FISHER, calibrate(twin, FISHER, long_data))

    def count(module, args, output):
        if output.shape[1] == long_data.shape[1]:  # not a trial's windows
            rows["forward"] += len(output)
            rows["backward"] += len(output) * output.requires_grad

    hook = model.model.layers[-1].input_layernorm.register_forward_hook(count)
    apply_pruning(model, dataclasses.replace(FISHER, calibration_batch_size=2), long_data)
    hook.remove()
    assert 0 <= rows["forward"] - 24 * passes <= 4  # a batch finds the blocks; samples count FLOPs and predictions
    assert rows["backward"] == 8
    torch.testing.assert_close(tiny.logits(model), tiny.logits(twin), rtol=1e-3, atol=1e-4)


def test_the_trials_cost_no_more_for_more_data():
    def tokens_beyond_one_pass(rows):
        model, ids, seen = tiny.build("granitemoe"), tiny.token_ids(rows), []
        model.model.norm.register_forward_hook(lambda module, args, output: seen.append(output.shape[:2].numel()))
        calibrate(model, FISHER, ids)
        return sum(seen) - ids.numel()

    assert 0 < tokens_beyond_one_pass(256) == tokens_beyond_one_pass(512)


def test_one_forward_and_a_backward_for_each_kind_of_gradient_with_the_model_left_as_it_was():
    model = tiny.build("granitemoe", dtype=torch.bfloat16, max_position_embeddings=131_072).train()
    model.model.layers[0].eval().requires_grad_(False)
    flags = lambda: ([m.training for m in model.modules()], [p.requires_grad for p in model.parameters()])  # noqa: E731
    before, state, calls = flags(), tiny.snapshot(model), []
    model.model.norm.register_forward_hook(lambda module, args, output: calls.append(tuple(output.shape)))
    model.model.norm.register_full_backward_hook(lambda *_: calls.append("backward"))
    with torch.inference_mode():
        calibrate(model, FISHER, tiny.token_ids())
    assert calls[:3] == [(8, 24, 32), "backward", "backward"]
    assert all(call != "backward" and call[1] < 24 for call in calls[3:])  # the trials, on short windows
    assert flags() == before
    assert tiny.same_state(model, state)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    assert apply_pruning(model, FISHER, tiny.token_ids()) and calls.count("backward") == 3


def test_covariances_taken_by_block_as_on_an_accelerator_are_the_same(monkeypatch):
    expected = calibrate(tiny.build("laguna"), FISHER, tiny.token_ids())
    monkeypatch.setattr(source, "_on_accelerator", lambda model: True)
    assert_close(expected, calibrate(tiny.build("laguna"), FISHER, tiny.token_ids()))


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_the_refit_gives_the_same_with_its_hidden_states_on_disk(family, monkeypatch):
    monkeypatch.setattr(source, "_on_accelerator", lambda model: True)  # so that experts, too, go block by block
    config = FisherConfig(sparsity=0.5, group_size=1, calibration_batch_size=2)
    expected, stored = apply_pruning(tiny.build(family), config, tiny.token_ids()), []
    monkeypatch.setattr(blocks, "_HELD_BYTES", 0)
    monkeypatch.setattr(blocks, "on_disk", lambda *args: stored.append(on_disk(*args)) or stored[-1])
    assert tiny.same_state(apply_pruning(tiny.build(family), config, tiny.token_ids()), expected.state_dict())
    assert stored


@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_statistics_as_the_first_release_saved_them_still_serve_fisher(family, tmp_path):
    statistics = calibrate(tiny.build(family), FISHER, tiny.token_ids())
    for name, sums in statistics.sums.items():
        known = {"tokens", "activation", "gradient", "fisher", "routed_norm", *["covariance"] * name.endswith("weight")}
        statistics.sums[name] = {key: value for key, value in sums.items() if key in known}
    statistics.save_pretrained(tmp_path)
    fresh, old = (apply_pruning(tiny.build(family), FISHER, data) for data in (tiny.token_ids(), tmp_path))
    assert ["lacked" in " ".join(pruning_report(model).notes) for model in (fresh, old)] == [False, True]
    at_random = apply_pruning(tiny.build(family), RandomConfig(sparsity=0.5, structure="unit", group_size=1))
    reference = Reference(tiny.build(family), tiny.token_ids())
    assert reference.compare(old).kl < reference.compare(at_random).kl


def test_a_failure_leaves_the_model_as_it_was():
    model = tiny.build("granitemoe").train()
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.fill_(torch.nan)
    with pytest.raises(PruningError, match="NaN"):
        apply_pruning(model, FISHER, tiny.token_ids())
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert pruning_report(model).method is None


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_statistics_are_saved_and_serve_other_sparsities_and_methods(name, tmp_path):
    calibrate(tiny.build("qwen3_moe"), FISHER, tiny.token_ids()).save_pretrained(tmp_path / name)
    for config in (FisherConfig(sparsity=0.25, group_size=4), HeaprConfig(sparsity=0.6, group_size=2)):
        direct = apply_pruning(tiny.build("qwen3_moe"), config, tiny.token_ids())
        assert tiny.same_state(
            apply_pruning(tiny.build("qwen3_moe"), config, str(tmp_path / name)), direct.state_dict()
        )


def test_statistics_refuse_another_model_and_what_they_lack(tmp_path):
    statistics = calibrate(tiny.build("qwen3_moe"), FISHER, tiny.token_ids())
    with pytest.raises(PruningError, match="another model"):
        apply_pruning(tiny.build("qwen3_moe", seed=1), FISHER, statistics)
    with pytest.raises(PruningError, match="lack"):
        apply_pruning(tiny.build("qwen3_moe"), WandaConfig(sparsity=0.5), statistics)
    statistics["model.layers.0.mlp.experts"]["kl_fisher"][0] = torch.nan
    with pytest.raises(PruningError, match="NaN"):
        apply_pruning(tiny.build("qwen3_moe"), FISHER, statistics)
    save_file({"weight": torch.ones(1)}, tmp_path / "weights.safetensors")
    with pytest.raises(PruningError, match="no hf_prune statistics"):
        Statistics.from_pretrained(tmp_path / "weights.safetensors")


@pytest.mark.parametrize("method", [FisherConfig, HeaprConfig])
def test_an_expert_that_got_no_token_is_not_stripped(method):
    model, ids = tiny.build("qwen3_moe", num_experts=16), tiny.token_ids(1, 4)
    config = method(sparsity=0.4, group_size=4)
    with pytest.warns(CoverageWarning, match="got none"):
        statistics = calibrate(model, config, ids)
        rows = pruning_report(apply_pruning(model, config, statistics)).layers
    unseen = [w for row in rows for w, n in zip(row.widths, statistics[row.name]["tokens"][::24], strict=True) if not n]
    assert unseen
    assert min(unseen) >= 12


@pytest.mark.parametrize("family", ["whisper", "vit"])
def test_audio_and_images_need_no_labels(family):
    model = tiny.build(family)
    loader = torch.utils.data.DataLoader([(x, 0) for x in tiny.inputs(model)[model.main_input_name]], batch_size=3)
    assert all(
        sums["fisher"].all() for sums in calibrate(model, FisherConfig(sparsity=0.5, refit=False), loader).sums.values()
    )
    with pytest.raises(PruningError, match=model.main_input_name):
        calibrate(model, FISHER, ["text"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.tensor([[1, 999]]), "this model's tokenizer"),
        (torch.rand(2, 5), "integers"),
        (torch.tensor([[5]]), "two tokens"),
        (["text"], "tokenizer="),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(data, message):
    with pytest.raises(PruningError, match=message):
        calibrate(tiny.build("llama"), FISHER, data)


def test_pairs_of_inputs_and_class_numbers_are_not_taken_for_weighted_sources():
    model = apply_pruning(tiny.build("bert"), FisherConfig(sparsity=0.25), [(ids, 0) for ids in tiny.token_ids()])
    [data] = model.config.hf_prune["calibration"]
    assert (data["samples"], data["tokens"], data["sources"][0]["name"]) == (8, 192, "data that was passed in memory")
