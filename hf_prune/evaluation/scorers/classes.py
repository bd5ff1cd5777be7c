"""Classifiers: the same class, and accuracy, F1 and confusion matrices."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from ...calibration.batches import Batch
from ...data.columns import LABEL_COLUMNS
from ...data.encoding import Encoder
from ...data.labels import class_names, class_numbers
from ...data.media import Medium
from ...support.errors import PruningError
from ..confusion import confusion_matrix, most_harmed_classes
from ..examples import Examples
from ..intervals import Interval, jackknife, share_change
from ..results import Metric
from .base import Scorer
from .figures import score, share_the_same

if TYPE_CHECKING:
    import evaluate

NAMES = ("accuracy", "macro F1", "macro precision", "macro recall")
#: A larger confusion matrix would take megabytes, and is kept only as it is drawn.
_MOST_STORED_CLASSES = 100
_IMAGES_AT_ONCE = 32


def class_scores(references: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """Macro means run over the classes that are true or predicted at least once."""
    classes = int(max(references.max(), predictions.max())) + 1
    right, true, predicted = (
        np.bincount(values, minlength=classes)
        for values in (references[references == predictions], references, predictions)
    )
    seen = true + predicted > 0
    ratios = (2 * right / (true + predicted).clip(1), right / predicted.clip(1), right / true.clip(1))
    figures = (right.sum() / len(references), *(ratio[seen].mean() for ratio in ratios))
    return dict(zip(NAMES, map(float, figures), strict=True))


def classification_metric() -> "evaluate.Metric":
    """An `evaluate` metric for those scores and the confusion matrix, which downloads nothing."""
    import datasets
    import evaluate

    class Classification(evaluate.Metric):
        def _info(self) -> evaluate.MetricInfo:
            features = datasets.Features({name: datasets.Value("int64") for name in ("predictions", "references")})
            return evaluate.MetricInfo("Scores of a classifier.", "", features, inputs_description="")

        def _compute(self, predictions: list[int], references: list[int], classes: int | None = None) -> object:
            true, predicted = np.array(references[:]), np.array(predictions[:])
            matrix = confusion_matrix(true, predicted, classes or int(max(true.max(), predicted.max())) + 1)
            return {**class_scores(true, predicted), "confusion_matrix": matrix.tolist()}

    return Classification(keep_in_memory=True)


class Classes(Scorer[Tensor]):
    """A prediction is the score of each class."""

    label_columns = LABEL_COLUMNS

    def __init__(self, encoder: Encoder, examples: Examples, batch_size: int | None) -> None:
        config = getattr(encoder.model, "config", None)
        self.names: dict[int, str] = getattr(config, "id2label", None) or {}
        self.is_multi_label = getattr(config, "problem_type", None) == "multi_label_classification"
        labels = examples.labels
        are_numbers = examples.batches and labels and not isinstance(labels[0], str)  # as the model takes them
        self.true = np.array(class_numbers(labels, {} if are_numbers else _spellings(config), examples.declared))
        super().__init__(encoder, examples, batch_size or (_IMAGES_AT_ONCE if Medium.IMAGE in encoder.media else None))

    def run(self, model: nn.Module, batch: Batch) -> Tensor:
        output = batch.run(model)
        logits = output if isinstance(output, Tensor) else output.get("logits")
        self._check_scores(logits)
        return logits.float()

    def read_outputs(self, outputs: list[Tensor]) -> list[Tensor]:
        self._check_scores(outputs[0][None])  # they may come from the cache
        return outputs

    def _check_scores(self, logits: Tensor | None) -> None:
        highest = int(self.true.max(initial=1))
        if logits is None or logits.ndim != 2 or logits.shape[1] <= highest:
            raise PruningError(f"The model must give each example a score for each class, up to {highest}.")

    def agreement(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Metric]:
        if self.is_multi_label:
            is_same = [torch.equal(old > 0, new > 0) for old, new in zip(before, after, strict=True)]
            return [share_the_same("same classes", is_same, f"{len(before):,}")]
        return [share_the_same("same class", list(_chosen(before) == _chosen(after)), f"{len(before):,}")]

    def scores(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Metric]:
        true, old, new = self.true, _chosen(before), _chosen(after)

        def interval(name: str) -> Interval | None:
            def change(kept: np.ndarray) -> float:
                return class_scores(true[kept], new[kept])[name] - class_scores(true[kept], old[kept])[name]

            return share_change(old == true, new == true) if name == "accuracy" else jackknife(change, len(true), 50)

        module = classification_metric()
        first, second = (module.compute(predictions=classes, references=true) for classes in (old, new))
        metrics = [score(name, first[name], second[name], interval(name), f"{len(true):,}") for name in NAMES]
        return [dataclasses.replace(metric, kind="classification") for metric in metrics]

    def confusion(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> dict[str, list]:
        count = len(before[0])
        old, new = (confusion_matrix(self.true, _chosen(scores), count).tolist() for scores in (before, after))
        labels = [str(self.names.get(number, number)) for number in range(count)]
        if all(label.startswith("LABEL_") for label in labels):  # the model has no names, and the data may
            has_names = len(self.examples.declared) == count
            labels = list(self.examples.declared) if has_names else [label.removeprefix("LABEL_") for label in labels]
        confusion = {"labels": labels, "before": old, "after": new}
        return confusion if count <= _MOST_STORED_CLASSES else most_harmed_classes(confusion)


def _spellings(config: object) -> dict[str, int]:
    """The model's classes by name. A folder may have an underscore for a space, or the first of ImageNet's synonyms."""
    names = class_names(config)
    others: dict[str, set[int]] = {}
    for name, number in names.items():
        for spelling in (name, name.partition(",")[0]):
            for variant in (spelling, spelling.replace(" ", "_")):
                others.setdefault(variant, set()).add(number)
    return names | {name: min(found) for name, found in others.items() if len(found) == 1 and name not in names}


def _chosen(scores: Sequence[Tensor]) -> np.ndarray:
    return torch.stack(list(scores)).argmax(-1).numpy()
