"""Files as people save them give the text that a clean file gives."""

import gzip
import json
import os

import datasets
import pytest

from hf_prune import PruningError, TextSource
from hf_prune.cli.main import main
from hf_prune.evaluation import Baseline, Evaluation, text_chunks
from tests import tiny

TEXTS = ["Première ligne, très bien.", "Ça coûte cher à Noël; hélas", "Une soirée d'été"]
CLEAN = "".join(f"{text}\n" for text in TEXTS)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
MODEL = tiny.build("llama")


def read(data, tokenizer=None):
    tokenizer = tokenizer or tiny.tokenizer()
    return "".join(map(tokenizer.decode, text_chunks(MODEL, data, tokenizer, samples=8)))


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)


ROWS = [{"text": text} for text in TEXTS]
CELLS = "".join(f'{number},"{text}"\n' for number, text in enumerate(TEXTS))
SAVED = {
    "semicolons.csv": ("id;text\n" + "".join(f'1;"{text}"\n' for text in TEXTS)).encode(),
    "title.csv": f"My texts\nid,text\n{CELLS}".encode(),
    "title_and_gap.csv": f"My texts,\nSaved in May,\n,\nid,text\n{CELLS}".encode(),
    "utf16.csv": f"id,text\n{CELLS}".encode("utf-16"),
    "cp1252.csv": f"id,text\n{CELLS}".encode("cp1252"),
    "cp1252.txt": CLEAN.encode("cp1252"),
    "utf16.txt": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf16.jsonl": jsonl(ROWS).encode("utf-16"),
    "rows.ndjson": jsonl(ROWS).encode(),
    "rows.ndjson.gz": gzip.compress(jsonl(ROWS).encode()),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "nan.jsonl": jsonl({**row, "score": float("nan")} for row in ROWS).encode(),
    "mixed.jsonl": jsonl(
        {**row, "score": x} for row, x in zip(ROWS, (float("nan"), "high", [1]), strict=True)
    ).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_gives_the_clean_text(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == CLEAN


def test_a_huge_row_and_a_key_that_comes_late(tmp_path):
    rows = [{"text": "a", "unused": "x" * 1_500_000}] * 9 + [{"text": "b", "late": 1}]
    assert read(write(tmp_path, {"a.jsonl": jsonl(rows)})) == "a\n" * 9 + "b\n"


def test_a_tsv_cell_may_start_with_a_quote(tmp_path):
    write(tmp_path, {"raw.tsv": 'id\ttext\n1\t"Yes" he said\n', "quoted.tsv": 'id\ttext\n1\t"""Yes"" he said"\n'})
    assert read(tmp_path / "raw.tsv") == read(tmp_path / "quoted.tsv") == '"Yes" he said\n'


def test_a_list_of_sources_is_never_taken_for_text(tmp_path):
    write(tmp_path, {"a/a.txt": "first", "b/b.txt": "second"})
    file = str(tmp_path / "a/a.txt")
    assert read([str(tmp_path / "a"), str(tmp_path / "b")]) == "first\nsecond\n"
    mixed = read([file, "python"])
    assert mixed.startswith("first\n") and len(mixed) > 1000
    for typo in ([file, str(tmp_path / "b/c.txt")], [file, "pyhton"], ["missing.jsonl"]):
        with pytest.raises(PruningError, match="not a file or folder"):
            read(typo)
    assert read(["See a.txt", "and/or", "more words"]) == "See a.txt\nand/or\nmore words\n"


def test_a_readme_is_not_data(tmp_path):
    assert read(write(tmp_path, {"README.md": "About", "LICENSE.txt": "Terms", "a.jsonl": jsonl(ROWS)})) == CLEAN


@pytest.mark.parametrize("name", ["{}.jsonl", "{}/part.jsonl", "data/{}-00000-of-00001.jsonl", "reviews_{}.jsonl"])
def test_a_split_of_a_folder_has_only_its_own_rows(name, tmp_path):
    folder = write(tmp_path, {name.format(split): jsonl([{"text": split}]) for split in ("train", "test")})
    assert read(TextSource(folder, split="test")) == "test\n"
    assert read(folder) == "train\n"
    with pytest.raises(PruningError, match="has the splits"):
        read(TextSource(folder, split="tset"))


def test_a_template_takes_spaced_names_and_chats():
    rows = [{"User Question": "Why?", "id": 1, "chat": CHAT}]
    assert read(TextSource(rows, template="{id} {user question}")) == "1 Why?\n"
    assert read(TextSource(rows, template="{id} {chat}")) == "1 [user] Hi\n[assistant] Hello\n"


def test_content_in_parts_and_tools_reach_the_chat_template():
    parts = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in CHAT]
    assert read([{"messages": parts}]) == read([CHAT])
    tokenizer, tools = tiny.tokenizer(), [{"type": "function", "function": {"name": "clock"}}]
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ messages[0].content }}"
    )
    for cell in (tools, json.dumps(tools)):
        assert read([{"messages": CHAT, "tools": cell}], tokenizer) == "clock Hi\n"


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"prompt": "The sky is", "completion": " blue."}, "The sky is blue.\n"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "[user] Hi\n[assistant] Hello\n"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n1 2\n3\n"),
        ({"instruction": "Greet.", "input": "", "output": "Hi"}, "Greet.\nHi\n"),
    ],
)
def test_a_request_and_its_answer_make_one_text(row, text):
    assert read([row]) == text


def test_chunks_start_with_a_bos_that_only_the_chat_template_adds():
    tokenizer = tiny.tokenizer()
    tokenizer.bos_token = "<s>"
    assert "<s>" not in read(TEXTS, tokenizer)
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    for data in (TEXTS, [CHAT]):
        for chunk in text_chunks(MODEL, data, tokenizer, length=8):
            assert chunk[0] == tokenizer.bos_token_id != chunk[1]


def test_the_command_line_names_a_hub_data_sets_configuration(tmp_path, monkeypatch, capsys):
    def load_dataset(path, name, streaming):
        if name != "en":
            raise ValueError("Config name is missing.\nPlease pick one among the available configs: ['en']")
        return datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    MODEL.save_pretrained(tmp_path / "model"), tiny.tokenizer().save_pretrained(tmp_path / "model")
    command = ["prune", str(tmp_path / "model"), "--sparsity", "0.2", "--output", str(tmp_path / "out")]
    assert main([*command, "--calibration", "allenai/c4"]) == 1
    assert "allenai/c4:NAME" in capsys.readouterr().err
    assert main([*command, "--calibration", "allenai/c4:en"]) == 0


def perplexity(texts, cache):
    evaluation = Evaluation(texts=texts, speed=False, cache=cache)
    metrics = Baseline(MODEL, evaluation, tiny.tokenizer()).compare(MODEL).metrics
    return next(metric.before for metric in metrics if metric.name == "perplexity")


def test_no_text_stays_in_the_cache_of_datasets(tmp_path, monkeypatch):
    write(tmp_path / "data", {"a.txt": CLEAN, "b.jsonl": jsonl(ROWS), "c.csv": f"id,text\n{CELLS}"})
    datasets.Dataset.from_list(ROWS).to_parquet(tmp_path / "data/d.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    perplexity(tmp_path / "data", cache=False)
    assert not list((tmp_path / "cache").rglob("*"))


def test_a_file_replaced_under_the_same_time_and_size_is_read_anew(tmp_path):
    file, results = tmp_path / "a.txt", []
    for text in ("one text", "the next"):
        file.write_text(text)
        os.utime(file, ns=(10**18, 10**18))
        results.append(perplexity(file, tmp_path / "cache"))
    assert results[0] != results[1] == perplexity(["the next"], cache=False)


def test_a_tokenizer_never_gets_the_whole_pool_at_once(monkeypatch):
    tokenizer, sizes = tiny.tokenizer(), []
    encode = type(tokenizer).__call__

    def noting(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", noting)
    assert len(text_chunks(MODEL, ["word " * 200] * 600, tokenizer, samples=64)) == 64
    assert max(sizes) < sum(sizes) / 2
