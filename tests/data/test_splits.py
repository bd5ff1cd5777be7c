"""Held-out data is never mixed with training data, however its folders are named."""

import json

import pytest
from PIL import Image

from hf_prune import PruningError, TextSource
from hf_prune.data.pairs import paired_texts
from hf_prune.data.readers import read_path
from hf_prune.evaluation.held_out import held_out, open_labelled


def write_images(folder, *counts):
    for name, count in counts:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            Image.new("RGB", (4, 4)).save(folder / name / f"{number}.png")


def write_rows(file, count):
    file.write_text("\n".join(json.dumps({"text": f"Text {number}", "label": 0}) for number in range(count)))


@pytest.mark.parametrize(("train", "test"), [("train", "eval"), ("Training", "Testing"), ("seg_train", "seg_test")])
@pytest.mark.parametrize("subfolder", ["", "/cat"])
def test_usual_names_of_folders_are_splits(train, test, subfolder, tmp_path):
    write_images(tmp_path, (train + subfolder, 5), (test + subfolder, 2))
    assert len(read_path(tmp_path)[0]) == 5
    assert [list(row) for row in open_labelled(TextSource(tmp_path), None)] == [["image"]] * 2


def test_a_split_of_any_name_can_be_chosen_and_classes_are_no_splits(tmp_path):
    write_images(tmp_path, ("a/train", 5), ("a/Held out", 2), ("b/bullet_train", 3), ("b/freight_train", 1))
    assert len(read_path(tmp_path / "a", "Held out")[0]) == 2
    assert {row["label"] for row in read_path(tmp_path / "b")[0]} == {"bullet_train", "freight_train"}
    with pytest.raises(PruningError, match="not 'nonsense'"):
        read_path(tmp_path / "b", "nonsense")


def test_a_table_may_give_any_name_to_a_split(tmp_path):
    write_images(tmp_path, (".", 3))
    (tmp_path / "metadata.csv").write_text("file_name,split\n0.png,train\n1.png,train\n2.png,later\n")
    assert [len(read_path(tmp_path, split)[0]) for split in (None, "later")] == [2, 1]


def test_a_stray_image_is_no_test_split_and_training_texts_must_be_named(tmp_path):
    write_images(tmp_path, (".", 1))
    write_rows(tmp_path / "train.jsonl", 5)
    with pytest.raises(PruningError, match="has the splits"):
        held_out(TextSource(tmp_path), None, or_all=True)
    write_rows(tmp_path / "validation.jsonl", 3)
    assert [row["text"] for row in open_labelled(TextSource(tmp_path), None)] == ["Text 0", "Text 1", "Text 2"]


def test_a_text_beside_a_query_is_no_pair():
    assert paired_texts({"query": "NO_QUERY", "text": "good"}) == []
