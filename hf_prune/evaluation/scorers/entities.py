"""Taggers: the same entities, and entity F1. One with no tag "O", as for parts of speech, is scored by the word."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor, nn

from ...calibration.batches import Batch, Inputs
from ...data.columns import TEXT_COLUMNS, WORD_COLUMNS
from ...data.encoding import Encoder
from ...data.labels import class_names, class_numbers
from ...data.rows import clean_text, row_text
from ...support.errors import PruningError
from ..confusion import confusion_matrix
from ..examples import Example, Examples
from ..results import Metric
from .base import Scorer
from .cells import UNSPACED, cell, extra_module, list_in
from .figures import as_agreement, ratio_score
from .windows import windows

#: A tag's number for each word.
Tags = list[int]
_WORD = re.compile(rf"[^\W{UNSPACED}]+|\S")
_OUTSIDE = "O"
#: The prefixes of every usual scheme, as IOB2's.
_PREFIXES = {"B": "B", "S": "B", "U": "B", "I": "I", "E": "I", "L": "I", "M": "I"}
_ENDS = ("E", "L", "S", "U")


def entities(tags: Iterable[str]) -> set[tuple[str, int, int]]:
    """Each one's type, first word and last word. As in CoNLL's scorer, an I- tag that continues nothing starts one."""

    iob, has_ended = [], False
    for tag in tags:
        prefix, kind = (tag[0], tag[2:]) if tag[:1] in _PREFIXES and tag[1:2] in ("", "-", "_") else ("I", tag)
        iob.append(tag if tag == _OUTSIDE else f"{'B' if has_ended else _PREFIXES[prefix]}-{kind}")
        has_ended = prefix in _ENDS
    found = extra_module("nervaluate", "entities").collect_named_entities(iob)
    return {(entity["label"], entity["start"], entity["end"]) for entity in found}


def entity_counts(true: Iterable[str], predicted: Iterable[str]) -> tuple[int, int]:
    """F1 is the sum of the first of these over the sum of the second."""
    wanted, found = entities(true), entities(predicted)
    return 2 * len(wanted & found), len(wanted) + len(found)


class Entities(Scorer[Tags]):
    """A word's tag is that of its first token. A text that is too long for the model is read in windows."""

    label_columns = ("ner_tags", "tags", "labels", "label", "ner", "pos_tags", "upos")
    labels_are_lists = True

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        model = encoder.model
        self.names = [str(model.config.id2label[number]) for number in range(model.config.num_labels)]
        self.are_numbers = False
        self.true = self._read_tags(model, examples)
        if len(examples.declared) == len(self.names) and all(name.startswith("LABEL_") for name in self.names):
            self.names = list(examples.declared)
        self.has_entities = _OUTSIDE in self.names
        if self.has_entities:
            entities([])  # a missing library is reported before the model runs
        #: For each word of each example, the sample and the position of its first token, if it has any.
        self.first_tokens: list[list[tuple[int, int] | None]] = []
        super().__init__(encoder, examples, batch_size)
        for number, (tags, words) in enumerate(zip(self.true, self.first_tokens, strict=False), 1):
            if len(tags) != len(words):
                raise PruningError(f"Example {number} has {len(words)} words and {len(tags)} tags.")

    def _read_tags(self, model: nn.Module, examples: Examples) -> list[Tags]:
        rows = [list_in(tags, "tags") for tags in examples.labels]
        tags = list(itertools.chain(*rows))
        numbers = class_numbers(tags, class_names(model.config), examples.declared, "word")
        if max(numbers, default=0) >= len(self.names):
            raise PruningError(f"The data has the tag {max(numbers)}, and the model has only {self.names!s:.200}.")
        self.are_numbers = not {*map(str, tags), *examples.declared} & set(self.names)
        in_order = iter(numbers)
        return [list(itertools.islice(in_order, len(row))) for row in rows]

    def encode(self, encoder: Encoder, items: list[Example]) -> Iterator[Inputs]:
        count = 0
        for item in items:
            text, word_ends = self._text_of(encoder, item)
            encoded, samples = windows(encoder, text)
            first_tokens: dict[int, tuple[int, int]] = {}
            for window, offsets in enumerate(encoded["offset_mapping"]):
                for position, part in enumerate(encoded.sequence_ids(window)):
                    if part is not None:
                        word = bisect.bisect_left(word_ends, offsets[position][1])
                        first_tokens.setdefault(word, (count + window, position))
            self.first_tokens.append([first_tokens.get(word) for word in range(len(word_ends))])
            count += len(samples)
            yield from samples

    def _text_of(self, encoder: Encoder, item: Example) -> tuple[str, list[int]]:
        """The example's text, and where each of its words ends."""
        if not self.true:
            text = row_text(item.row, item.source, encoder.tokenizer)
            return text, [word.end() for word in _WORD.finditer(text)]
        given = cell(item.row, (*WORD_COLUMNS, *TEXT_COLUMNS))
        words = [clean_text(str(word)) for word in list_in(given, "words, in a column 'tokens'")]
        return " ".join(words) or " ", [end - 1 for end in itertools.accumulate(len(word) + 1 for word in words)]

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.argmax(-1)

    def read_outputs(self, outputs: list[Tensor]) -> list[Tags]:
        tags = [output.tolist() for output in outputs]
        if self.examples.batches:  # model inputs do not say where words begin
            return tags
        untagged = self.names.index(_OUTSIDE) if self.has_entities else 0
        return [[tags[at[0]][at[1]] if at else untagged for at in words] for words in self.first_tokens]

    def check_labels(self, unpruned: Sequence[Tags]) -> None:
        """Bare numbers are taken as the model's own, unless they fit its predictions far better in another order."""
        from scipy.optimize import linear_sum_assignment

        if not self.are_numbers:
            return
        counts = self._counts(unpruned)
        if self.has_entities:
            counts[self.names.index(_OUTSIDE), self.names.index(_OUTSIDE)] = 0
        best = counts[linear_sum_assignment(counts, maximize=True)].sum()
        if best > counts.sum() / 2 and best - counts.trace() > max(counts.sum() / 20, 2):
            raise PruningError(
                f"The data's tags are numbers, and the unpruned model's predictions show that they are not in its "
                f"order, {self.names!s:.200}. Give the tags by name, or as a ClassLabel column with those names."
            )

    def agreement(self, before: Sequence[Tags], after: Sequence[Tags]) -> list[Metric]:
        if self.has_entities and any(entities(self._named(tags)) for tags in before):
            return [as_agreement(self._by_entity("same entities", before, before, after))]
        return [as_agreement(self._by_word("same tag", before, before, after))]

    def scores(self, before: Sequence[Tags], after: Sequence[Tags]) -> list[Metric]:
        if self.has_entities:
            return [self._by_entity("entity F1", self.true, before, after)]
        return [self._by_word("tag accuracy", self.true, before, after)]

    def confusion(self, before: Sequence[Tags], after: Sequence[Tags]) -> dict[str, list]:
        return {"labels": self.names, "before": self._counts(before).tolist(), "after": self._counts(after).tolist()}

    def _named(self, tags: Tags) -> list[str]:
        return [self.names[tag] for tag in tags]

    def _counts(self, predicted: Sequence[Tags]) -> np.ndarray:
        true, found = (np.fromiter(itertools.chain(*rows), int) for rows in (self.true, predicted))
        return confusion_matrix(true, found, len(self.names))

    def _by_entity(self, name: str, true: Sequence[Tags], *models: Sequence[Tags]) -> Metric:
        wanted = list(map(self._named, true))
        before, after = (list(map(entity_counts, wanted, map(self._named, predicted))) for predicted in models)
        return ratio_score(
            name, before, after, f"{len(true):,} texts, {sum(map(len, map(entities, wanted))):,} entities"
        )

    def _by_word(self, name: str, true: Sequence[Tags], *models: Sequence[Tags]) -> Metric:
        before, after = (
            [(np.equal(wanted, found).sum(), len(wanted)) for wanted, found in zip(true, predicted, strict=True)]
            for predicted in models
        )
        return ratio_score(name, before, after, f"{len(true):,} texts, {sum(map(len, true)):,} words")
