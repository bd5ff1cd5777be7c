"""One set of examples, with the unpruned model's predictions on it."""

import dataclasses
from typing import Self

from torch import nn

from ..calibration.batches import Sampling, vocabulary_key
from ..data.encoding import Encoder
from ..data.naming import name_data
from ..data.processors import needs_media
from ..data.sources import TextSource
from ..runtime.lora import without_adapters
from ..support.cache import Cache
from ..support.errors import PruningError
from .examples import Examples, read_labelled, read_unlabelled
from .results import Metric
from .scorers import Outputs, Scorer, scorer_class
from .settings import Evaluation

_WHOLE_CONTEXT = 2**31


class Paired:
    """It does not keep the model."""

    def __init__(self, name: str, data: object, kind: type[Scorer], examples: Examples, settings: Evaluation) -> None:
        self.name, self._kind, self._examples, self._settings = name, kind, examples, settings
        source = name_data(data)[0] if isinstance(data, TextSource) else {}
        self._hub_id = source["name"] if source.get("hub") else None

    @classmethod
    def labelled(cls, model: nn.Module, processor: object, settings: Evaluation) -> Self:
        inner, data = without_adapters(model), settings.labelled
        kind = scorer_class(inner, has_labels=True)
        if not kind.label_columns:
            raise PruningError(
                f"A {type(inner).__name__} has no score against labels here. For its agreement with the unpruned "
                "model, pass the data as unlabelled= (--unlabelled)."
            )
        examples = read_labelled(inner, data, kind.label_columns, kind.labels_are_lists, settings.local_data)
        return cls(settings.labelled_name, data, kind, examples, settings)._encoded(model, processor)

    @classmethod
    def unlabelled(cls, model: nn.Module, processor: object, settings: Evaluation) -> Self:
        inner, data, name = without_adapters(model), settings.unlabelled, settings.unlabelled_name
        kind = scorer_class(inner, has_labels=False)
        count = settings.unlabelled_samples or kind.default_count
        sampling = Sampling(count, settings.length, settings.batch_size, settings.seed)
        examples = read_unlabelled(inner, data, processor, sampling, settings.local_data)
        if examples.batches and kind.needs_rows(inner):
            kind = Outputs
        if settings.labelled is not None and name == settings.labelled_name:
            name += ", unlabelled"
        return cls(name, data, kind, examples, settings)._encoded(model, processor)

    def _encoded(self, model: nn.Module, processor: object) -> Self:
        self.scorer, self._vocabulary = self._new_scorer(model, processor), vocabulary_key(without_adapters(model))
        return self

    def _new_scorer(self, model: nn.Module, processor: object) -> Scorer:
        encoder = Encoder(model, processor, _WHOLE_CONTEXT if self._examples.labels else self._settings.length)
        if self._examples.items and not needs_media(encoder.model):  # RoBERTa's config counts two positions too many
            encoder.length = min(encoder.length, encoder.tokenizer.model_max_length)
        return self._kind(encoder, self._examples, self._settings.batch_size)

    @property
    def holds_token_ids(self) -> bool:
        """Whether the data was given as token ids, which only one vocabulary can read."""
        rows = [*(batch.inputs for batch in self._examples.batches), *(item.row for item in self._examples.items)]
        return any(isinstance(row, dict) and "input_ids" in row for row in rows)

    def run_unpruned(self, model: nn.Module, key: str, cache: Cache) -> None:
        self.before = self.scorer.predict(model, key, cache)
        if self._examples.labels:
            self.scorer.check_labels(self.before)

    def scorer_for(self, model: nn.Module) -> Scorer:
        """A model with a trimmed vocabulary reads the same examples through its own tokenizer."""
        if vocabulary_key(without_adapters(model)) == self._vocabulary:
            return self.scorer
        if self.holds_token_ids:
            raise PruningError("The two models have different vocabularies, so they need text, and not token ids.")
        return self._new_scorer(model, None)

    def metrics(self, after: list[object]) -> list[Metric]:
        scores = self.scorer.scores(self.before, after) if self._examples.labels else []
        metrics = [*scores, *self.scorer.agreement(self.before, after)]
        return [dataclasses.replace(metric, dataset=self.name, hub_id=self._hub_id) for metric in metrics]

    def confusion(self, after: list[object]) -> dict[str, list]:
        return self.scorer.confusion(self.before, after) if self._examples.labels else {}
