import pytest
import torch

from hf_prune import FisherConfig, PruningError, Teacher, WandaConfig, apply_pruning
from tests import tiny

TEXT = "a cat sat on a mat, and so do we: it is a big red fox! Quick, jump up, lazy dog, or go by me. 0 1 2 3 4 5 6 7"
IDS = tiny.tokenizer()([TEXT], return_tensors="pt").input_ids
#: The same text from another tokenizer.
OTHER_IDS = (IDS + 100) % tiny.VOCABULARY


def trained():
    model = tiny.build("qwen2")
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return model


def test_text_from_another_tokenizer_is_refused():
    model = trained()
    before = tiny.snapshot(model)
    for config in (FisherConfig(sparsity=0.5), WandaConfig(sparsity=0.5)):
        with pytest.raises(PruningError, match=r"tokenizer.*BOS"):
            apply_pruning(model, config, OTHER_IDS)
    with pytest.raises(PruningError, match=r"tokenizer.*BOS"):
        Teacher(model, OTHER_IDS.repeat(4, 1))
    assert tiny.same_state(model, before)


@pytest.mark.parametrize("data", [IDS, tiny.token_ids(8, 128), tiny.token_ids(8, 128) % 50, torch.ones(2, 99).long()])
def test_its_own_text_and_random_tokens_pass(data):
    apply_pruning(trained(), WandaConfig(sparsity=0.5), data)


def test_an_untrained_model_passes():
    apply_pruning(tiny.build("llama"), WandaConfig(sparsity=0.5), OTHER_IDS)
