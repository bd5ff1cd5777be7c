"""Models that transcribe speech, or read text in an image: the same transcript, and word error rate."""

import re
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from ...calibration.batches import Batch, Inputs
from ...data.columns import CAPTION_COLUMNS, LABEL_COLUMNS
from ...data.encoding import Encoder
from ...data.processors import takes
from ...data.sources import TextSource
from ...support.errors import PruningError
from ..examples import Example, Examples, checked_texts, encode
from ..results import Metric
from .base import Scorer
from .texts import Texts, by_word, error_rate


class Transcripts(Texts):
    """Texts are compared after Whisper's normalisation: its English one for ASCII letters, or else its basic one."""

    label_columns = (*CAPTION_COLUMNS, *LABEL_COLUMNS)

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        labels = [str(label) if isinstance(label, int) else label for label in examples.labels]
        self.true = checked_texts(labels, "transcript")
        if self.true and not any(map(str.strip, self.true)):
            raise PruningError("Every transcript is empty. Pass the data as unlabelled= (--unlabelled).")
        super().__init__(encoder, examples, batch_size)

    def encode(self, encoder: Encoder, items: list[Example]) -> Iterator[Inputs]:
        if not takes(encoder.model, "input_ids"):  # the text beside a clip is not for the model to read
            items = [Example(_media_of(encoder, item.row), TextSource(item.source.data)) for item in items]
        return encode(encoder, items)

    def agreement(self, before: Sequence[str], after: Sequence[str]) -> list[Metric]:
        return self.compare_texts("same transcript", *self._normalised(before, after))

    def scores(self, before: Sequence[str], after: Sequence[str]) -> list[Metric]:
        return [error_rate("word error rate", *self._normalised(self.true, before, after))]

    def _normalised(self, reference: Sequence[str], *others: Sequence[str]) -> list[list[str]]:
        from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

        letters = re.findall(r"[^\W\d_]", "".join(self.true or reference))
        spellings = getattr(self.tokenizer, "english_spelling_normalizer", None) or {}
        is_english = sum(map(str.isascii, letters)) >= 0.998 * len(letters)
        normalise = EnglishTextNormalizer(spellings) if is_english else BasicTextNormalizer()
        return [[by_word(normalise(text)) for text in texts] for texts in (reference, *others)]


class CTCTranscripts(Transcripts):
    """The likeliest token of each frame, which the tokenizer joins into words."""

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.argmax(-1)

    def read_outputs(self, outputs: list[Tensor]) -> list[str]:
        return [self.tokenizer.decode(ids) for ids in outputs]

    def timed_batch(self) -> Batch:
        return Scorer.timed_batch(self)


def _media_of(encoder: Encoder, row: object) -> object:
    return {str(medium): cells for medium, cells in encoder.media_in(row).items()} or row
