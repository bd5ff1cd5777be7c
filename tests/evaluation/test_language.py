import pytest
import torch

from hf_prune import MagnitudeConfig, PruningError, apply_pruning
from hf_prune.evaluation import Reference, compare_speed, perplexity
from tests import tiny


@torch.no_grad()
def test_perplexity_and_kl_follow_their_definitions():
    model, ids = tiny.build("granitemoe"), tiny.token_ids()
    before, reference = model(ids, labels=ids), Reference(model, ids)
    assert perplexity(model, ids) == pytest.approx(float(before.loss.exp()), rel=1e-5)
    assert reference.compare(model).kl == 0
    after = apply_pruning(model, MagnitudeConfig(sparsity=0.5))(ids, labels=ids)
    p, q = (torch.distributions.Categorical(logits=output.logits[:, :-1]) for output in (before, after))
    result = reference.compare(model)
    assert result.kl == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=1e-4)
    assert result.perplexity_after == pytest.approx(float(after.loss.exp()), rel=1e-5)
    assert result.tokens == 8 * 23


def test_a_classifier_has_no_perplexity():
    with pytest.raises(PruningError, match="causal language model"):
        perplexity(tiny.build("bert"), tiny.token_ids())


def test_speed_is_given_for_each_contender_and_leaves_its_mode():
    model = tiny.build("llama").train()
    speeds = compare_speed({"one": model}, tiny.token_ids(1), new_tokens=2, rounds=1)
    assert list(speeds) == ["one"]
    assert model.training
