"""From sources of text to samples of token ids."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from ..errors import PruningError, suggest
from .sources import TextSource, as_mix, open_tables

_USUAL_COLUMNS = ("messages", "conversations", "conversation", "text", "content", "sentence", "document")
#: Rows are read in runs, so that a document that is split over rows keeps its context.
_RUN = 32
#: Samples are drawn from a pool of about this many characters for each token wanted.
_POOL_CHARACTERS = 32


def sample_texts(data: Any, tokenizer: Any, samples: int, length: int, seed: int, pack: bool = True) -> list[Tensor]:
    """Draw up to `samples` sequences of up to `length` tokens, shared out over a mix by its weights.

    With `pack`, texts are joined and cut into full chunks. Without, each text is a sequence of its own, and as many
    are drawn as hold the same number of tokens.
    """
    sources = as_mix(data)
    bounds = [0.0, *itertools.accumulate(source.weight for source in sources)]
    sequences = []
    for source, (start, end) in zip(sources, itertools.pairwise(bounds), strict=True):
        share = round(samples * end / bounds[-1]) - round(samples * start / bounds[-1])
        rng = random.Random(seed)
        pool = [
            text
            for table in open_tables(source)
            for text in _limited(_texts(table, source, tokenizer, rng), max(share, 1) * length * _POOL_CHARACTERS)
        ]
        if not pool:
            raise PruningError(f"There is no text in {source.label}.")
        sequences += (_packed if pack else _separate)(pool, tokenizer, share, length, rng)
    return [torch.tensor(ids) for ids in sequences]


def _packed(texts: list[str], tokenizer: Any, count: int, length: int, rng: random.Random) -> list[list[int]]:
    lines = [text if text.endswith("\n") else text + "\n" for text in texts]
    stream = list(itertools.chain(*tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]))
    first = tokenizer("a")["input_ids"][:1]
    prefix = first if first == [tokenizer.bos_token_id] else []
    step = length - len(prefix)
    starts = range(0, len(stream) - step + 1, step)
    if len(starts) < count:
        starts = range(0, len(stream), step)
    chunks = [stream[start : start + step] for start in rng.sample(starts, min(count, len(starts)))]
    return [chunk if chunk[:1] == prefix else prefix + chunk for chunk in chunks]


def _separate(texts: list[str], tokenizer: Any, count: int, length: int, rng: random.Random) -> list[list[int]]:
    rng.shuffle(texts)
    sequences = tokenizer([text.strip() for text in texts], truncation=True, max_length=length)["input_ids"]
    totals = itertools.accumulate(map(len, sequences))
    return [ids for ids, total in zip(sequences, totals, strict=True) if total <= count * length]


def _limited(texts: Iterator[str], characters: int) -> Iterator[str]:
    for text in texts:
        yield text[:characters]
        characters -= len(text)
        if characters <= 0:
            return


def _texts(table: Any, source: TextSource, tokenizer: Any, rng: random.Random) -> Iterator[str]:
    """The table's texts, with empty ones left out: runs of rows in random order, or a stream from its start."""
    rows: Iterable[Any] = table
    if isinstance(table, Sized) and hasattr(table, "__getitem__"):
        rows = _shuffled_runs(table, rng)
    for row in rows:
        value = _read_row(row, source) if isinstance(row, Mapping) else row
        if isinstance(value, list | tuple) and all(isinstance(message, Mapping) for message in value):
            value = _render_chat(value, source, tokenizer) if value else None
        if value is not None and not isinstance(value, str):
            raise PruningError(f"Expected text or chat messages in {source.label}, not {value!r:.80}.")
        if value and value.strip():
            yield value.replace("\r\n", "\n")


def _shuffled_runs(table: Any, rng: random.Random) -> Iterator[Any]:
    starts = list(range(0, len(table), _RUN))
    rng.shuffle(starts)
    for start in starts:
        yield from (table[index] for index in range(start, min(start + _RUN, len(table))))


def _read_row(row: Mapping[str, Any], source: TextSource) -> Any:
    def cell(column: str) -> Any:
        if column not in row:
            raise PruningError(f"{source.label} has the columns {list(row)}, not {column!r}.{suggest(column, row)}")
        return row[column]

    if source.template is not None:
        return re.sub(r"\{(\w+)\}", lambda match: "" if (v := cell(match[1])) is None else str(v), source.template)
    if source.column is not None:
        return cell(source.column)
    by_name = {str(column).strip().lower(): column for column in row}
    if "role" in by_name:
        raise PruningError(f"Each row of {source.label} is one chat message. Give a list of messages for each row.")
    usual = [row[by_name[name]] for name in _USUAL_COLUMNS if name in by_name]
    if usual:
        return next((value for value in usual if value), None)
    # A lone header with a separator in it is a table that was split on the wrong character, or a first line of text.
    if len(row) == 1 and re.fullmatch(r"\w+", str(*by_name)):
        return next(iter(row.values()))
    raise PruningError(
        f"Cannot tell which column of {source.label} holds the text: it has {list(row)}. Call one 'text', or use "
        "TextSource(..., column=) or TextSource(..., template=). A CSV file needs commas, and its header first."
    )


def _render_chat(messages: Sequence[Mapping[str, Any]], source: TextSource, tokenizer: Any) -> str:
    if not all("role" in message for message in messages):
        raise PruningError(f"Chat messages need 'role' and 'content'. One in {source.label} has {list(messages[0])}.")
    if not getattr(tokenizer, "chat_template", None):
        raise PruningError(f"{source.label} holds chat messages, and the tokenizer has no chat template.")
    # Arrow gives every message every key that any has, and templates take a key's presence for a value.
    cleaned = [{"content": "", **{k: v for k, v in message.items() if v is not None}} for message in messages]
    return tokenizer.apply_chat_template(cleaned, tokenize=False)
