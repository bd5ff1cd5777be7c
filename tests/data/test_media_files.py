"""Images and clips as people save them, and the folders and data sets that hold them."""

import io
import json

import datasets
import numpy as np
import PIL.Image
import pyarrow
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_prune import PruningError, TextSource
from hf_prune.calibration.batches import Sampling, load_batches
from hf_prune.data import encoding
from hf_prune.data.audio import read_audio
from hf_prune.data.images import read_image
from hf_prune.data.sources import open_split
from tests import tiny, tiny_media
from tests.tiny_media import RATE, picture, tone, write_images

VIT, WAV2VEC2 = tiny_media.build("vit"), tiny_media.build("wav2vec2")


def read(data, samples=64, seed=0, pair=VIT):
    batches = load_batches(pair[0], Sampling(samples, 512, None, seed), data, pair[1])
    return torch.cat([batch.inputs[pair[0].main_input_name] for batch in batches])


def rows(folder, split="train"):
    """Each row's cells, with the file's name first."""
    cells = [list(row.values()) for row in open_split(folder, split)]
    return [(path.removeprefix(f"{folder}/"), *rest) for path, *rest in cells]


def distance(image, other):
    return np.abs(np.asarray(image, float) - np.asarray(other, float)).mean()


GREY = picture().convert("L")
IMAGES = {
    "grey.png": (GREY, GREY),
    "16-bit.png": (PIL.Image.fromarray(np.asarray(GREY, np.uint16) * 257), GREY),
    "float.tif": (PIL.Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY),
    "cmyk.JPG": (picture().convert("CMYK"), picture()),
    "palette.gif": (picture().quantize(), picture()),
    "opaque.png": (picture().convert("RGBA"), picture()),
    "clear.png": (PIL.Image.new("RGBA", (4, 4)), PIL.Image.new("RGB", (4, 4), "white")),
}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_of_any_mode_shows_the_same_picture(name, tmp_path):
    stored, shown = IMAGES[name]
    stored.save(tmp_path / name, quality=98)
    assert distance(read_image(tmp_path / name), shown.convert("RGB")) < 3


def test_a_photograph_is_turned_upright(tmp_path):
    exif = PIL.Image.Exif()
    exif[PIL.Image.ExifTags.Base.Orientation] = 6
    picture().transpose(PIL.Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)
    assert torch.equal(read(tmp_path), read([picture()]))


@pytest.mark.parametrize("share", [0, 0.02, 0.6])
@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "wav", "flac", "ogg", "mp3", "aiff"])
def test_an_empty_or_truncated_file_is_refused_by_name(ending, share, tmp_path):
    file, is_image = tmp_path / f"broken.{ending}", ending in ("jpg", "png", "webp")
    if is_image:
        picture(size=(200, 200)).save(file)
    else:
        soundfile.write(file, np.random.default_rng(0).uniform(-0.5, 0.5, 3 * RATE), RATE)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(PruningError, match=rf"Cannot read .*broken\.{ending}"):
        read(tmp_path, pair=VIT if is_image else WAV2VEC2)


@given(
    rate=st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000]),
    channels=st.integers(1, 3),
    kind=st.sampled_from(["WAV PCM_U8", "WAV PCM_16", "WAV PCM_24", "WAV FLOAT", "FLAC PCM_24", "OGG VORBIS"]),
)
def test_a_clip_sounds_the_same_however_it_was_saved(rate, channels, kind):
    file, (container, subtype) = io.BytesIO(), kind.split()
    soundfile.write(file, np.tile(tone(rate=rate)[:, None], channels), rate, subtype, format=container)
    heard = read_audio(file.getvalue(), RATE)
    assert heard.dtype == np.float32 and abs(len(heard) - len(tone())) <= 1
    assert np.abs(heard[100:7900] - tone()[100:7900]).mean() < 0.02


def test_mp3_arrays_and_a_wav_that_was_written_as_a_stream(tmp_path):
    soundfile.write(tmp_path / "a.mp3", tone(rate=44_100), 44_100)
    soundfile.write(tmp_path / "a.wav", tone(), RATE)
    whole = (tmp_path / "a.wav").read_bytes()
    arrays = [tone(), np.stack([tone()] * 2), np.stack([tone()] * 2, 1), (tone() * 2**15).astype(np.int16)]
    streamed = whole[:40] + b"\xff" * 4 + whole[44:]
    for cell in (tmp_path / "a.mp3", streamed, *({"array": array, "sampling_rate": RATE} for array in arrays)):
        assert np.abs(read_audio(cell, RATE) - tone()).mean() < 0.02


def test_classes_splits_and_stray_files(tmp_path):
    names = ["train/cat/a.png", "train/dog/a.PNG", "val/cat/b.png", "val/dog/b.jpg"]
    write_images(tmp_path, names)
    strays = ["train/.DS_Store", "train/cat/._a.png", "train/Thumbs.db", "README.md", "val/info.json", "notes.txt"]
    for name in (*strays, "train/cat/voice_note.m4a"):
        (tmp_path / name).write_text("{")
    assert rows(tmp_path) == [(names[0], "cat"), (names[1], "dog")]
    assert rows(tmp_path, "val") == [(names[2], "cat"), (names[3], "dog")]
    assert torch.equal(read(tmp_path), read(tmp_path / "train"))
    assert torch.equal(read(TextSource(tmp_path, split="val")), read(tmp_path / "val"))
    with pytest.raises(PruningError, match=r"has the splits \['train', 'val'\]"):
        rows(tmp_path, "test")


def test_a_class_may_be_called_train_and_a_folder_may_be_a_link(tmp_path):
    folder = write_images(tmp_path / "data", ["train/a.png"])
    (folder / "bus").symlink_to(write_images(tmp_path / "elsewhere", ["a.png"]))
    (folder / "train" / "loop").symlink_to(folder)
    assert rows(folder, "test") == [("bus/a.png", "bus"), ("train/a.png", "train")]


METADATA = [
    {"train/metadata.csv": "file_name,text\na.png,A\n", "test/metadata.csv": "file_name,text\nb.png,B\n"},
    {"metadata.csv": "\ufeffFile Name;Text\r\ntrain\\a.png;A\r\n\r\ntest\\b.png;B\r\n"},
    {"metadata.jsonl": '{"file_name": "train/a.png", "text": "A"}\n{"file_name": "test/b.png", "text": "B"}'},
    {"train.tsv": "path\tsentence\ntrain/a.png\tA\n", "test.tsv": "path\tsentence\ntest/b.png\tB\n"},
    {"all.csv": "image,caption,split\ntrain/a.png,A,train\ntest/b.png,B,test\n"},
    {"labels.csv": "photo,text\ntrain/a.png,A\ntest/b.png,B\n", "coco.json": '{"images": [{"file_name": "a.png"}]}'},
    {"train.csv": "filename,text\na.png,A\n", "test.csv": "filename,text\nb.png,B\n"},
    {"train/a.json": '{"url": "none://a.png"}', "train/a.txt": "A\n", "test/b.txt": "B\n"},
]


@pytest.mark.parametrize("files", METADATA)
def test_metadata_wherever_it_is_kept(files, tmp_path):
    write_images(tmp_path, ["train/a.png", "test/b.png"])
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert (rows(tmp_path), rows(tmp_path, "test")) == ([("train/a.png", "A")], [("test/b.png", "B")])
    assert torch.equal(read(tmp_path), read([picture()]))


def test_a_listed_file_that_is_missing_is_named(tmp_path):
    (tiny_media.write_captioned(tmp_path, ".png") / "3.png").unlink()
    with pytest.raises(PruningError, match=r"Cannot read the image .*3\.png"):
        read(tmp_path)


def test_every_form_of_a_data_set_of_images_gives_the_same_inputs(tmp_path, monkeypatch):
    files = sorted(write_images(tmp_path / "flat", ["a.png", "b.png", "c.png"]).iterdir())
    images = [picture(seed) for seed in range(3)]
    table = datasets.Dataset.from_dict({"photo": images, "label": [0, 1, 0]})
    table.to_parquet(tmp_path / "parquet" / "train.parquet")
    write_images(tmp_path / "parquet", ["preview.png"])
    table.save_to_disk(tmp_path / "saved")
    streams = datasets.IterableDatasetDict(train=table.to_iterable_dataset())
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: streams)
    in_memory = [images, iter(images), files, list(map(str, files)), [(image, 1) for image in images], table, streams]
    expected = VIT[1](images, return_tensors="pt")["pixel_values"]
    for form in (*in_memory, "someone/photos", *(tmp_path / name for name in ("flat", "parquet", "saved"))):
        assert sorted(read(form).flatten(1).tolist()) == sorted(expected.flatten(1).tolist())
    assert isinstance(table[0]["photo"], PIL.Image.Image)


def test_a_data_set_of_audio_needs_no_decoder_of_its_own(tmp_path):
    soundfile.write(tmp_path / "a.flac", tone(rate=8000), 8000)
    cells = [{"bytes": (tmp_path / "a.flac").read_bytes(), "path": "a.flac"}]
    table = datasets.Dataset(pyarrow.table({"audio": cells})).cast_column("audio", datasets.Audio())
    table.to_parquet(tmp_path / "a.parquet")
    for form in (table, table.to_iterable_dataset(), datasets.DatasetDict(train=table), tmp_path / "a.parquet"):
        assert torch.equal(read(form, pair=WAV2VEC2), read(tmp_path / "a.flac", pair=WAV2VEC2))


def test_a_draw_is_seeded_spread_over_the_folder_and_decodes_only_itself(tmp_path, monkeypatch):
    write_images(tmp_path, [f"{name}/{number}.png" for name in "abcd" for number in range(40)])
    opened = []
    monkeypatch.setattr(encoding, "read_image", lambda cell, mode: opened.append(cell) or read_image(cell, mode))
    drawn = read(tmp_path, samples=16)
    assert len(opened) == len(drawn) == 16 and {path.split("/")[-2] for path in opened} == set("abcd")
    assert torch.equal(drawn, read(tmp_path, samples=16)) and not torch.equal(drawn, read(tmp_path, 16, seed=1))


def test_a_model_of_text_passes_over_the_pictures_in_a_folder_and_refuses_a_list_of_them(tmp_path):
    (write_images(tmp_path, ["a.png"]) / "page.jsonl").write_text(json.dumps({"text": "Words"}))
    pair = tiny.build("bert"), tiny.tokenizer()
    assert pair[1].decode(read(tmp_path, pair=pair)[0]) == "Words"
    with pytest.raises(PruningError, match=r"does not read the image .*a\.png"):
        read([str(tmp_path / "a.png")], pair=pair)


def test_a_folder_of_texts_stays_one_with_a_logo_in_it(tmp_path):
    texts = [{"text": "Open logo.png"}, {"text": "logo.png"}]
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, texts)))
    pair = tiny_media.build("llava")
    without_logo = read(tmp_path, pair=pair)
    write_images(tmp_path, ["logo.png"])
    assert torch.equal(read(tmp_path, pair=pair), without_logo)
    assert list(open_split(tmp_path, "test")) == texts
    assert torch.equal(read(tmp_path), read([picture()]))
