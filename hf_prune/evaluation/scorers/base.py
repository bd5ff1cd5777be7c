"""What every kind of model's scorer does."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from ...calibration.batches import Batch, Inputs, make_batches
from ...data.encoding import Encoder
from ...runtime.running import measuring
from ...support.cache import Cache
from ...support.errors import PruningError
from ..examples import Example, Examples, encode
from ..results import Metric

Prediction = TypeVar("Prediction")


class Scorer(ABC, Generic[Prediction]):
    """Examples, encoded for one model, and what to make of two models' predictions on them.

    A prediction is in the user's terms, such as a class or a text, so it does not depend on the tokenizer.
    """

    #: What the labels' column may be called. With none, this kind of model has no score against labels.
    label_columns: ClassVar[tuple[str, ...]] = ()
    #: Whether the label of one example may be a list.
    labels_are_lists: ClassVar[bool] = False
    #: How many unlabelled examples to draw.
    default_count: ClassVar[int] = 1000

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        """It keeps no model. An example may be several samples, and those of one shape make a batch, unpadded."""
        self.examples = examples
        self.batches = examples.batches or make_batches(encoder.model, self.encode(encoder, examples.items), batch_size)

    @classmethod
    def needs_rows(cls, model: nn.Module) -> bool:
        """Whether model inputs alone say too little, such as which tokens are a question's context."""
        return False

    def encode(self, encoder: Encoder, items: list[Example]) -> Iterator[Inputs]:
        return encode(encoder, items)

    @abstractmethod
    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        """What to keep of the model's outputs, with a row for each sample."""

    @abstractmethod
    def read_outputs(self, outputs: list[Tensor]) -> list[Prediction]:
        """From the rows that `run` gave, in the samples' order, to a prediction for each example."""

    @abstractmethod
    def agreement(self, before: Sequence[Prediction], after: Sequence[Prediction]) -> list[Metric]:
        """How close the pruned model stays to the unpruned one."""

    def scores(self, before: Sequence[Prediction], after: Sequence[Prediction]) -> list[Metric]:
        """How both do against the labels."""
        return []

    def confusion(self, before: Sequence[Prediction], after: Sequence[Prediction]) -> dict[str, list]:
        """As `Results.confusion` holds it."""
        return {}

    def check_labels(self, unpruned: Sequence[Prediction]) -> None:
        """Refuse labels that the unpruned model's predictions show to mean something else."""
        return

    def predict(self, model: nn.Module, key: object, cache: Cache) -> list[Prediction]:
        """One pass of the model, whose `key` covers all that its outputs depend on. Each batch is cached."""

        def run(batch: Batch) -> dict[str, Tensor]:
            outputs = self.run(model, batch)
            if outputs.isnan().any():
                raise PruningError(f"This {type(model).__name__} gives outputs that are not numbers (NaN).")
            return {"outputs": outputs.contiguous()}

        outputs: dict[int, Tensor] = {}
        with torch.no_grad(), measuring(model):
            for batch in self.batches:
                entry = cache.tensors((type(self).__name__, key, batch.inputs), functools.partial(run, batch))
                outputs.update(zip(batch.indices, entry["outputs"].clone(), strict=True))
        return self.read_outputs([outputs[index] for index in range(len(outputs))])

    def timed_batch(self) -> Batch:
        """The batch that holds the sample of middle size."""
        ordered = sorted(self.batches, key=lambda batch: next(iter(batch.inputs.values()))[0].numel())
        by_sample = [batch for batch in ordered for _ in batch.indices]
        return by_sample[len(by_sample) // 2]
