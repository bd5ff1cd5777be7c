"""Language models: whether the likeliest next token, or the likeliest one under a mask, stays the same."""

import operator
from collections.abc import Sequence

from torch import Tensor, nn

from ...calibration.batches import Batch
from ...data.encoding import Encoder
from ..examples import Examples
from ..results import Metric
from .base import Scorer
from .figures import as_agreement, ratio_score

#: The positions that a masked language model fills in.
_MASKED = slice(1, None, 7)


class Tokens(Scorer[list[object]]):
    default_count = 100

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        super().__init__(encoder, examples, batch_size)
        self.tokenizer = None if examples.batches else encoder.tokenizer
        self.masks = not encoder.model.can_generate() and self.tokenizer is not None and self.tokenizer.mask_token
        if self.masks:
            for batch in self.batches:
                batch.inputs["input_ids"][:, _MASKED] = encoder.tokenizer.mask_token_id

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits[:, _MASKED if self.masks else slice(None)].argmax(-1)

    def read_outputs(self, outputs: list[Tensor]) -> list[list[object]]:
        """As text where there is a tokenizer, for a trimmed vocabulary has other ids."""
        ids = [output.tolist() for output in outputs]
        return ids if self.tokenizer is None else list(map(self.tokenizer.convert_ids_to_tokens, ids))

    def agreement(self, before: Sequence[list[object]], after: Sequence[list[object]]) -> list[Metric]:
        everything = [(len(old), len(old)) for old in before]
        same = [(sum(map(operator.eq, old, new)), len(old)) for old, new in zip(before, after, strict=True)]
        examples = f"{len(before):,} texts, {sum(map(len, before)):,} tokens"
        return [as_agreement(ratio_score("same token", everything, same, examples))]
