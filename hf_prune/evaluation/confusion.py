"""Confusion matrices, with a row for each true class."""

from collections.abc import Mapping

import numpy as np

#: As many as a plot can name.
_MOST_CLASSES = 20


def confusion_matrix(references: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(references * classes + predictions, minlength=classes**2).reshape(classes, classes)


def most_harmed_classes(confusion: Mapping[str, list]) -> dict[str, list]:
    """Of many classes, those that lost the most right answers, and the rest as one. It takes `Results.confusion`."""
    labels = confusion["labels"]
    if len(labels) <= _MOST_CLASSES:
        return dict(confusion)
    before, after = np.array(confusion["before"]), np.array(confusion["after"])
    by_harm = np.lexsort((-before.sum(1), after.diagonal() - before.diagonal()))
    shown = np.sort(by_harm[before.sum(1)[by_harm] > 0][: _MOST_CLASSES - 1])
    places = np.full(len(labels), len(shown))
    places[shown] = range(len(shown))
    merge = np.eye(len(shown) + 1, dtype=int)[places]
    return {
        "labels": [*(labels[number] for number in shown), f"{len(labels) - len(shown):,} others"],
        "before": (merge.T @ before @ merge).tolist(),
        "after": (merge.T @ after @ merge).tolist(),
    }
