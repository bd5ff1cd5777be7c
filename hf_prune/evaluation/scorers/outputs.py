"""Any other model: the cosine of its outputs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...calibration.batches import Batch, takes_decoder_inputs
from ...data.encoding import Encoder
from ...support.errors import PruningError
from ..examples import Examples
from ..results import Metric
from .base import Scorer
from .figures import mean_agreement

#: Of a larger output, such as a map of segments, so many values are compared, at fixed random places.
_MOST_VALUES = 16_384


class Outputs(Scorer[Tensor]):
    """It compares the first output, or the embeddings of a model with two towers."""

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        super().__init__(encoder, examples, batch_size)
        if takes_decoder_inputs(encoder.model):
            start = getattr(encoder.model.config, "decoder_start_token_id", None) or 0
            for batch in self.batches:
                batch.inputs.setdefault("decoder_input_ids", torch.full((len(batch.indices), 1), start))

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        output = batch.run(model)
        if isinstance(output, Mapping) and (embeds := [output[name] for name in output if name.endswith("_embeds")]):
            output = torch.cat([part.flatten(1) for part in embeds], 1)
        values = _first_tensor(output)
        if values is None or len(values) != len(batch.indices):
            raise PruningError(f"This {type(model).__name__} gives no tensor with a row for each example to compare.")
        values = values.reshape(len(values), -1).float()
        if values.shape[1] > _MOST_VALUES:
            values = values[
                :, torch.randint(values.shape[1], (_MOST_VALUES,), generator=torch.Generator().manual_seed(0))
            ]
        return values.nan_to_num(torch.nan, 0, 0)  # some models mask an output with an infinity

    def read_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs

    def agreement(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Metric]:
        cosines = [
            min(float(torch.cosine_similarity(old, new, 0)), 1) if old.shape == new.shape else 0
            for old, new in zip(before, after, strict=True)
        ]
        return [mean_agreement("output cosine", cosines, f"{len(before):,}")]


def _first_tensor(output: object) -> Tensor | None:
    """The first of floats that is no single number, such as a loss, at any depth."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() and output.ndim else None
    parts = output.values() if isinstance(output, Mapping) else output if isinstance(output, list | tuple) else ()
    return next((found for part in parts if (found := _first_tensor(part)) is not None), None)
