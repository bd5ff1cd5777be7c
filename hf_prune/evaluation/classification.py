"""Accuracy, F1 and confusion matrices of a classifier."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..cache import Cache
from ..calibration.batches import Batch, context_length, resolve_tokenizer
from ..errors import PruningError, suggest
from ..runtime.running import measuring
from .intervals import jackknife, share_change
from .results import Metric

#: Model inputs, and the true class of each example.
Labelled = list[tuple[Batch, Tensor]]
NAMES = ("accuracy", "macro F1", "macro precision", "macro recall")
_BATCH_SIZE = 32
_MAX_EXAMPLES = 200_000
_LABELS = ("labels", "label")
_PAIRS = (
    *(("text", "text_pair"), ("question", "sentence"), ("question", "passage"), ("premise", "hypothesis")),
    *(("sentence1", "sentence2"), ("question1", "question2")),
)
_TEXTS, _IMAGES = ("text", "sentence"), ("image", "img")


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


def classification_metric() -> Any:
    """An `evaluate` metric for those scores and the confusion matrix, which downloads nothing."""
    import datasets
    import evaluate

    class Classification(evaluate.Metric):
        def _info(self) -> Any:
            features = datasets.Features({name: datasets.Value("int64") for name in ("predictions", "references")})
            return evaluate.MetricInfo("Scores of a classifier.", "", features, inputs_description="")

        def _compute(self, predictions: Any, references: Any, classes: int | None = None) -> dict[str, Any]:
            true, predicted = np.array(references[:]), np.array(predictions[:])
            matrix = confusion_matrix(true, predicted, classes or int(max(true.max(), predicted.max())) + 1)
            return {**class_scores(true, predicted), "confusion_matrix": matrix.tolist()}

    return Classification(keep_in_memory=True)


def read_labelled(model: Any, data: Any, processor: Any, batch_size: int | None) -> Labelled:
    """Read batches of model inputs with labels, or rows of a text or image and a label."""
    items = iter([data] if isinstance(data, Mapping) else data)
    first = list(itertools.islice(items, 1))
    if not first or not isinstance(first[0], Mapping):
        raise PruningError("Labelled data must be rows or batches that are dicts, and hold at least one.")
    label, items = _column(first[0], _LABELS, "label"), itertools.chain(first, items)
    if np.ndim(first[0][label]) == 0:
        all_rows = items
        groups = iter(lambda: list(itertools.islice(all_rows, batch_size or _BATCH_SIZE)), [])
        items = ({**_encode(model, rows, label, processor), label: [row[label] for row in rows]} for rows in groups)
    batches, count = [], 0
    for item in items:
        labels = _class_numbers(model, item[label])
        inputs = {key: torch.as_tensor(value) for key, value in item.items() if key != label}
        batches.append((Batch(inputs, list(range(count, count + len(labels)))), labels))
        if (count := count + len(labels)) > _MAX_EXAMPLES:
            raise PruningError(f"Evaluation takes at most {_MAX_EXAMPLES:,} labelled examples. Pass a sample of them.")
    return batches


def _column(row: Mapping[str, Any], usual: Iterable[str], what: str) -> str:
    by_name = {str(column).strip().lower(): column for column in row}
    for name in usual:
        if name in by_name:
            return by_name[name]
    raise PruningError(f"The labelled data has the columns {list(row)}. Call the {what} one of {list(usual)}.")


def _encode(model: Any, rows: list[Mapping[str, Any]], label: str, processor: Any) -> Mapping[str, Any]:
    import transformers

    if "input_ids" in rows[0]:
        ids = [
            {key: row[key] for key in ("input_ids", "token_type_ids", "attention_mask") if key in row} for row in rows
        ]
        return _padding_tokenizer(model, processor).pad(ids, return_tensors="pt")
    if (main := getattr(model, "main_input_name", "")) in rows[0]:
        return {main: torch.stack([torch.as_tensor(row[main]) for row in rows])}
    others = [column for column in rows[0] if column != label]
    by_name = {str(column).strip().lower(): column for column in others}
    pair = next(([by_name[name] for name in pair] for pair in _PAIRS if set(pair) <= by_name.keys()), None)
    if main == "input_ids" and pair:
        return _tokenize(model, processor, rows, pair)
    column = others[0] if len(others) == 1 else _column(rows[0], _TEXTS if main == "input_ids" else _IMAGES, "input")
    if main == "input_ids":
        return _tokenize(model, processor, rows, [column])
    values = [row[column] for row in rows]
    if not isinstance(processor, transformers.BaseImageProcessor) or not all(hasattr(v, "convert") for v in values):
        raise PruningError(f"This model needs images in the column {column!r}, and its image processor as tokenizer=.")
    mode = "L" if getattr(model.config, "num_channels", 3) == 1 else "RGB"
    return processor([image.convert(mode) for image in values], return_tensors="pt")


def _padding_tokenizer(model: Any, processor: Any) -> Any:
    tokenizer = resolve_tokenizer(model, processor)
    if tokenizer.pad_token is None:
        raise PruningError("Rows are batched, and the tokenizer has no pad token. Give it the one that the model uses.")
    return tokenizer


def _tokenize(model: Any, processor: Any, rows: list[Mapping[str, Any]], columns: list[str]) -> Mapping[str, Any]:
    for column in columns:
        if not all(isinstance(row[column], str) for row in rows):
            raise PruningError(f"The column {column!r} must hold text in every row, for this model.")
    tokenizer = _padding_tokenizer(model, processor)
    texts = ([row[column].replace("\r\n", "\n") for row in rows] for column in columns)
    length = min(context_length(model), tokenizer.model_max_length)
    return tokenizer(*texts, padding=True, truncation=True, max_length=length, return_tensors="pt")


def _class_numbers(model: Any, labels: Any) -> Tensor:
    names = getattr(getattr(model, "config", None), "label2id", None) or {}
    numbers = []
    for label in labels.tolist() if hasattr(labels, "tolist") else labels:
        number = label.item() if hasattr(label, "item") else label
        if isinstance(number, str):
            number = names.get(number, int(number) if number.strip().isdecimal() else None)
        if not isinstance(number, int | float) or not 0 <= number < 2**31 or number % 1:
            raise PruningError(
                f"The label {label!r:.80} is not a class number or one of {list(names)!s:.200}.{suggest(label, names)}"
            )
        numbers.append(int(number))
    return torch.tensor(numbers)


def predict(model: Any, key: str, data: Labelled, cache: Cache) -> tuple[np.ndarray, int]:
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
    data: Labelled, before: np.ndarray, after: np.ndarray, names: list[str], **description: Any
) -> tuple[list[Metric], dict[str, list[Any]]]:
    """The metrics, and the confusion matrices."""
    true, module = torch.cat([labels for _, labels in data]).numpy(), classification_metric()
    old, new = (module.compute(predictions=p, references=true, classes=len(names)) for p in (before, after))

    def metrics() -> Iterator[Metric]:
        for name in NAMES:

            def change(kept: np.ndarray, name: str = name) -> float:
                return class_scores(true[kept], after[kept])[name] - class_scores(true[kept], before[kept])[name]

            span = (
                share_change(before == true, after == true) if name == "accuracy" else jackknife(change, len(true), 50)
            )
            yield Metric(
                name=name, before=old[name], after=new[name], interval=span, higher_is_better=True, **description
            )

    return list(metrics()), {"labels": names, "before": old["confusion_matrix"], "after": new["confusion_matrix"]}
