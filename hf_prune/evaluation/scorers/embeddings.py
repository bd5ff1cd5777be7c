"""Embedders and vision backbones: the same nearest neighbours, and correlation with people's scores of pairs."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...calibration.batches import Batch, Inputs
from ...data.encoding import Encoder
from ...data.pairs import paired_texts
from ...support.errors import PruningError
from ...support.sentence import embedding
from ..examples import Example, Examples
from ..results import Metric
from .base import Scorer
from .cells import as_scores
from .figures import mean_agreement, rank_correlation
from .scores import SCORE_COLUMNS

NEIGHBOURS = 10
#: In a smaller pool, chance alone would share over half of the neighbours.
_SMALLEST_POOL = 2 * NEIGHBOURS + 1
#: Labelled pairs may hold more distinct texts than can be compared each with each.
_LARGEST_POOL_OF_PAIRS = 10_000
_QUERIES_AT_ONCE = 256


def nearest_neighbours(vectors: Tensor) -> Tensor:
    """For each vector of unit length, the positions of the others that are nearest by cosine."""
    found = []
    for start in range(0, len(vectors), _QUERIES_AT_ONCE):
        cosines = vectors[start : start + _QUERIES_AT_ONCE] @ vectors.T
        cosines.diagonal(start).fill_(-torch.inf)
        found.append(cosines.topk(NEIGHBOURS).indices)
    return torch.cat(found)


class Embeddings(Scorer[Tensor]):
    """A prediction is a vector of unit length. Labelled pairs are split up, and each distinct text is embedded once."""

    label_columns = SCORE_COLUMNS

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        if examples.labels and (examples.batches or not all(paired_texts(item.row) for item in examples.items)):
            raise PruningError(
                "An embedder's labelled data must be rows of 'sentence1', 'sentence2' and 'score'. For its agreement "
                "with the unpruned model on other data, pass that as unlabelled= (--unlabelled)."
            )
        self.has_modules = encoder.embedder is not None
        self.true = as_scores(examples.labels)
        #: For each labelled pair, the positions of its texts among the samples.
        self.pairs: list[list[int]] = []
        super().__init__(encoder, examples, batch_size)

    def encode(self, encoder: Encoder, items: list[Example]) -> Iterator[Inputs]:
        if len(self.true):
            positions: dict[str, int] = {}
            for number, item in enumerate(items, 1):
                texts = [text.strip() for text in paired_texts(item.row)[:2]]
                if not all(texts):
                    raise PruningError(f"Example {number} has a score, and one of its two texts is empty.")
                self.pairs.append([positions.setdefault(text, len(positions)) for text in texts])
            items = [Example(text, items[0].source) for text in positions]
        return super().encode(encoder, items)

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        pooled = embedding(model, batch.inputs)
        if self.has_modules != (pooled is not None):
            raise PruningError(
                "Only one of the two models has sentence-transformers' pooling, so their embeddings cannot be "
                "compared. Load both in the same way, such as with SentenceTransformer."
            )
        return nn.functional.normalize((_pooled(model, batch) if pooled is None else pooled).float(), dim=-1)

    def read_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        return outputs

    def agreement(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Metric]:
        old, new = torch.stack(list(before)), torch.stack(list(after))
        cosine = mean_agreement("mean cosine", (old * new).sum(-1).clamp(-1, 1).tolist(), f"{len(old):,}")
        if self.pairs:
            old, new = old[:_LARGEST_POOL_OF_PAIRS], new[:_LARGEST_POOL_OF_PAIRS]
        if len(old) < _SMALLEST_POOL:
            return [cosine]
        shared = (nearest_neighbours(old)[:, :, None] == nearest_neighbours(new)[:, None]).sum((1, 2))
        examples = f"{NEIGHBOURS} nearest in a pool of {len(old):,}"
        return [mean_agreement("neighbour overlap", (shared.double() / NEIGHBOURS).tolist(), examples), cosine]

    def scores(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Metric]:
        old, new = (np.array([float(vectors[a] @ vectors[b]) for a, b in self.pairs]) for vectors in (before, after))
        return [rank_correlation("Spearman correlation", self.true, old, new, f"{len(self.pairs):,} pairs")]


def _pooled(model: nn.Module, batch: Batch) -> Tensor:
    """For a model without sentence-transformers' modules. A text encoder's own pooler is not trained to embed."""
    output = batch.run(model)
    names = ["text_embeds", "image_embeds", "audio_embeds"]
    if "input_ids" not in batch.inputs or "last_hidden_state" not in output:
        names.append("pooler_output")
    for name in names:
        if name in output:
            return output[name].flatten(1)
    hidden = output["last_hidden_state"].float()
    return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden.mean(1)  # no batch holds padding
