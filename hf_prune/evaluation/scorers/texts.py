"""Models that write a text for each input, as in speech recognition: the same text, and word error rate."""

import dataclasses
import re
from collections.abc import Sequence

from torch import Tensor
from transformers import PreTrainedModel

from ...calibration.batches import Batch
from ...data.encoding import Encoder
from ..examples import Examples
from ..results import Metric
from ..speed import Written, most_new_tokens, write
from .base import Scorer
from .cells import UNSPACED, extra_module
from .figures import as_agreement, ratio_score, share_the_same

#: For a model whose generation config sets no length.
_NEW_TOKENS = 128
_DECODER_INPUTS = ("labels", "decoder_input_ids", "decoder_attention_mask")


def word_errors(true: str, predicted: str) -> tuple[int, int]:
    """The words substituted, deleted and inserted, and the words that there should be."""
    words = extra_module("jiwer", "audio").process_words(true, predicted)
    return words.substitutions + words.deletions + words.insertions, len(true.split())


def by_word(text: str) -> str:
    """With one space between words."""
    return " ".join(re.sub(f"([{UNSPACED}])", r" \1 ", text).split())


def error_rate(name: str, true: Sequence[str], before: Sequence[str], after: Sequence[str]) -> Metric:
    old, new = (list(map(word_errors, true, texts)) for texts in (before, after))
    examples = f"{len(true):,} texts, {sum(words for _, words in old):,} words"
    return dataclasses.replace(ratio_score(name, old, new, examples), higher_is_better=False)


class Texts(Scorer[str]):
    """An encoder-decoder writes through its own `generate`, without sampling."""

    default_count = 100

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        word_errors("", "")  # a missing library is reported before the model runs
        self.tokenizer = encoder.tokenizer
        super().__init__(encoder, examples, batch_size)
        self.batches = [
            Batch({name: value for name, value in batch.inputs.items() if name not in _DECODER_INPUTS}, batch.indices)
            for batch in self.batches
        ]
        #: What the model wrote for each sample, in tokens.
        self.written: list[Tensor] = []

    def run(self, model: PreTrainedModel, batch: Batch) -> Tensor:
        config = model.generation_config
        length = (
            {}
            if config.max_length or config.max_new_tokens
            else {"max_new_tokens": most_new_tokens(model, _NEW_TOKENS)}
        )
        return write(model, batch.inputs, **length)

    def read_outputs(self, outputs: list[Tensor]) -> list[str]:
        self.written = self.written or outputs
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]

    def agreement(self, before: Sequence[str], after: Sequence[str]) -> list[Metric]:
        return self.compare_texts("same text", list(map(by_word, before)), list(map(by_word, after)))

    def compare_texts(self, name: str, before: list[str], after: list[str]) -> list[Metric]:
        same = share_the_same(name, [old == new for old, new in zip(before, after, strict=True)], f"{len(before):,}")
        return [same, as_agreement(error_rate("words changed", before, before, after))]

    def timed_batch(self) -> Batch:
        """One sample, with what the model wrote for it."""
        batch = super().timed_batch()
        written = self.written[batch.indices[0]]
        length = max(int((written != self.tokenizer.pad_token_id).sum()), 1)
        return Written({**batch.only(batch.indices[:1]).inputs, "decoder_input_ids": written[None, :length]}, [0])
