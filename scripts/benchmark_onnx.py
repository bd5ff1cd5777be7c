"""Two taggers from `hf-prune export`, timed in turns in ONNX Runtime, with the entity F1 of each.

hf-prune export dslim/bert-base-NER --format onnx --quantize int8 --output unpruned-onnx
hf-prune export ner-pruned --format onnx --quantize int8 --output pruned-onnx
python scripts/benchmark_onnx.py unpruned-onnx pruned-onnx --data wikigold/validation.parquet
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import onnxruntime
import pandas as pd
from flops_cases import Entities
from reference_setting import machine
from transformers import AutoConfig, AutoTokenizer, BatchEncoding

from hf_prune.evaluation.scorers.entities import entity_counts
from hf_prune.support.tables import format_bytes, format_table

Words = list[str]
#: Sentences in a model's turn. After a shorter one, each run would find the other model's weights in the CPU's cache.
TURN = 32


class Tagger:
    def __init__(self, folder: Path, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the other model
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
        self.tokenizer, self.names = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder).id2label

    def tag(self, sentences: list[Words]) -> tuple[list[Words], float]:
        """Each word's tag, which is its first token's, and the seconds that ONNX Runtime took."""
        encoded = self.tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="np")
        feed = {wanted.name: encoded[wanted.name] for wanted in self.session.get_inputs()}
        start = time.perf_counter()
        (logits,) = self.session.run(None, feed)
        seconds, best = time.perf_counter() - start, logits.argmax(-1)
        return [self._by_word(encoded, row, best[row], len(words)) for row, words in enumerate(sentences)], seconds

    def _by_word(self, encoded: BatchEncoding, row: int, classes: Sequence[int], words: int) -> Words:
        spans = (encoded.word_to_tokens(row, word) for word in range(words))
        return [self.names[classes[span.start]] if span else "O" for span in spans]


def one_round(taggers: list[Tagger], sentences: list[Words], batch_size: int) -> tuple[list[list[Words]], list[float]]:
    """The models take turns over the sentences. Returns each one's tags and seconds."""
    tags: list[list[Words]] = [[] for _ in taggers]
    seconds = [0.0 for _ in taggers]
    batches = [sentences[start : start + batch_size] for start in range(0, len(sentences), batch_size)]
    per_turn = max(TURN // batch_size, 1)
    for first in range(0, len(batches), per_turn):
        for (number, tagger), batch in itertools.product(enumerate(taggers), batches[first : first + per_turn]):
            found, spent = tagger.tag(batch)
            tags[number] += found
            seconds[number] += spent
    return tags, seconds


def entity_f1(true: list[Words], predicted: list[Words]) -> float:
    matches, entities = map(sum, zip(*map(entity_counts, true, predicted), strict=True))
    return matches / entities


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("unpruned", type=Path)
    parser.add_argument("pruned", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="a Parquet file with CoNLL's tokens and ner_tags")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only so many sentences")
    args = parser.parse_args()
    table = pd.read_parquet(args.data)[: args.limit]
    sentences = [list(words) for words in table["tokens"]]
    true = [[Entities.tags[tag] for tag in tags] for tags in table["ner_tags"]]
    folders = (args.unpruned, args.pruned)
    rows = []
    for threads, size in itertools.product(args.threads, args.batch_sizes):
        taggers = [Tagger(folder, threads) for folder in folders]
        one_round(taggers, sentences[:size], size)  # to warm up
        tags, rounds = zip(*(one_round(taggers, sentences, size) for _ in range(args.rounds)), strict=True)
        times = [f"{1000 * statistics.median(own) / len(sentences):.2f}" for own in zip(*rounds, strict=True)]
        ratios = [before / after for before, after in rounds]
        speed_up = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        rows.append([str(threads), str(size), *times, speed_up, *(f"{entity_f1(true, own):.2%}" for own in tags[0])])
    print(format_table(["threads", "batch", "unpruned ms", "pruned ms", "speed-up", "unpruned F1", "pruned F1"], rows))
    sizes = " and ".join(format_bytes((folder / "model.onnx").stat().st_size) for folder in folders)
    print(f"\nTimes are for each of {len(sentences)} sentences, batched in their order, in turns of {TURN}.")
    print(f"The graphs are {sizes}.")
    print(f"ONNX Runtime {onnxruntime.__version__}; {machine()}")


if __name__ == "__main__":
    main()
