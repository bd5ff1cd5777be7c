"""A structure from another package, in this one file: the units of BERT's pooler."""

import pytest
import torch

from hf_prune import FisherConfig, MagnitudeConfig, Structure, apply_pruning, pruning_report, register_structure
from hf_prune.structures import DenseUnits
from hf_prune.structures.structure import STRUCTURES
from tests import tiny


class PoolerUnits(DenseUnits):
    kind = "pooler"


@register_structure
class Pooler(Structure):
    name = "pooler"
    scored_like = "unit"

    def find(self, model):
        if model.config.model_type != "bert" or not hasattr(model, "classifier"):
            return []
        producers = {"bert.pooler.dense": model.bert.pooler.dense}
        return [PoolerUnits("bert.pooler", producers, ("classifier", model.classifier))]


def prune(config_class, **settings):
    config = config_class(sparsity=0.9, structure=["unit", "pooler"], **settings)
    return apply_pruning(tiny.build("bert"), config, tiny.token_ids(64))


@pytest.mark.parametrize("config", [(FisherConfig, "global"), (MagnitudeConfig, "layer")], ids=["fisher", "magnitude"])
def test_it_shares_one_budget_with_mlp_units_and_reloads(config, tmp_path, monkeypatch):
    masked, compact = (prune(config[0], scope=config[1], layout=layout) for layout in ("masked", "compact"))
    report = pruning_report(compact)
    assert {row.kind for row in report.layers if row.kept < row.size} == {"unit", "pooler"}
    of_targets = 2 * 48 * (32 + 1 + 32) + 32 * (32 + 1 + 2)
    assert (report.parameters_before - report.parameters_after) / of_targets == pytest.approx(0.9, abs=0.01)
    assert report.sparsity == pytest.approx(0.9, abs=0.01)
    torch.testing.assert_close(tiny.logits(compact), tiny.logits(masked))
    compact.save_pretrained(tmp_path)
    assert pruning_report(tiny.load("bert", tmp_path)) == report
    monkeypatch.delitem(STRUCTURES, "pooler")  # its checkpoints load without it
    assert torch.equal(tiny.logits(tiny.load("bert", tmp_path)), tiny.logits(compact))
