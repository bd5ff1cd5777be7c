import json

import datasets
import pytest
import torch

from hf_prune import FisherConfig, PruningError, TextSource, apply_pruning, calibrate
from hf_prune.calibration.batches import Sampling, load_batches
from hf_prune.data.python_corpus import python_corpus
from hf_prune.data.readers import read_split, read_splits
from tests import tiny

TEXTS = ["Première ligne, avec une virgule.", "第二行", "NA", "007"]
TOKENIZER, MODEL = tiny.tokenizer(), tiny.build("llama")


def read(data, samples=64, length=512):
    batches = load_batches(MODEL, Sampling(samples, length, None, 0), data, TOKENIZER)
    return [TOKENIZER.decode(ids) for batch in batches for ids in batch.inputs["input_ids"]]


CLEAN = ["".join(f"{text}\n" for text in TEXTS)]
FILES = {
    "a.txt": "\n".join(TEXTS),
    "a [1].TXT": "\n\n".join(TEXTS) + "\n\n",
    "a.jsonl": "\n".join(json.dumps({"id": 1, "text": text}) for text in [*TEXTS, None, ""]) + "\n\n",
    "b.jsonl": "\n".join(json.dumps({"Body": text}, ensure_ascii=False) for text in TEXTS),
    "c.jsonl": "\n".join(json.dumps({key: text}) for key, text in zip(["text", "Text"] * 2, TEXTS, strict=True)),
    "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "b.json": json.dumps(TEXTS),
    "a.csv": "id, Text\n" + "".join(f'1, "{text}"\n' for text in [*TEXTS, ""]),
    "a.tsv": "id\ttext\n" + "".join(f"1\t{text}\n\n" for text in TEXTS),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert read(str(tmp_path / name)) == CLEAN


def test_lists_generators_data_sets_and_folders(tmp_path):
    table = datasets.Dataset.from_dict({"text": TEXTS, "label": [0, 1, 0, 1]})
    table.save_to_disk(tmp_path / "saved")
    table.to_parquet(tmp_path / "nested" / "deep" / "a.parquet")
    (tmp_path / "nested" / ".hidden.txt").write_text("not this")
    forms = [TEXTS, iter(TEXTS), table, table["text"], table.to_iterable_dataset(), datasets.DatasetDict(train=table)]
    for form in (*forms, tmp_path / "saved", tmp_path / "nested"):
        assert read(form) == CLEAN


def test_chat_goes_through_the_template(tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "name": "bot"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat}))
    assert read([chat]) == read(tmp_path / "chat.jsonl") == ["[user] Hi\n[assistant] Hello\n"]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"Messages": [{"Role": "User", "Content": "Hi"}, {"Role": "Assistant", "Content": "Hello"}]},
    ],
)
def test_other_spellings_of_a_conversation_give_the_same_text(row, tmp_path):
    rows = [row, dict.fromkeys(row), {key: [] for key in row}]
    (tmp_path / "chat.jsonl").write_text("\n\n".join(map(json.dumps, rows)), encoding="utf-8-sig", newline="\r\n")
    assert read(tmp_path / "chat.jsonl") == ["[user] Hi\n[assistant] Hello\n"]


def test_blank_rows_change_no_type_and_only_a_splits_own_file_is_read(tmp_path):
    (tmp_path / "train.csv").write_text("id,text,label\n" + "1,007,0\n" * 10_001 + ",,\n")
    for name in ("train.v2.csv", "._train.csv", "train.txt"):
        (tmp_path / name).write_text("")
    table = read_split(tmp_path, "train")
    assert (len(table), table[-1]["label"]) == (10_001, "0")
    assert read_splits(tmp_path / "train.csv")["test"][-1]["label"] == 0
    assert read(tmp_path / "train.csv", 1, 8) == ["007\n007\n"]


def test_a_named_column_is_read_in_each_rows_spelling():
    rows = [{"body": "a", "Body": None}, {"body": None, "Body": "b"}]
    assert read(TextSource(rows, column="body")) == ["a\nb\n"]


def test_a_message_keeps_its_own_role_and_none_is_lost_in_silence(monkeypatch):
    assert read([[{"role": "user", "content": "Hi", "from": "a", "value": "b"}]]) == ["[user] Hi\n"]
    monkeypatch.setattr(TOKENIZER, "chat_template", "{% for m in messages if m.role == 'user' %}{{ m }}{% endfor %}")
    with pytest.raises(PruningError, match="leaves out the role 'bot'"):
        read([[{"role": "user", "content": "Hi"}, {"role": "bot", "content": "Hello"}]])


def test_a_stray_quote_does_not_merge_labelled_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tlabel\n"Good\t1\nbad\t0\nso" fine\t1\n')
    assert list(read_splits(tmp_path / "a.tsv")["test"]["text"]) == ['"Good', "bad", 'so" fine']


def test_a_conversation_that_the_template_refuses_is_shown(monkeypatch):
    monkeypatch.setattr(TOKENIZER, "chat_template", "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(PruningError, match=r"Roles must alternate.*Hi"):
        read([[{"role": "user", "content": "Hi"}]])


def test_named_columns_match_in_any_case_and_empty_rows_add_no_text(tmp_path):
    (tmp_path / "a.csv").write_text("Question,Answer\n,\nWhy?,So.\n,\n")
    assert read(TextSource(tmp_path / "a.csv", template="Q: {question} A: {ANSWER}")) == ["Q: Why? A: So.\n"]
    assert read(TextSource(tmp_path / "a.csv", column="answer")) == ["So.\n"]
    for options, message in (({"column": "anser"}, "Did you mean 'Answer'"), ({"template": "answer"}, "no column")):
        with pytest.raises(PruningError, match=message):
            read(TextSource(tmp_path / "a.csv", **options))


def test_a_mix_is_shared_out_by_weight(tmp_path):
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 999)
    by_dict = {str(tmp_path / "a.txt"): 3, tmp_path / "b.txt": 1}
    by_list = [(["a" * 999], 0.75), TextSource([{"x": "b" * 999, "y": 1}], 0.25, template="{x}")]
    for mix in (by_dict, by_list):
        assert read(mix, samples=8, length=10) == ["a" * 10] * 6 + ["b" * 10] * 2


def test_token_ids_are_used_whole():
    ids = tiny.token_ids(70, 600)
    assert len(read(ids, samples=2, length=8)) == 70


def test_an_endless_stream_is_read_only_so_far():
    assert len(read(iter(lambda: "more text", None), samples=4, length=16)) == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,text\na,b\n", "two columns called"),
        ("a.csv", b'id,text\n1,a\n2,"open\n3,b\n', "line 3"),
        ("a.jsonl", b'{"question": "a", "answer": "b"}', "Cannot tell which column"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "Cannot read"),
        ("a.jsonl", b'{"text": 5}', "Expected text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "text": "a"}]}', "'role' and 'content'"),
        ("a.txt", b" \n\n", "no text"),
        ("a.jsonl", b"", "it is empty"),
        ("a.csv", b"text\nHello, world\n", "quotes around text"),
        ("a.docx", b"PK", "no file that ends in"),
    ],
)
def test_a_faulty_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PruningError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("typo", ["my_texts.jsonl", "Some text to calibrate on."])
def test_a_missing_file_is_not_taken_for_text(typo):
    with pytest.raises(PruningError, match="not a file or folder"):
        read(typo)


def test_the_default_needs_the_hub_and_says_so():
    with pytest.raises(PruningError, match=r"(?s)allenai/c4.*cannot be reached.*calibration="):
        apply_pruning(tiny.build("llama"), FisherConfig(sparsity=0.1), tokenizer=TOKENIZER)


def test_the_default_mix_streams_four_hub_data_sets(monkeypatch):
    def load_dataset(path, name, streaming):
        row = {"text": path, "code": "", "question": path, "answer": ""}
        table = datasets.Dataset.from_list([row] * 99).to_iterable_dataset()
        return datasets.IterableDatasetDict(train=table, validation=table)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    chunks = read(None, length=32)
    assert [sum(word in chunk for chunk in chunks) for word in ("c4", "wikitext", "gsm8k")] == [28, 16, 14]
    assert len(chunks) == 64


def test_the_built_in_corpus_has_prose_code_and_a_held_out_part(tmp_path):
    (prose, code), held_out = python_corpus(False), python_corpus(True)
    assert "statement" in "".join(prose) and "def __init__" in "".join(code)
    assert all(held_out)
    assert not {*prose, *code} & {*held_out[0], *held_out[1]}
    MODEL.save_pretrained(tmp_path), TOKENIZER.save_pretrained(tmp_path)
    config = FisherConfig(sparsity=0.1, calibration_samples=4, calibration_length=32)
    assert calibrate(tiny.load("llama", tmp_path), config, "python")["model.layers.0.mlp"]["tokens"][0] == 128


def test_a_list_of_file_names_is_a_list_of_files(tmp_path):
    for letter in "ab":
        (tmp_path / f"{letter}.txt").write_text(letter * 9)
    assert read([str(tmp_path / "a.txt"), str(tmp_path / "b.txt")]) == ["a" * 9 + "\n", "b" * 9 + "\n"]


def test_rows_of_a_data_set_of_inputs_are_drawn_and_cut_like_text():
    table = datasets.Dataset.from_dict({"input_ids": TOKENIZER(["x" * 50] * 9)["input_ids"], "id": ["a"] * 9})
    assert read(table, samples=3, length=10) == ["x" * 10] * 3
    images = torch.utils.data.TensorDataset(torch.randn(9, 3, 16, 16), torch.zeros(9))
    [batch] = load_batches(tiny.build("vit"), Sampling(4, 512, None, 0), images, None)
    assert batch.inputs["pixel_values"].shape == (4, 3, 16, 16)
