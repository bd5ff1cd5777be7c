"""Files that earlier releases wrote, by `write_released.py`, open whole. They must never be written again."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_prune import PruningConfig, RandomConfig, apply_pruning, finalize_pruning, pruning_report
from hf_prune.evaluation import Reference, Results
from tests.checkpoint.write_released import CASES, IDS

RELEASED = Path(__file__).parent / "released"


@pytest.mark.filterwarnings("ignore:Training ended")
@pytest.mark.parametrize(("version", "name"), [(version, name) for version in CASES for name in CASES[version]])
def test_a_released_checkpoint_gives_its_logits_and_config(version, name):
    folder = RELEASED / name
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert model.config.quantization_config.format_version == version
    torch.testing.assert_close(model(IDS[:1]).logits, load_file(folder / "expected.safetensors")["logits"])
    saved = json.loads((folder / "pruning_config.json").read_text())
    assert saved.pop("format_version") == (3 if version == 3 else 1)
    assert saved.items() <= PruningConfig.from_pretrained(folder).to_dict().items()
    report = pruning_report(finalize_pruning(model))
    if "flops" in saved:
        assert report.flops_after / report.flops_before == pytest.approx(saved["flops"], abs=0.03)
    else:
        assert report.sparsity == pytest.approx(saved["sparsity"], abs=0.03)


def test_a_released_model_without_heads_and_a_sublayer_decodes_and_saves_as_it_was(tmp_path):
    folder = RELEASED / "sublayers"
    model = AutoModelForCausalLM.from_pretrained(folder)
    lost = {row.name: row.sparsity for row in pruning_report(model).layers if row.sparsity and "attn" in row.name}
    assert lost == {"model.layers.1.self_attn.*": 1, "model.layers.2.self_attn": 0.5}
    with torch.no_grad():
        last = model(IDS[:1, -1:], past_key_values=model(IDS[:1, :-1], use_cache=True).past_key_values).logits
    torch.testing.assert_close(last, load_file(folder / "expected.safetensors")["logits"][:, -1:])
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(*(load_file(f / "model.safetensors") for f in (tmp_path, folder)), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
def test_released_statistics_of_heads_and_sublayers_serve_their_config():
    folder = RELEASED / "sublayers"
    original = AutoModelForCausalLM.from_pretrained(folder / "unpruned")
    model = apply_pruning(copy.deepcopy(original), PruningConfig.from_pretrained(folder), folder)
    report, reference = pruning_report(model), Reference(original, IDS)
    assert 0.45 < report.flops_after / report.flops_before <= 0.5
    assert reference.compare(model).kl < reference.compare(apply_pruning(original, RandomConfig(flops=0.5), IDS)).kl


@pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
@pytest.mark.parametrize("method", ["fisher", "heapr"])
def test_released_statistics_still_prune(method):
    config = PruningConfig.from_dict({"method": method, "sparsity": 0.5, "group_size": 1})
    saved, fresh = (
        apply_pruning(AutoModelForCausalLM.from_pretrained(RELEASED / "experts" / "unpruned"), config, data)
        for data in (RELEASED / "experts", IDS)
    )
    assert pruning_report(saved).sparsity == 0.5
    if method == "heapr":  # Fisher's score has terms that these statistics lack
        torch.testing.assert_close(saved.state_dict(), fresh.state_dict())


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[2].glob("model_cards/*/evaluation.json")), ids=lambda f: f.parent.name
)
def test_released_results_open_whole(file, tmp_path):
    Results.from_pretrained(file.parent).save_pretrained(tmp_path)
    assert json.loads(file.read_text()).items() <= json.loads((tmp_path / file.name).read_text()).items()
