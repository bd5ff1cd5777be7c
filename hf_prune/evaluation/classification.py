"""Accuracy, F1 and confusion matrices of a classifier."""

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..calibration.batches import Batch
from ..runtime.running import measuring
from ..support.cache import Cache
from ..support.errors import PruningError
from .intervals import Interval, jackknife, share_change
from .labelled import Labelled
from .results import Metric

if TYPE_CHECKING:
    import evaluate

NAMES = ("accuracy", "macro F1", "macro precision", "macro recall")


def confusion_matrix(references: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(references * classes + predictions, minlength=classes**2).reshape(classes, classes)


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


def predict(model: nn.Module, key: str, data: Labelled, cache: Cache) -> tuple[np.ndarray, int]:
    """The class that the model gives each example, and how many it knows."""

    def run(batch: Batch, labels: Tensor) -> dict[str, Tensor]:
        with torch.no_grad(), measuring(model):
            output = batch.run(model)
        logits = output if isinstance(output, Tensor) else output.get("logits")
        if logits is None or logits.ndim != 2 or logits.shape[1] <= max(int(labels.max()), 1) or logits.isnan().any():
            raise PruningError(f"The model must give each example a score for each class, up to {int(labels.max())}.")
        return {"classes": logits.argmax(-1), "count": torch.tensor(logits.shape[1])}

    entries = [
        {k: v.clone() for k, v in cache.tensors(("classes", key, b.inputs, y), functools.partial(run, b, y)).items()}
        for b, y in data
    ]
    return torch.cat([entry["classes"] for entry in entries]).numpy(), int(entries[0]["count"])


def compare_classes(
    data: Labelled, before: np.ndarray, after: np.ndarray, names: list[str], dataset: str
) -> tuple[list[Metric], dict[str, list[Any]]]:
    """The metrics, and the confusion matrices."""
    true, module = torch.cat([labels for _, labels in data]).numpy(), classification_metric()
    old, new = (module.compute(predictions=p, references=true, classes=len(names)) for p in (before, after))

    def interval(name: str) -> Interval | None:
        def change(kept: np.ndarray) -> float:
            return class_scores(true[kept], after[kept])[name] - class_scores(true[kept], before[kept])[name]

        return share_change(before == true, after == true) if name == "accuracy" else jackknife(change, len(true), 50)

    metric = functools.partial(Metric, dataset=dataset, examples=f"{len(true):,}", kind="classification")
    metrics = [metric(name=n, before=old[n], after=new[n], interval=interval(n), higher_is_better=True) for n in NAMES]
    return metrics, {"labels": names, "before": old["confusion_matrix"], "after": new["confusion_matrix"]}
