"""sentence-transformers models, taken whole."""

import copy
import json

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from hf_prune import FisherConfig, PruningError, apply_pruning, calibrate, pruning_report, restore_shapes
from hf_prune.calibration.batches import Sampling, load_batches
from hf_prune.checkpoint.fingerprints import model_key
from hf_prune.cli.main import main
from hf_prune.cli.options import load_on_device
from hf_prune.support.sentence import embedding, unwrapped
from tests import embedders, tiny
from tests.embedders import SENTENCES

PROMPT = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}


def encode(model):
    return model.encode(SENTENCES, convert_to_tensor=True)


@pytest.mark.parametrize("route", ["object", "folder", "copy"])
@pytest.mark.parametrize("options", [{"pooling": "cls", "truncate_dim": 5}, {"include_prompt": False, **PROMPT}])
def test_calibration_sees_the_embeddings_that_encode_gives(route, options, tmp_path):
    whole = embedders.build(tmp_path / "bert", **options)
    whole.save(str(tmp_path / "whole"), create_model_card=False)
    keys = set(whole[0].model.state_dict())
    inner = load_on_device(str(tmp_path / "whole"), "cpu") if route == "folder" else unwrapped(whole)
    inner = copy.deepcopy(inner) if route == "copy" else inner
    for text in SENTENCES[:1] + SENTENCES[4:5]:  # the second is over max_seq_length
        (batch,) = load_batches(inner, Sampling(4, 512, None, 0), [text], None)
        found = embedding(inner, batch.inputs)
        torch.testing.assert_close(found, whole.encode([text], convert_to_tensor=True))
    assert found.requires_grad and set(inner.state_dict()) == keys


def test_other_models_have_no_embedding():
    assert embedding(tiny.build("bert").bert, {"input_ids": tiny.token_ids()}) is None


def test_scores_and_cache_keys_depend_on_the_pooling(tmp_path):
    first, mean = (embedders.build(tmp_path / mode, mode) for mode in ("cls", "mean"))
    assert model_key(unwrapped(first)) != model_key(unwrapped(mean))
    for model in (first, mean):
        config = FisherConfig(sparsity=0.5)
        apply_pruning(model, config, calibrate(model, config, SENTENCES))
        assert all(parameter.grad is None for parameter in model.parameters())
    assert not tiny.same_state(first[0].model, mean[0].model.state_dict())


@pytest.mark.parametrize("layout", ["compact", "portable"])
def test_it_saves_and_loads_as_a_sentence_transformer(layout, tmp_path, capsys):
    model = embedders.build(tmp_path / "bert", **PROMPT)
    model.save(str(tmp_path / "whole"), create_model_card=False)
    (tmp_path / "text.txt").write_text("\n".join(SENTENCES))
    assert apply_pruning(model, FisherConfig(flops=0.8, layout=layout), str(tmp_path / "text.txt")) is model
    report = pruning_report(model)
    assert report.flops_after <= 0.8 * report.flops_before
    model.save(str(tmp_path / "saved"), create_model_card=False)
    arguments = [f"--calibration={tmp_path}/text.txt", f"--layout={layout}", f"--output={tmp_path}/out"]
    assert main(["prune", str(tmp_path / "whole"), "--flops=0.8", *arguments]) == 0
    needs = "`import hf_prune` first, then" if layout == "compact" else "nothing but sentence-transformers to load:"
    assert capsys.readouterr().out.endswith(f'{needs} SentenceTransformer("{tmp_path}/out")\n')
    card = (tmp_path / "out" / "README.md").read_text()
    assert 'SentenceTransformer("out")' in card and "pipeline_tag: sentence-similarity" in card
    assert ("import hf_prune" in card) == (layout == "compact")
    expected = encode(model)
    for folder in ("saved", "out"):
        torch.testing.assert_close(encode(SentenceTransformer(str(tmp_path / folder), device="cpu")), expected)


def test_an_embedder_that_names_an_earlier_head_loads_without_it(tmp_path):
    whole = embedders.build(tmp_path / "bert")
    whole.save(str(tmp_path / "whole"), create_model_card=False)
    file = tmp_path / "whole" / "config.json"
    file.write_text(file.read_text().replace("BertModel", "BertForMaskedLM"))
    assert tiny.same_state(load_on_device(str(tmp_path / "whole"), "cpu"), whole[0].model.state_dict())


def test_nothing_is_imported_by_a_name_in_a_file(tmp_path):
    embedders.build(tmp_path / "bert").save(str(tmp_path / "whole"), create_model_card=False)
    file = tmp_path / "whole" / "2_Dense" / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "activation_function": "torch.hub.load"}))
    with pytest.raises(PruningError, match=r"activation 'torch\.hub\.load'"):
        load_on_device(str(tmp_path / "whole"), "cpu")
    file = tmp_path / "whole" / "modules.json"
    file.write_text(json.dumps([*json.loads(file.read_text()), {"path": "5_Own", "type": "this.Dense"}]))
    assert embedding(load_on_device(str(tmp_path / "whole"), "cpu"), {}) is None


def test_a_cross_encoder_is_pruned_by_its_scores(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = None
    for part in (tiny.build("bert", num_labels=1), tokenizer):
        part.save_pretrained(tmp_path / "bert")
    model = apply_pruning(CrossEncoder(str(tmp_path / "bert"), device="cpu"), FisherConfig(sparsity=0.5), SENTENCES)
    assert pruning_report(model).sparsity == 0.5
    model.save(str(tmp_path / "out"), create_model_card=False)
    pairs = [SENTENCES[:2], SENTENCES[2:4]]
    scores = CrossEncoder(str(tmp_path / "out"), device="cpu").predict(pairs)
    assert restore_shapes(model).predict(pairs) == pytest.approx(scores)


def test_a_model_without_a_transformer_is_refused():
    model = SentenceTransformer(modules=[modules.BoW(["fox"]), modules.Dense(1, 2)], device="cpu")
    with pytest.raises(PruningError, match="starts with a BoW"):
        apply_pruning(model, FisherConfig(sparsity=0.5), SENTENCES)
