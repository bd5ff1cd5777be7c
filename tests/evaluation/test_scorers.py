"""Each kind of model is measured in its own terms. The expected figures are computed here, the slow and plain way."""

import copy
import json

import datasets
import jiwer
import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn.neighbors import NearestNeighbors
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from hf_prune import MagnitudeConfig, PruningError, apply_pruning
from hf_prune.evaluation import Baseline, Evaluation, sweep
from hf_prune.evaluation.confusion import most_harmed_classes
from hf_prune.evaluation.scorers.answers import answer_f1
from hf_prune.evaluation.scorers.entities import entities
from hf_prune.evaluation.scorers.texts import by_word, word_errors
from tests import embedders, tiny, tiny_media

WORDS = [f"w{number}" for number in range(60)]
TAGS = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]
CONLL_ORDER = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def sentences(count, seed=0, longest=8):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(4, longest))) for _ in range(count)]


def word_tokenizer():
    """Words from w10 on are two tokens."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[:10], *(f"##{digit}" for digit in range(10))]
    core = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", mask_token="[MASK]")


def bert(auto, **changes):
    torch.manual_seed(0)
    return auto.from_config(tiny.build("bert", initializer_range=0.4, **changes).config).eval()


def tagger(**changes):
    return bert(tf.AutoModelForTokenClassification, id2label=dict(enumerate(TAGS)), **changes)


def measure(model, processor, speed=False, **settings):
    """The metrics by name, the pruned model, and the results."""
    pruned = apply_pruning(copy.deepcopy(model), MagnitudeConfig(sparsity=0.3, structure="weight"))
    results = Baseline(model, Evaluation(**settings, speed=speed, cache=False), processor).compare(pruned)
    for metric in results.metrics:
        assert metric.interval[0] - 1e-9 <= metric.after - metric.before <= metric.interval[1] + 1e-9, metric
    return {metric.name: metric for metric in results.metrics}, pruned, results


@torch.no_grad()
def word_tags(model, words):
    encoded = word_tokenizer()(words, is_split_into_words=True, return_tensors="pt")
    tags = model(**encoded).logits[0].argmax(-1)
    return [TAGS[tags[encoded.word_to_tokens(word).start]] for word in range(len(words))]


def f1(true, predicted):
    wanted, found = ({(n, e) for n, tags in enumerate(rows) for e in entities(tags)} for rows in (true, predicted))
    return 2 * len(wanted & found) / (len(wanted) + len(found))


def test_a_tagger_gets_one_f1_however_its_tags_are_saved(tmp_path):
    model, words = tagger(), [text.split() for text in sentences(12)]
    own = [word_tags(model, row) for row in words]
    true = [["O", *tags[1:]] for tags in own]
    named = datasets.Dataset.from_dict({"tokens": words, "ner_tags": true})
    in_conll_order = [list(map(CONLL_ORDER.index, tags)) for tags in true]
    numbered = datasets.Dataset.from_dict({"tokens": words, "ner_tags": in_conll_order})
    named.to_pandas().to_csv(tmp_path / "pandas.csv")
    forms = [
        named,
        numbered.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=CONLL_ORDER))),
        [{"Words": row, "Tags": list(map(TAGS.index, tags))} for row, tags in zip(words, true, strict=True)],
        tmp_path / "pandas.csv",
    ]
    found = [measure(model, word_tokenizer(), labelled=form) for form in forms]
    metrics, pruned, results = found[0]
    after = [word_tags(pruned, row) for row in words]
    assert (metrics["entity F1"].before, metrics["entity F1"].after) == pytest.approx((f1(true, own), f1(true, after)))
    assert metrics["same entities"].after == pytest.approx(f1(own, after)) and f1(own, after) < 1
    assert results.confusion["labels"] == TAGS
    assert all(other[0] == metrics for other in found)
    unlabelled, _, _ = measure(model, word_tokenizer(), unlabelled=sentences(12))
    assert unlabelled["same entities"].after == metrics["same entities"].after
    with pytest.raises(PruningError, match="not in its order"):
        measure(model, word_tokenizer(), labelled=numbered)


def test_a_tagger_reads_all_of_a_text_that_is_longer_than_its_context():
    model = tagger(max_position_embeddings=8)
    with torch.no_grad():
        model.classifier.bias[TAGS.index("B-PER")] = 100
    metrics, _, _ = measure(model, word_tokenizer(), labelled=[{"tokens": WORDS, "tags": ["B-PER"] * 60}] * 2)
    assert metrics["entity F1"].before == 1


@given(st.lists(st.tuples(st.sampled_from(["", "PER", "LOC"]), st.integers(1, 3)), max_size=6))
def test_every_tagging_scheme_gives_the_same_entities(runs):
    starts = np.cumsum([0, *(length for _, length in runs)])
    expected = {(kind, start, start + length - 1) for (kind, length), start in zip(runs, starts, strict=False) if kind}
    for single, last in ("BI", "SE", "UL"):
        prefixes = {1: single, 2: "B" + last, 3: "BI" + last}
        tags = [f"{prefix}-{kind}" if kind else "O" for kind, length in runs for prefix in prefixes[length]]
        assert entities(tags) == expected


def overlap(before, after):
    old, new = (NearestNeighbors(n_neighbors=10, metric="cosine").fit(v).kneighbors()[1] for v in (before, after))
    return np.mean([len(set(a) & set(b)) for a, b in zip(old, new, strict=True)]) / 10


def test_an_embedder_is_measured_by_its_pooled_embedding(tmp_path):
    model, texts = embedders.build(tmp_path, "max"), sentences(30, longest=7)
    rows = [{"sentence1": texts[n], "sentence2": texts[n - 7], "score": n % 6} for n in range(30)]
    before = model.encode(texts)
    baseline = Baseline(model, Evaluation(labelled=rows, unlabelled=rows * 2, speed=False, cache=False))
    config = MagnitudeConfig(sparsity=0.3, structure="weight")
    swept = sweep(model, [config], [0.3], Evaluation(unlabelled=texts, speed=False, cache=False), random_seeds=2)
    apply_pruning(model, config)
    results, after = baseline.compare(model), model.encode(texts)
    correlation = results["labelled data", "Spearman correlation"]
    for vectors, found in ((before, correlation.before), (after, correlation.after)):
        cosines = (vectors * np.roll(vectors, 7, 0)).sum(1)
        assert found == pytest.approx(spearmanr(cosines, [row["score"] for row in rows]).statistic)
    for name in ("labelled data", "unlabelled data"):
        assert results[name, "neighbour overlap"].after == pytest.approx(overlap(before, after))
        assert results[name, "neighbour overlap"].examples == "10 nearest in a pool of 30"
        assert results[name, "mean cosine"].after == pytest.approx((before * after).sum(1).mean())
    assert swept.points[0].results.metrics[0].after == pytest.approx(overlap(before, after))
    assert overlap(before, after) < 1


@torch.no_grad()
def test_bare_encoders_of_text_and_images_are_embedders():
    model, texts, tokenizer = bert(tf.AutoModel), sentences(24), word_tokenizer()
    metrics, pruned, _ = measure(model, tokenizer, unlabelled=texts)
    means = [[m(**tokenizer(t, return_tensors="pt"))[0][0].mean(0).numpy() for t in texts] for m in (model, pruned)]
    assert metrics["neighbour overlap"].after == pytest.approx(overlap(*means))
    assert measure(model, tokenizer, unlabelled=texts, unlabelled_samples=5)[0].keys() == {"mean cosine"}
    model = tiny.build("dinov2").base_model
    metrics, pruned, _ = measure(model, None, unlabelled=(images := tiny.inputs(model)), unlabelled_samples=25)
    pooled = [m(images["pixel_values"][:25]).pooler_output for m in (model, pruned)]
    assert metrics["neighbour overlap"].after == pytest.approx(overlap(*pooled))


@torch.no_grad()
def test_a_reranker_gets_rank_correlations():
    model, tokenizer = bert(tf.AutoModelForSequenceClassification, num_labels=1), word_tokenizer()
    pairs = list(zip(sentences(20), sentences(20, 1), strict=True))
    rows = [{"query": query, "passage": passage, "label": n % 3} for n, (query, passage) in enumerate(pairs)]
    metrics, pruned, _ = measure(model, tokenizer, labelled=rows)
    old, new = (m(**tokenizer(pairs, padding=True, return_tensors="pt")).logits[:, 0] for m in (model, pruned))
    assert metrics["rank correlation"].after == pytest.approx(spearmanr(old, new).statistic)
    assert metrics["Spearman correlation"].after == pytest.approx(spearmanr(new, np.arange(20) % 3).statistic)


def test_an_answer_is_found_in_any_window_of_its_context(tmp_path):
    model = bert(tf.AutoModelForQuestionAnswering, max_position_embeddings=24)

    def point_at_w7_w8(module, args, kwargs, output):
        output.start_logits, output.end_logits = (10.0 * (kwargs["input_ids"] == token) for token in (12, 13))

    model.register_forward_hook(point_at_w7_w8, with_kwargs=True)
    filler = "w1 w2 " * 30
    rows = [
        {"question": "w3 w7", "context": filler + "w7 w9 w8 w1", "answers": {"text": ["w1", "The w7 w9 w8."]}},
        {"question": "w3", "context": "w7 w8 " + filler, "answers": {"text": ["w7"]}},
    ]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "squad.csv")
    for form in (rows, tmp_path / "squad.csv"):
        metrics, _, _ = measure(model, word_tokenizer(), labelled=form)
        assert [metrics[name].after for name in ("answer F1", "exact match")] == pytest.approx([5 / 6, 0.5])
    assert measure(model, word_tokenizer(), unlabelled=rows)[0]["same answer"].after == 1
    assert (answer_f1("", ""), answer_f1("x", ""), answer_f1("x x y", "x")) == (1, 0, 0.5)


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
@torch.no_grad()
def test_speech_gets_its_word_error_rate_and_is_timed(family, tmp_path):
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    model, processor = tiny_media.build(family)
    folder = tiny_media.write_captioned(tmp_path, ".wav", 2)
    metrics, pruned, results = measure(model, processor, speed=True, labelled=folder)
    inputs = processor.feature_extractor([tiny_media.tone(200), tiny_media.tone(300)], sampling_rate=16_000)
    inputs = inputs.convert_to_tensors("pt")
    ids = pruned.generate(**inputs) if family == "whisper" else pruned(**inputs).logits.argmax(-1)
    heard = map(EnglishTextNormalizer({}), processor.batch_decode(ids, skip_special_tokens=family == "whisper"))
    rate = metrics["word error rate"]
    assert rate.after == pytest.approx(jiwer.wer(["number 0 of 2", "number one of 2"], list(map(by_word, heard))))
    assert not rate.higher_is_better and rate.show(0.25) == "25.0%"
    assert "latency" in results.costs and ("decode" in results.costs) == (family == "whisper")
    assert measure(model, processor, unlabelled=folder)[0].keys() == {"same transcript", "words changed"}


def test_word_errors_count_each_edit_and_each_unspaced_character():
    assert word_errors("a b c d", "a x c d e") == (2, 4)
    assert (word_errors("", "a b"), word_errors("a b", "")) == ((2, 0), (2, 2))
    assert word_errors(by_word("今日は 晴れ"), by_word("今日は雨")) == (2, 5)


@torch.no_grad()
def test_an_encoder_decoder_is_compared_by_what_it_writes():
    model, texts, tokenizer = (
        tiny.build("bart", init_std=0.3, tie_word_embeddings=False),
        sentences(6),
        tiny.tokenizer(),
    )
    model.generation_config.update(
        max_new_tokens=5, suppress_tokens=[0, 1, 2], forced_eos_token_id=None, do_sample=True
    )
    metrics, pruned, _ = measure(model, tokenizer, unlabelled=texts)
    old, new = (
        [m.generate(**tokenizer(text, return_tensors="pt"), do_sample=False) for text in texts] for m in (model, pruned)
    )
    old, new = ([by_word(tokenizer.decode(ids[0], skip_special_tokens=True)) for ids in rows] for rows in (old, new))
    assert metrics["same text"].after == np.mean(np.array(old) == new) < 1


@torch.no_grad()
def test_other_models_get_the_same_token_or_the_cosine_of_their_outputs(tmp_path):
    model, ids = tiny.build("llama", tie_word_embeddings=False), tiny.token_ids()
    metrics, pruned, _ = measure(model, None, unlabelled=ids)
    same = model(ids).logits.argmax(-1) == pruned(ids).logits.argmax(-1)
    assert metrics["same token"].after == pytest.approx(same.float().mean())
    assert (
        0 < measure(bert(tf.AutoModelForMaskedLM), word_tokenizer(), unlabelled=sentences(9))[0]["same token"].after < 1
    )
    model, rows = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))), torch.randn(9, 8)
    metrics, pruned, _ = measure(model, None, unlabelled=rows)
    assert metrics["output cosine"].after == pytest.approx(torch.cosine_similarity(model(rows), pruned(rows)).mean())
    folder = tiny_media.write_captioned(tmp_path, ".png", 3)
    assert 0.5 < measure(*tiny_media.build("clip"), unlabelled=folder)[0]["output cosine"].after < 1


def test_class_folders_are_matched_to_the_models_names_in_the_held_out_split(tmp_path):
    model = tiny.build("vit", id2label={0: "tabby, tabby cat", 1: "wolf", 2: "golden retriever"})
    with torch.no_grad():
        model.classifier.bias[2] = 100
    names = [
        "train/wolf/1.png",
        "train/tabby/1.png",
        "val/tabby/1.png",
        *(f"val/Golden_Retriever/{n}.png" for n in "123"),
    ]
    processor = tiny_media.build("vit")[1]
    metrics, _, _ = measure(model, processor, labelled=tiny_media.write_images(tmp_path, names))
    assert (metrics["accuracy"].after, metrics["same class"].after) == (0.75, 1)
    assert measure(model, processor, unlabelled=tmp_path)[0]["same class"].examples == "4"
    with pytest.raises(PruningError, match="'lion'"):
        measure(model, processor, labelled=tiny_media.write_images(tmp_path, ["val/lion/1.png"]))


def test_of_many_classes_the_most_harmed_are_named():
    before = 2 * np.eye(50, dtype=int)
    after = before.copy()
    after[40, [40, 45]] = 0, 2
    shown = most_harmed_classes({"labels": list(map(str, range(50))), "before": before, "after": after})
    assert shown["labels"][-2:] == ["40", "31 others"] and shown["after"][-2][-2:] == [0, 2]
    assert np.sum(shown["after"]) == 100 and json.dumps(shown)


@pytest.mark.parametrize(
    ("auto", "settings", "message"),
    [
        (tf.AutoModel, {"labelled": [{"text": "w1", "label": 1}]}, "sentence1"),
        (tf.AutoModel, {"labelled": [{"sentence1": "w1", "sentence2": "w2", "score": "high"}]}, "'high' of example 1"),
        (tf.AutoModel, {"labelled": [{"sentence1": "w1", "sentence2": "w2", "score": -1}] * 2}, "Every score is -1"),
        (tf.AutoModel, {"unlabelled": ["", " "]}, "is empty"),
        (tf.AutoModel, {"unlabelled_samples": 5}, "no effect"),
        (tf.AutoModelForMaskedLM, {"labelled": [{"text": "w1", "label": 1}]}, "--unlabelled"),
        (tf.AutoModelForTokenClassification, {"labelled": [{"tokens": ["w1"], "tags": [0, 1]}]}, "1 words and 2 tags"),
        (tf.AutoModelForTokenClassification, {"labelled": [{"tokens": ["w1"], "tags": ["B-X"]}]}, "'B-X' of word 1"),
        (
            tf.AutoModel,
            {"labelled": [{"text1": "w1", "text2": t, "score": len(t)} for t in ("w2", "")]},
            "2 has a score",
        ),
        (
            tf.AutoModelForQuestionAnswering,
            {"labelled": [{"question": "w1", "context": "w2", "answer": ""}]},
            "No question",
        ),
        (tf.AutoModelForQuestionAnswering, {"unlabelled": ["w1 w2", "w3 w4"]}, "'question' and a 'context'"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused(auto, settings, message):
    with pytest.raises(PruningError, match=message):
        Baseline(bert(auto), Evaluation(**settings, cache=False), word_tokenizer())


def test_an_entity_ends_at_its_end_tag():
    assert entities(["B-X", "E-X", "I-X", "E-X", "S-X", "E-X"]) == {("X", 0, 1), ("X", 2, 3), ("X", 4, 4), ("X", 5, 5)}
