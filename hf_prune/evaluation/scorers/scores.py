"""Models that give one score, such as rerankers: whether they put examples in the same order."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from ...calibration.batches import Batch
from ...data.columns import LABEL_COLUMNS
from ...data.encoding import Encoder
from ..examples import Examples
from ..results import Metric
from .base import Scorer
from .cells import as_scores
from .figures import as_agreement, rank_correlation

SCORE_COLUMNS = ("score", "similarity_score", "similarity", "relevance", *LABEL_COLUMNS)


class Scores(Scorer[float]):
    label_columns = SCORE_COLUMNS

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        self.true = as_scores(examples.labels)
        super().__init__(encoder, examples, batch_size)

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.run(model).logits.float().flatten()

    def read_outputs(self, outputs: list[Tensor]) -> list[float]:
        return list(map(float, outputs))

    def agreement(self, before: Sequence[float], after: Sequence[float]) -> list[Metric]:
        old, new = np.array(before), np.array(after)
        return [as_agreement(rank_correlation("rank correlation", old, old, new, f"{len(old):,}"))]

    def scores(self, before: Sequence[float], after: Sequence[float]) -> list[Metric]:
        old, new = np.array(before), np.array(after)
        return [rank_correlation("Spearman correlation", self.true, old, new, f"{len(old):,}")]
