import pytest
import torch
import transformers

from hf_prune import LeNetConfig, MagnitudeConfig, MLPConfig, apply_pruning, pruning_report
from tests import tiny


@pytest.mark.parametrize("layout", ["masked", "compact", "portable"])
@pytest.mark.parametrize(
    ("config", "parameters", "widths"),
    [(LeNetConfig(), 431_080, [10, 25, 250]), (MLPConfig(), 1_740_682, [256, 128, 64])],
)
def test_the_reference_networks_prune_and_load_through_auto(config, parameters, widths, layout, tmp_path):
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    assert model.num_parameters() == parameters
    apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit", layout=layout)).save_pretrained(tmp_path)
    for auto in (transformers.AutoModel, transformers.AutoModelForImageClassification):
        loaded = auto.from_pretrained(tmp_path)
        assert torch.equal(tiny.logits(loaded), tiny.logits(model))
        assert [row.kept for row in pruning_report(loaded).layers] == widths
        assert not hasattr(loaded.config, "quantization_config")
