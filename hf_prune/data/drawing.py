"""From sources of any kind to a seeded sample of model inputs. Only the rows that are drawn are decoded."""

import dataclasses
import itertools
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sized

from torch import Tensor

from ..support.errors import PruningError
from .audio import read_audio
from .encoding import Encoder, Inputs, as_row
from .media import Medium, medium_of, name_of
from .processors import needs_media, reads_pairs, takes
from .rows import caption_of, row_text
from .sources import DEFAULT_MIX, TextSource, is_indexed, open_tables
from .texts import draw_texts, shares_of
from .transcripts import transcribes

#: So many rows of a table show what kind of data it holds.
_ROWS_LOOKED_AT = 32
#: A data set that streams is shuffled in a buffer of so many rows.
_BUFFER_ROWS = 1000
#: The longest piece of a clip for a model that would take any length.
_PIECE_SECONDS = 30


def draw_samples(encoder: Encoder, data: object, samples: int, seed: int, pack: bool) -> Iterator[Inputs | Tensor]:
    """As many tokens as `samples` full sequences hold, shared out over a mix. An image or a clip counts as one.

    With `pack`, plain texts are joined and cut into full chunks.
    """
    is_default = data is None or any(map(_is_default, data if isinstance(data, list) else [data]))
    if needs_media(encoder.model) and is_default:
        raise PruningError(
            f"This model reads {encoder.reads}, and the default data is text. Give a folder or a data set of its "
            "inputs, as calibration= or --calibration, and as the data of healing."
        )
    for source, share in shares_of(DEFAULT_MIX if data is None else data, samples, encoder.length):
        heads, tables = zip(*map(_peek, open_tables(source, encoder.media, needs_media(encoder.model))), strict=True)
        rng = random.Random(seed)
        if needs_media(encoder.model) or any(_is_more_than_text(encoder, r, source) for h in heads for r in h):
            yield from _draw_rows(encoder, tables, source, share, rng) if share else ()
        else:
            yield from draw_texts(tables, source, encoder.tokenizer, share, encoder.length, rng, pack, encoder.embedder)


def draw_rows(encoder: Encoder, data: object, count: int, seed: int) -> Iterator[tuple[object, TextSource, object]]:
    """So many examples, shared out over a mix, each with its source and its table. No text or pair comes twice."""
    seen: set[object] = set()

    def examples(source: TextSource) -> Iterator[tuple[object, TextSource, object]]:
        rng, tables = random.Random(seed), [_peek(table)[1] for table in open_tables(source, encoder.media)]
        for table, row in _shuffled(tables, rng):
            for part in _samples_in(encoder, row, source, 1, rng):
                if not (needs_media(encoder.model) or encoder.media_in(part)):
                    is_pair = _is_more_than_text(encoder, part, source)
                    part = part if is_pair else row_text(part, source, encoder.tokenizer).strip()
                    if part in seen:
                        continue
                    seen.add(part)
                yield part, source, table

    for source, share in shares_of(data, count, 1):
        drawn = list(itertools.islice(examples(source), share))
        if share and not drawn:
            raise _nothing_in(encoder, source)
        yield from drawn


def _nothing_in(encoder: Encoder, source: TextSource) -> PruningError:
    return PruningError(f"Every row of {source.label} is empty, and this model reads {encoder.reads}.")


def _is_default(source: object) -> bool:
    names = [default.data for default in DEFAULT_MIX]
    return isinstance(source, TextSource) and isinstance(name := source.copy_of or source.data, str) and name in names


def _peek(table: Iterable[object]) -> tuple[Iterable[object], Iterable[object]]:
    """A few of its rows, and the table with all of them."""
    if is_indexed(table):
        return map(table.__getitem__, range(0, len(table), len(table) // _ROWS_LOOKED_AT + 1)), table
    rows = iter(table)
    head = list(itertools.islice(rows, _ROWS_LOOKED_AT))
    return head, _Stream(table, itertools.chain(head, rows))


@dataclasses.dataclass
class _Stream:
    table: Iterable[object]
    rows: Iterator[object]

    def __iter__(self) -> Iterator[object]:
        return self.rows


def _is_more_than_text(encoder: Encoder, row: object, source: TextSource) -> bool:
    if encoder.media_in(row):
        return True
    if medium_of(row) and (not isinstance(row, str) or os.path.isfile(row)):
        raise PruningError(f"This model does not read the {medium_of(row)}{name_of(row)} in {source.label}.")
    return bool(encoder.pair_in(row, source))


def _draw_rows(
    encoder: Encoder, tables: Iterable[Iterable[object]], source: TextSource, share: int, rng: random.Random
) -> Iterator[Inputs]:
    room = share * encoder.length
    for table, row in _shuffled(list(tables), rng):
        # A few long recordings give as many pieces as the sample needs.
        pieces = math.ceil(share / len(table)) if isinstance(table, Sized) else 1
        for part in _samples_in(encoder, row, source, pieces, rng):
            inputs = encoder.encode(part, source, table)
            if transcribes(encoder.model) and "labels" not in inputs:
                inputs["labels"] = encoder.transcripts.own_labels(inputs)
            yield inputs
            room -= encoder.length if encoder.media_in(part) else inputs["input_ids"].numel()
            if room <= 0:
                return
    if room == share * encoder.length:
        raise _nothing_in(encoder, source)


def _shuffled(tables: list[Iterable[object]], rng: random.Random) -> Iterator[tuple[Iterable[object], object]]:
    """Each row with its table. Folders and data sets are often sorted by class, so rows are drawn one by one."""
    indexed = [table for table in tables if is_indexed(table)]
    for number in rng.sample(range(count := sum(map(len, indexed))), count):
        for table in indexed:
            if 0 <= number < len(table):
                yield table, table[number]
            number -= len(table)
    for stream in (table for table in tables if isinstance(table, _Stream)):
        shuffle = getattr(stream.table, "shuffle", None)
        rows = shuffle(seed=rng.getrandbits(32), buffer_size=_BUFFER_ROWS) if shuffle else stream
        yield from ((stream.table, row) for row in rows)


def _samples_in(encoder: Encoder, row: object, source: TextSource, pieces: int, rng: random.Random) -> list[object]:
    """The rows to encode for one row of data: none for an empty one, and several for a long clip or a pair."""
    if media := encoder.media_in(row):
        clips, row = media.get(Medium.AUDIO, []), as_row(row)
        hears_words = transcribes(encoder.model) and caption_of(row, source)
        if len(clips) == 1 and not (hears_words or takes(encoder.model, "input_ids")):
            return _pieces_of(encoder, clips[0], pieces, rng)
        return [row]
    if needs_media(encoder.model):
        is_blank = row is None or (isinstance(row, Mapping) and any(row.get(str(m), 0) is None for m in Medium))
        return [] if is_blank else [row]
    if texts := encoder.pair_in(row, source):
        if reads_pairs(encoder.model):
            return [(texts[0], text) for text in texts[1:] if texts[0].strip() and text.strip()]
        return [text for text in texts if text.strip()]
    return [row] if row_text(row, source, encoder.tokenizer) else []


def _pieces_of(encoder: Encoder, clip: object, most: int, rng: random.Random) -> list[object]:
    """Up to `most` of the equal pieces that a clip must be cut into, to fit the model's window."""
    rate = encoder.sampling_rate
    values = read_audio(clip, rate)
    count = math.ceil(len(values) / (encoder.window or _PIECE_SECONDS * rate))
    bounds = [len(values) * number // count for number in range(count + 1)]
    chosen = rng.sample(list(itertools.pairwise(bounds)), min(most, count))
    return [{"array": values[start:end], "sampling_rate": rate} for start, end in chosen]
