"""Files that earlier releases wrote, by `write_released.py`, open whole. They must never be written again."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_prune import PruningConfig, apply_pruning, finalize_pruning, pruning_report
from hf_prune.evaluation import Results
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
    assert saved.items() <= {"format_version": 1, **PruningConfig.from_pretrained(folder).to_dict()}.items()
    assert pruning_report(finalize_pruning(model)).sparsity == pytest.approx(saved["sparsity"], abs=0.03)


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
