"""Language models: whether the likeliest next token, or the likeliest one under a mask, stays the same."""

import difflib
import zlib
from collections.abc import Sequence
from typing import TypeAlias

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...calibration.batches import Batch
from ...data.encoding import Encoder
from ..examples import Examples
from ..results import Metric
from .base import Scorer
from .figures import as_agreement, ratio_score

#: A masked language model fills in about one token of this many.
_MASKED_ONE_IN = 7
#: For each position of a text that is predicted: the token that is there, and the likeliest one.
Guesses: TypeAlias = list[tuple[object, object]]


class Tokens(Scorer[Guesses]):
    """Tokens are compared as text where there is a tokenizer, for a trimmed vocabulary has other ids."""

    default_count = 100

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        super().__init__(encoder, examples, batch_size)
        self.tokenizer = None if examples.batches else encoder.tokenizer
        self.masks = not encoder.model.can_generate() and self.tokenizer is not None and self.tokenizer.mask_token
        #: For each sample, its tokens at the positions that count.
        self.given: dict[int, dict[int, object]] = {}
        for batch in self.batches:
            for index, ids in zip(batch.indices, batch.inputs.get("input_ids", ()), strict=False):
                tokens = self._named(ids)
                positions = _masked_positions(tokens) if self.masks else range(len(tokens))
                self.given[index] = {position: tokens[position] for position in positions}
                if self.masks:
                    ids[positions] = encoder.tokenizer.mask_token_id

    def _named(self, ids: Tensor) -> list[object]:
        """A model may have more rows than its tokenizer has tokens. Those stay ids."""
        numbers = ids.tolist()
        names = numbers if self.tokenizer is None else self.tokenizer.convert_ids_to_tokens(numbers)
        return [name or number for name, number in zip(names, numbers, strict=True)]

    @classmethod
    def needs_rows(cls, model: PreTrainedModel) -> bool:
        return not model.can_generate()

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.argmax(-1)

    def read_outputs(self, outputs: list[Tensor]) -> list[Guesses]:
        guesses: list[Guesses] = []
        for index, row in enumerate(map(self._named, outputs)):
            given = self.given.get(index, {})
            is_by_token = self.masks or len(given) == len(row)  # a model may add positions, as for an image
            guesses.append(
                [(token, row[place]) for place, token in given.items()] if is_by_token else [*enumerate(row)]
            )
        return guesses

    def agreement(self, before: Sequence[Guesses], after: Sequence[Guesses]) -> list[Metric]:
        everything = [(len(old), len(old)) for old in before]
        same = [(_count_same(old, new), len(old)) for old, new in zip(before, after, strict=True)]
        examples = f"{len(before):,} texts, {sum(map(len, before)):,} tokens"
        return [as_agreement(ratio_score("same token", everything, same, examples))]


def _masked_positions(tokens: Sequence[object]) -> list[int]:
    """Chosen by the tokens themselves, so that a word that one tokenizer splits further moves no other mask."""
    draws = {place: zlib.crc32(repr(tokens[place - 1 : place + 1]).encode()) for place in range(1, len(tokens))}
    return [place for place, draw in draws.items() if draw % _MASKED_ONE_IN == 0] or list(draws)[:1]


def _count_same(old: Guesses, new: Guesses) -> int:
    """Where the two tokenizers split a text differently, the guesses count as different."""
    matcher = difflib.SequenceMatcher(None, [token for token, _ in old], [token for token, _ in new], autojunk=False)
    return sum(old[a + step] == new[b + step] for a, b, size in matcher.get_matching_blocks() for step in range(size))
