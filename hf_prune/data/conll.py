"""Files of words with tags, in the style of CoNLL: a word on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from .formats import Row

_TAG = re.compile(r"O|[BIESLU]-\S+")
_SAMPLE_CHARACTERS = 20_000


def looks_like_conll(text: str) -> bool:
    """Whether each line at the start of a text is a word and ends with an entity tag, such as O or B-PER."""
    lines = text[:_SAMPLE_CHARACTERS].split("\n")[: -1 if len(text) > _SAMPLE_CHARACTERS else None]
    words = [_cells(line) for line in lines if line.strip() and not _is_comment(line)]
    return all(len(cells) > 1 and _TAG.fullmatch(cells[-1]) for cells in words) and any(c[-1] != "O" for c in words)


def conll_rows(text: str) -> Iterator[Row]:
    """For each sentence, the first column as `tokens` and the last as `ner_tags`."""
    numbered = (item for item in enumerate(text.split("\n"), 1) if not _is_comment(item[1]))
    for is_sentence, lines in itertools.groupby(numbered, key=lambda item: bool(item[1].strip())):
        if is_sentence:
            words = {number: _cells(line) for number, line in lines}
            if untagged := [number for number, cells in words.items() if len(cells) < 2]:
                raise ValueError(f"line {untagged[0]} needs a word and a tag.")
            yield {"tokens": [c[0] for c in words.values()], "ner_tags": [c[-1] for c in words.values()]}


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split("\t+" if "\t" in line.strip() else " +", line.strip())]


def _is_comment(line: str) -> bool:
    """The word "#" is none."""
    return line.startswith("-DOCSTART-") or (line.startswith("# ") and not _TAG.fullmatch(line.split()[-1]))
