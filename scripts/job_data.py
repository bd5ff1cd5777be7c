"""Lay out files of sentences, and folders of images and synthetic speech, as a user would have them, for benchmarks.

Reads c4, imagenet_sample, stsb and wikitext2 from --data. The speech needs `pip install piper-tts`, which hf_prune does
not depend on. Piper adds noise of its own, so two runs say the same sentences in slightly different ways.
"""

import argparse
import csv
import json
import random
import re
import wave
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet
from huggingface_hub import hf_hub_download

VIT = "google/vit-base-patch16-224"
VOICES = ("en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", "en/en_US/john/medium/en_US-john-medium.onnx")
#: For each split: its clips, and the range of the fewest words in one. Piper says about three words a second.
CLIPS = {"train": (200, (28, 44)), "validation": (100, (8, 16))}
WIKITEXT_SPLITS = {"train": "validation", "validation": "test"}
#: Without digits, abbreviations or names, whose spelling a listener cannot know.
PLAIN_SENTENCE = re.compile(r"[A-Z][a-z]*(,? [a-z]+('s)?){5,21}\.")


def read(data: Path, name: str, split: str) -> pyarrow.Table:
    return pyarrow.parquet.read_table(data / name / f"{split}.parquet")


def write_images(data: Path, output: Path) -> None:
    """A subfolder for each class, under the model's name for it. A name that two classes share gives way to numbers."""
    names = json.loads(Path(hf_hub_download(VIT, "config.json")).read_bytes())["id2label"]
    uses = Counter(names.values())
    for split in ("train", "validation"):
        for number, row in enumerate(read(data, "imagenet_sample", split).to_pylist()):
            name = names[str(row["label"])]
            folder = output / split / (name if uses[name] == 1 else str(row["label"]))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{number:04}.jpg").write_bytes(row["image"]["bytes"])


def split_sentences(texts: list[str]) -> list[str]:
    joined = re.sub(r" (?=[,.]|'s)", "", "\n".join(texts))
    return re.split(r"(?<=[.?!])\s+|\n", joined)


def write_sentences(data: Path, file: Path) -> None:
    """One on each line, from the web, Wikipedia and STS-B's train split. None is in STS-B's validation split."""
    train, validation = (
        [text for column in ("sentence1", "sentence2") for text in read(data, "stsb", split)[column].to_pylist()]
        for split in ("train", "validation")
    )
    documents = (
        read(data, "c4", "train")["text"].to_pylist() + read(data, "wikitext2", "validation")["text"].to_pylist()
    )
    distinct = {text.strip() for text in split_sentences(documents) + train if len(text.split()) > 3}
    lines = sorted(distinct - set(map(str.strip, validation)))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(random.Random(0).sample(lines, len(lines))), encoding="utf-8")


def write_wikipedia(data: Path, file: Path) -> None:
    """Sentences with many names, for a tagger. WikiText's marks around hyphens and in numbers are taken out."""
    rows = [text for split in ("validation", "test") for text in read(data, "wikitext2", split)["text"].to_pylist()]
    paragraphs = [re.sub(r" @(.)@ ", r"\1", text) for text in rows if not text.startswith(" =")]
    file.write_text("\n".join(filter(None, map(str.strip, split_sentences(paragraphs)))), encoding="utf-8")


def sentences(data: Path, split: str, taken: set[str]) -> Iterator[str]:
    """From STS-B and from Wikipedia in turns, without those that were `taken` before."""
    articles = " ".join(read(data, "wikitext2", WIKITEXT_SPLITS[split])["text"].to_pylist())
    prose = re.split(r"(?<=\.)\s+", re.sub(r" (?=[,.]|'s)", "", articles))
    sources = [read(data, "stsb", split)["sentence1"].to_pylist(), prose]
    plain = [sorted(set(filter(PLAIN_SENTENCE.fullmatch, texts))) for texts in sources]
    for texts in plain:
        random.Random(0).shuffle(texts)
    rounds = range(max(map(len, plain)))
    for sentence in (texts[index] for index in rounds for texts in plain if index < len(texts)):
        if (words := re.sub("[^a-z]", "", sentence.lower())) not in taken:
            taken.add(words)
            yield sentence


def write_speech(data: Path, output: Path) -> None:
    from piper import PiperVoice

    for name in VOICES:
        hf_hub_download("rhasspy/piper-voices", f"{name}.json")
    voices = [PiperVoice.load(hf_hub_download("rhasspy/piper-voices", name)) for name in VOICES]
    taken: set[str] = set()
    for split, (count, fewest_words) in CLIPS.items():
        (output / split).mkdir(parents=True, exist_ok=True)
        unsaid, rng, rows = sentences(data, split, taken), random.Random(0), [("file_name", "text")]
        for number in range(count):
            text, fewest = next(unsaid), rng.randint(*fewest_words)
            while len(text.split()) < fewest:
                text += f" {next(unsaid)}"
            rows.append((f"{number:04}.wav", text))
            with wave.open(str(output / split / rows[-1][0]), "wb") as file:
                rng.choice(voices).synthesize_wav(text, file)
        with (output / split / "metadata.csv").open("w", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="holds NAME/SPLIT.parquet")
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help="gets them all")
    args = parser.parse_args()
    write_sentences(args.data, args.output / "sentences.txt")
    write_wikipedia(args.data, args.output / "wikipedia.txt")
    write_images(args.data, args.output / "images")
    write_speech(args.data, args.output / "speech")


if __name__ == "__main__":
    main()
