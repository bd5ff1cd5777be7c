import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_prune import FisherConfig, MagnitudeConfig, PruningError, apply_pruning, calibrate, pruning_report
from hf_prune.methods import fisher
from hf_prune.structures.routed import routed_layers
from tests import tiny


def skewed():
    """Some experts get many more tokens than others."""
    model = tiny.build("granitemoe")
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(0.15)
    return model


STATISTICS = calibrate(skewed(), FisherConfig(sparsity=0, group_size=1), tiny.token_ids(32))
SCORES = {layer.name: fisher.score(layer, STATISTICS[layer.name], None) for layer in routed_layers(skewed())}


def work_and_harm(model):
    """The share of the experts' work per token that is gone, and the sum of the scores of the atoms that are."""
    work = total = harm = 0
    for row in pruning_report(model).layers:
        tokens, scores = STATISTICS[row.name]["tokens"].view(4, 24), SCORES[row.name].view(4, 24)
        work, total = work + (tokens[:, 0] * torch.tensor(row.widths)).sum(), total + tokens.sum()
        harm += sum(expert.sort().values[: 24 - width].sum() for expert, width in zip(scores, row.widths, strict=True))
    return float(1 - work / total), float(harm)


@settings(max_examples=8)
@given(st.floats(0.1, 0.8))
def test_the_requested_share_of_the_work_goes_at_no_more_harm_than_by_a_stored_budget(sparsity):
    by_size = apply_pruning(skewed(), FisherConfig(sparsity=sparsity, group_size=1), STATISTICS)
    share, harm = work_and_harm(by_size)
    by_use = apply_pruning(skewed(), FisherConfig(sparsity=share, group_size=1, budget="active"), STATISTICS)
    assert work_and_harm(by_use)[0] == pytest.approx(share, abs=0.006)
    assert work_and_harm(by_use)[1] <= harm * 1.03


def test_the_report_shows_the_active_parameters_that_were_asked_for():
    model = apply_pruning(skewed(), FisherConfig(sparsity=0.5, group_size=1, budget="active"), STATISTICS)
    report, experts_per_token = pruning_report(model), 2 * 2 * 24 * 3 * 32
    assert report.active_parameters_before - report.active_parameters_after == pytest.approx(
        experts_per_token / 2, rel=0.02
    )
    assert report.sparsity != pytest.approx(0.5, abs=0.01)


def test_a_method_that_sees_no_routing_is_refused():
    with pytest.raises(PruningError, match="calibrates"):
        MagnitudeConfig(sparsity=0.5, structure="unit", budget="active")
