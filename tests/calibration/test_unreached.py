"""Text alone says nothing about the parts of a model that only images reach."""

import pytest
import torch
import transformers

from hf_prune import FisherConfig, PruningError, SparseGPTConfig, WandaConfig, apply_pruning, calibrate, pruning_report
from tests import families, tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **tiny._ENCODER}
    text = {"model_type": "llama", **tiny.FAMILIES["llama"][1]}
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3, image_seq_length=4)
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config).eval()


@pytest.mark.parametrize(
    "config", [FisherConfig(sparsity=0.5), WandaConfig(sparsity=0.5), SparseGPTConfig(sparsity=0.5)]
)
@pytest.mark.parametrize("saved", [False, True])
def test_a_vision_tower_stays_whole_and_the_report_says_why(config, saved):
    model = llava()
    tower = tiny.snapshot(model.model.vision_tower)
    data = calibrate(model, config, tiny.token_ids()) if saved else tiny.token_ids()
    report = pruning_report(apply_pruning(model, config, data))
    assert tiny.same_state(model.model.vision_tower, tower)
    assert report.sparsity == 0.5
    assert "Only text was seen" in str(report) and "never reached" in str(report)


def test_with_images_the_tower_is_pruned_too():
    ids = tiny.token_ids()
    ids[:, :4] = 3
    data = {"input_ids": ids, "pixel_values": torch.randn(8, 3, 8, 8)}
    report = pruning_report(apply_pruning(llava(), FisherConfig(sparsity=0.5, scope="layer"), data))
    assert any("vision_tower" in row.name for row in report.layers) and "Only text" not in str(report)


def test_naming_only_what_the_data_misses_is_an_error():
    with pytest.raises(PruningError, match="reached none"):
        apply_pruning(llava(), WandaConfig(sparsity=0.5, target_modules=["vision_tower"]), tiny.token_ids())


def test_experts_that_no_text_uses_are_kept_for_the_images():
    model, config = families.build("qwen3_vl_moe"), FisherConfig(sparsity=0.3, group_size=4)
    statistics = calibrate(model, config, tiny.token_ids(1, 2))
    rows = pruning_report(apply_pruning(model, config, statistics)).layers
    tokens = [count for row in rows for count in statistics[row.name]["tokens"][:: families.WIDTH]]
    widths = [width for row in rows for width in row.widths]
    assert {width for width, count in zip(widths, tokens, strict=True) if not count} == {families.WIDTH}
