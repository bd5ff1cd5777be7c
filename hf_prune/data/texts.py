"""From sources of text to samples of token ids."""

import array
import itertools
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..support.errors import PruningError
from ..support.sentence import Pipeline
from .chats import template_adds_bos
from .pairs import paired_texts
from .rows import clean_text, row_text
from .sources import TextSource, as_mix, is_indexed, open_tables

_MOST_TOKENS = 1 << 24
#: Rows are read in runs, so that a document that is split over rows keeps its context.
_RUN = 32
#: Samples are drawn from a pool of about this many characters for each token wanted.
_POOL_CHARACTERS = 32
#: A token has about this many characters.
_TOKEN_CHARACTERS = 4
#: A tokenizer needs hundreds of bytes for each token, so it gets about this many characters at a time.
_BATCH_CHARACTERS = 1 << 18


def sample_texts(
    data: object,
    tokenizer: PreTrainedTokenizerBase,
    samples: int,
    length: int,
    seed: int,
    pack: bool = True,
    embedder: Pipeline | None = None,
) -> list[Tensor]:
    """Draw up to `samples` sequences of up to `length` tokens, shared out over a mix by its weights.

    With `pack`, texts are joined and cut into full chunks. Without, each text is a sequence of its own, and as many
    are drawn as hold the same number of tokens. An `embedder` encodes them in its own way, with its prompt.
    """
    return [
        ids
        for source, share in shares_of(data, samples, length)
        for ids in draw_texts(
            open_tables(source), source, tokenizer, share, length, random.Random(seed), pack, embedder
        )
    ]


def shares_of(data: object, samples: int, length: int) -> Iterator[tuple[TextSource, int]]:
    """Each source of a mix, and how many of the samples come from it."""
    if samples * length > _MOST_TOKENS:
        raise PruningError(f"{samples:,} samples of {length:,} tokens are over the limit of {_MOST_TOKENS:,} tokens.")
    sources = as_mix(data)
    bounds = [0.0, *itertools.accumulate(source.weight for source in sources)]
    for source, (start, end) in zip(sources, itertools.pairwise(bounds), strict=True):
        yield source, round(samples * end / bounds[-1]) - round(samples * start / bounds[-1])


def draw_texts(
    tables: Iterable[Iterable[object]],
    source: TextSource,
    tokenizer: PreTrainedTokenizerBase,
    samples: int,
    length: int,
    rng: random.Random,
    pack: bool,
    embedder: Pipeline | None,
) -> list[Tensor]:
    """The share of one source, from its tables."""
    pool: list[str] = []
    for table in tables:
        texts = (row_text(row, source, tokenizer) for row in _drawn_rows(table, rng))
        pool += _limited(filter(None, texts), max(samples, 1) * length * _POOL_CHARACTERS)
    if not pool:
        raise PruningError(f"There is no text in {source.label}.")
    if pack:
        return list(map(torch.tensor, _packed(pool, tokenizer, samples, length, rng)))
    rng.shuffle(pool)
    encoded = _separate(map(str.strip, pool), tokenizer, length, embedder)
    return list(map(torch.tensor, _first_tokens(encoded, samples * length)))


def count_tokens(
    data: object, tokenizer: PreTrainedTokenizerBase, samples: int, length: int, seed: int
) -> tuple[np.ndarray, int]:
    """How often each id occurs, and the number of texts. Whole texts are read, up to about `samples` times `length`."""
    counts, count = np.zeros(max(tokenizer.get_vocab().values()) + 1, np.int64), 0
    for source, share in shares_of(data, samples, length):
        pool: list[str] = []
        for table in open_tables(source):
            texts = (
                text for row in _drawn_rows(table, random.Random(seed)) for text in _all_texts(row, source, tokenizer)
            )
            pool += _limited(filter(None, texts), max(share, 1) * length * _TOKEN_CHARACTERS)
        pool = list(dict.fromkeys(pool))  # copies would make the text seem to hold all of its language
        encoded = _token_ids(pool, tokenizer, add_special_tokens=False, verbose=False)
        if not len(ids := np.fromiter(itertools.chain.from_iterable(encoded), np.int64)):
            raise PruningError(f"There is no text in {source.label}.")
        counts += np.bincount(ids, minlength=len(counts))
        count += len(pool)
    return counts, count


def _all_texts(row: object, source: TextSource, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    pair = [] if source.column or source.template else paired_texts(row)
    return list(map(clean_text, pair)) or [row_text(row, source, tokenizer)]


def _packed(
    texts: list[str], tokenizer: PreTrainedTokenizerBase, count: int, length: int, rng: random.Random
) -> list[list[int]]:
    lines = (text if text.endswith("\n") else text + "\n" for text in texts)
    stream = array.array("i")
    for ids in _token_ids(lines, tokenizer, add_special_tokens=False, verbose=False):
        stream.extend(ids)
    starts_with_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id] or template_adds_bos(tokenizer)
    prefix = [tokenizer.bos_token_id] if starts_with_bos else []
    step = length - len(prefix)
    starts = range(0, len(stream) - step + 1, step)
    if len(starts) < count:
        starts = range(0, len(stream), step)
    chunks = [stream[start : start + step].tolist() for start in rng.sample(starts, min(count, len(starts)))]
    return [chunk if chunk[:1] == prefix else prefix + chunk for chunk in chunks]


def _separate(
    texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, length: int, embedder: Pipeline | None
) -> Iterator[list[int]]:
    if embedder:
        return (embedder.encode(text, length)["input_ids"][0].tolist() for text in texts)
    return _token_ids(texts, tokenizer, truncation=True, max_length=length)


def _first_tokens(encoded: Iterable[list[int]], most: int) -> list[list[int]]:
    """As many of the sequences as hold at most so many tokens."""
    sequences, tokens = [], 0
    for ids in encoded:
        if (tokens := tokens + len(ids)) > most:
            break
        sequences.append(ids)
    return sequences


def _token_ids(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, **options: object) -> Iterator[list[int]]:
    batch, characters = [], 0
    for text in texts:
        batch.append(text)
        if (characters := characters + len(text)) >= _BATCH_CHARACTERS:
            yield from tokenizer(batch, **options)["input_ids"]
            batch, characters = [], 0
    if batch:
        yield from tokenizer(batch, **options)["input_ids"]


def _limited(texts: Iterator[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return


def _drawn_rows(table: Iterable[object], rng: random.Random) -> Iterator[object]:
    """Runs of rows in random order, or a stream from its start."""
    if not is_indexed(table):
        yield from table
        return
    starts = list(range(0, len(table), _RUN))
    rng.shuffle(starts)
    for start in starts:
        yield from (table[index] for index in range(start, min(start + _RUN, len(table))))
