"""Text pairs, and words with tags."""

import datasets
import pandas
import pytest
import transformers as tf
from tokenizers.processors import TemplateProcessing

from hf_prune import FisherConfig, PruningError, TextSource, apply_pruning
from hf_prune.calibration.batches import Sampling, load_batches
from hf_prune.data.encoding import encode_rows
from hf_prune.data.sources import open_split
from tests import tiny

TOKENIZER = tiny.tokenizer()
TOKENIZER.backend_tokenizer.post_processor = TemplateProcessing("$A", "$A </s> $B:1", [("</s>", 2)])
TOKENIZER.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
CLASSIFIER = tiny.build("bert")
EMBEDDER, READER = CLASSIFIER.bert, tf.BertForQuestionAnswering(CLASSIFIER.config)
TAGGER = tf.BertForTokenClassification(CLASSIFIER.config)


def read(model, data):
    batches = load_batches(model, Sampling(8, 64, None, 0), data, TOKENIZER)
    return sorted(TOKENIZER.decode(ids) for batch in batches for ids in batch.inputs["input_ids"])


@pytest.mark.parametrize(
    "row",
    [
        {"sentence1": "Who?", "sentence2": "She.", "score": 1.0},
        {"Hypothesis": "She.", "Premise": "Who?", "label": 0},
        {"context": "She.", "question": "Who?", "answers": {"text": ["She"]}},
        {"query": "Who?", "passage": "She."},
        ("Who?", "She."),
    ],
)
def test_a_pair_is_one_sample_for_a_model_that_judges_it_and_two_for_an_embedder(row):
    assert read(CLASSIFIER, [row]) == read(READER, [row]) == ["Who?</s>She."]
    assert read(EMBEDDER, [row]) == ["She.", "Who?"]


def test_a_triplet_an_empty_cell_and_a_named_column(tmp_path):
    (tmp_path / "a.csv").write_text("anchor,positive,negative\na,b,c\nd,,\n")
    assert read(CLASSIFIER, tmp_path) == ["a</s>b", "a</s>c"]
    assert read(EMBEDDER, tmp_path) == ["a", "b", "c", "d"]
    assert read(CLASSIFIER, TextSource(tmp_path, column="positive")) == ["b"]


def test_the_second_text_has_its_own_token_type_where_the_model_takes_one():
    [inputs] = encode_rows(CLASSIFIER, [("ab", "c")], TOKENIZER, 64)
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 1]]
    assert "token_type_ids" not in next(encode_rows(tiny.build("distilbert"), [("ab", "c")], TOKENIZER, 64))


def test_a_question_answering_model_is_pruned_on_pairs():
    model = tf.BertForQuestionAnswering(tiny.build("bert").config)
    rows = [{"question": f"What is {n}?", "context": f"It is {n}, " * 3} for n in range(8)]
    apply_pruning(model, FisherConfig(flops=0.7, group_size=4), rows, TOKENIZER)
    assert model.num_parameters() < READER.num_parameters()


SENTENCES = [
    {"tokens": ["Zoë", "'s", "#", '"'], "ner_tags": ["B-PER", "O", "O", "O"]},
    {"tokens": ["In", "Rome"], "ner_tags": ["O", "B-LOC"]},
]
TEXTS = ["In Rome", "Zoë 's # \""]


@pytest.mark.parametrize(("name", "gap"), [("a.conll", " "), ("train.txt", " NN I-NP "), ("a.tsv", "\t")])
def test_conll_files(name, gap, tmp_path):
    blocks = ["\n".join(map(gap.join, zip(*row.values(), strict=True))) for row in SENTENCES]
    text = "-DOCSTART- -X- O\n\n# id = 1\n" + "\n \n\n".join(blocks)
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert list(open_split(tmp_path / name, "test")) == SENTENCES
    assert read(TAGGER, tmp_path / name) == TEXTS


def test_a_word_without_a_tag_is_refused_by_line(tmp_path):
    (tmp_path / "a.conll").write_text("In O\nRome\n")
    with pytest.raises(PruningError, match=r"a\.conll.*line 2"):
        read(TAGGER, tmp_path)


def test_lists_of_words_in_tables(tmp_path):
    table = datasets.Dataset.from_list(SENTENCES)
    pandas.DataFrame(SENTENCES).to_csv(tmp_path / "pandas.csv")
    table.to_csv(tmp_path / "datasets.csv")
    for form in (table, SENTENCES, *tmp_path.iterdir(), [row["tokens"] for row in SENTENCES]):
        assert read(TAGGER, form) == TEXTS
