"""Extractive question answering: the same answer, and SQuAD's answer F1 and exact match."""

import ast
import contextlib
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ...calibration.batches import Batch, Inputs
from ...data.encoding import Encoder
from ...data.pairs import paired_texts
from ...data.rows import clean_text
from ...support.errors import PruningError
from ..examples import Example, Examples
from ..intervals import share_change
from ..results import Metric
from .base import Scorer
from .figures import mean_score, score, share_the_same
from .windows import windows

#: In tokens, as SQuAD is usually scored.
_WINDOW, _OVERLAP, _LONGEST_ANSWER = 384, 128, 30


def answer_words(text: str) -> list[str]:
    """SQuAD's normalisation: in lower case, without punctuation and articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def answer_f1(true: str, predicted: str) -> float:
    wanted, found = Counter(answer_words(true)), Counter(answer_words(predicted))
    return 2 * (wanted & found).total() / (wanted.total() + found.total()) if wanted or found else 1.0


@dataclass
class _Window:
    """A question with part of its context."""

    example: int
    context: str
    #: The positions of the context's tokens, and where each of them starts and ends in it.
    positions: list[int]
    offsets: list[tuple[int, int]]


class Answers(Scorer[str]):
    """The answer is the best span in any window. It may be empty if some of the labelled questions have none."""

    label_columns = ("answers", "answer")
    labels_are_lists = True

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        self.true = [_read_answers(answers) or [""] for answers in examples.labels]
        if self.true and all(answers == [""] for answers in self.true):
            raise PruningError("No question has an answer. Pass the data as unlabelled= (--unlabelled).")
        self.windows: list[_Window] = []
        super().__init__(encoder, examples, batch_size)

    @classmethod
    def needs_rows(cls, model: nn.Module) -> bool:
        return True

    def encode(self, encoder: Encoder, items: list[Example]) -> Iterator[Inputs]:
        tokenizer, length = encoder.tokenizer, min(_WINDOW, encoder.length)
        for example, item in enumerate(items):
            if not (pair := paired_texts(item.row)):
                raise PruningError(f"Each example needs a 'question' and a 'context', not {item.row!r:.80}.")
            question, context = clean_text(pair[0]).strip(), clean_text(pair[1])
            room = length - len(tokenizer.tokenize(question)) - tokenizer.num_special_tokens_to_add(pair=True)
            if room < 2 or not (question and context):
                raise PruningError(f"Example {example + 1} needs a context, and a question of under {length} tokens.")
            options = {"max_length": length, "truncation": "only_second", "stride": min(_OVERLAP, room // 2)}
            encoded, samples = windows(encoder, question, context, **options)
            for window, offsets in enumerate(encoded["offset_mapping"]):
                positions = [position for position, part in enumerate(encoded.sequence_ids(window)) if part == 1]
                self.windows.append(_Window(example, context, positions, [offsets[at] for at in positions]))
            yield from samples

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        output = batch.run(model)
        return torch.stack([output.start_logits, output.end_logits], 1).float()

    def read_outputs(self, outputs: list[Tensor]) -> list[str]:
        spans: dict[int, list[tuple[float, str]]] = {}
        no_answer: dict[int, float] = {}
        for window, logits in zip(self.windows, outputs, strict=True):
            spans.setdefault(window.example, []).append(_best_span(window, logits))
            no_answer[window.example] = min(no_answer.get(window.example, np.inf), float(logits[:, 0].sum()))
        if [""] in self.true:
            spans = {example: [*found, (no_answer[example], "")] for example, found in spans.items()}
        return [max(found)[1] for found in spans.values()]

    def agreement(self, before: Sequence[str], after: Sequence[str]) -> list[Metric]:
        is_same = [answer_words(old) == answer_words(new) for old, new in zip(before, after, strict=True)]
        return [share_the_same("same answer", is_same, f"{len(before):,} questions")]

    def scores(self, before: Sequence[str], after: Sequence[str]) -> list[Metric]:
        examples = f"{len(before):,} questions"
        rows = [list(zip(self.true, predicted, strict=True)) for predicted in (before, after)]
        old, new = ([max(answer_f1(one, found) for one in wanted) for wanted, found in pairs] for pairs in rows)
        was, now = (np.array([answer_words(found) in map(answer_words, wanted) for wanted, found in p]) for p in rows)
        exact = score("exact match", was.mean(), now.mean(), share_change(was, now), examples)
        return [mean_score("answer F1", old, new, examples), exact]


def _best_span(window: _Window, logits: Tensor) -> tuple[float, str]:
    if not window.positions:
        return -np.inf, ""
    starts, ends = logits[:, window.positions]
    is_allowed = torch.ones(len(starts), len(ends), dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
    sums = (starts[:, None] + ends).masked_fill(~is_allowed, -torch.inf)
    first, last = divmod(int(sums.argmax()), len(ends))
    return float(sums.max()), window.context[window.offsets[first][0] : window.offsets[last][1]]


def _read_answers(given: object) -> list[str]:
    """The accepted answers, from `{"text": [...]}`, a list of such dicts or of texts, or one text."""
    value = given
    if isinstance(given, str) and given.startswith(("{", "[")):  # as a CSV file holds it
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(re.sub(r"array\((\[.*?\])(,\s*dtype=\w+)?\)", r"\1", given, flags=re.DOTALL))
    if isinstance(value, Mapping) and "text" in value:
        return _read_answers(value["text"])
    if isinstance(value, list | tuple):
        return [answer for item in value for answer in _read_answers(item)]
    if not isinstance(value, str | int | float | None) or str(value).startswith("{'text'"):
        raise PruningError(f"Expected an answer, or a list of them under 'text', not {given!r:.80}.")
    return [] if value in (None, "") else [str(value)]
