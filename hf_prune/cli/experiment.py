"""Carrying out one run of a recipe: prune a pretrained model, or train one with its controls."""

import copy
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ..api import apply_pruning
from ..checkpoint.companions import companions_of, save_companions
from ..checkpoint.pretrained import load_model, load_processor
from ..config import Request
from ..engine.preparing import requested_targets
from ..evaluation import Baseline, Evaluation, Sweep, sweep
from ..hub import write_card
from ..methods import IMPConfig
from ..record.history import new_record, read_record
from ..report import pruning_report
from ..support.errors import PruningError
from ..training import PruningCallback, control_ticket
from ..workflow.one_shot import Workflow
from .recipe import Experiment
from .recipe_data import Splits
from .recipe_sections import Grid

#: How many training examples a one-shot method calibrates on.
_EXAMPLES = 2048
_TEST_BATCH_SIZE = 256
_DEFAULTS = {
    "save_strategy": "no",
    "report_to": "none",
    "remove_unused_columns": False,
    "dataloader_pin_memory": False,
    "per_device_eval_batch_size": _TEST_BATCH_SIZE,
}


def _accuracy(prediction: "transformers.EvalPrediction") -> dict[str, float]:
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def _build_model(description: str | Mapping[str, object], classes: int) -> PreTrainedModel:
    """A pretrained text classifier by name, or a fresh image classifier from its config."""
    if isinstance(description, str):
        return load_model(description, transformers.AutoModelForSequenceClassification, num_labels=classes)
    try:
        config = transformers.AutoConfig.for_model(**{"num_labels": classes, **description})
        return transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise PruningError(f"Cannot build the model {description!r}: {error!s:.300}") from error


def check_targets(experiment: Experiment, splits: Splits) -> None:
    """Refuse a misspelt module now, and not after the runs before this one have trained."""
    if experiment.pruning:
        requested_targets(_build_model(experiment.model, splits.classes), Request.of(experiment.pruning))


def _train(
    experiment: Experiment, splits: Splits, seed: int, model: PreTrainedModel, folder: Path, **changes: object
) -> "transformers.Trainer":
    try:
        args = transformers.TrainingArguments(str(folder), seed=seed, **{**_DEFAULTS, **experiment.training, **changes})
    except (TypeError, ValueError) as error:
        raise PruningError(f"The recipe's training settings are wrong: {error}") from error
    if args.eval_strategy != "no" and not len(splits.validation):
        raise PruningError("Evaluation during training needs data.validation_size: the test split is only for the end.")
    adam = (torch.optim.Adam, {"lr": args.learning_rate, "fused": True})
    trainer = transformers.Trainer(
        model,
        args,
        data_collator=splits.collate,
        train_dataset=splits.train,
        eval_dataset=splits.validation if len(splits.validation) else None,
        compute_metrics=_accuracy,
        callbacks=[PruningCallback()] if read_record(model) else [],
        optimizer_cls_and_kwargs=adam if experiment.coupled_decay else None,
    )
    trainer.train()
    return trainer


def _result(
    trainer: "transformers.Trainer", splits: Splits, curve: list[dict[str, float]], start: float
) -> dict[str, object]:
    seconds, report = time.perf_counter() - start, pruning_report(trainer.model)
    validation = trainer.predict(splits.validation).metrics["test_accuracy"] if len(splits.validation) else None
    return {
        "accuracy": trainer.predict(splits.test).metrics["test_accuracy"],
        "validation_accuracy": validation,
        "seconds": seconds,
        "report": report.to_dict(),
        "gate_histogram": new_record(trainer.model).gate_histogram or None,
        "curve": [entry for entry in curve if "loss" in entry],
    }


def _evaluation(experiment: Experiment, splits: Splits) -> Evaluation:
    data = experiment.data
    title = data.title or f"{data.name or 'local'} {data.test_split}{', local copy' if data.name and data.path else ''}"
    labelled = splits.batches(splits.test, _TEST_BATCH_SIZE)
    return dataclasses.replace(experiment.evaluation, labelled=labelled, labelled_name=title)


def _run_sweep(
    grid: Grid,
    model: PreTrainedModel | Callable[[], PreTrainedModel],
    evaluation: Evaluation,
    calibration: object,
    processor: object,
    folder: Path,
) -> Sweep:
    result = sweep(model, evaluation=evaluation, calibration=calibration, tokenizer=processor, **vars(grid))
    result.save(folder)
    print(result, flush=True)
    return result


def run_pretrained(
    experiment: Experiment, folder: Path, name: str, load: Callable[[str], PreTrainedModel]
) -> dict[str, object]:
    """Prune once, or sweep. Runs share their calibration through the cache."""
    assert isinstance(experiment.model, str)
    calibration, evaluation = experiment.calibration, experiment.evaluation
    if grid := experiment.sweep:
        model, processor = functools.partial(load, experiment.model), load_processor(experiment.model)
        return {"sweep": _run_sweep(grid, model, evaluation, calibration, processor, folder).verdict()}
    workflow = Workflow(load(experiment.model), experiment.pruning, evaluation.cache)
    results = workflow.run(calibration, experiment.heal, evaluation, cache_statistics=True)
    assert results is not None
    print(results, flush=True)
    workflow.save(folder, results, name)
    return {"report": pruning_report(workflow.model).to_dict(), "results": results.to_dict()}


def run_training(
    experiment: Experiment, splits: Splits, folder: Path, seed: int, name: str, dense: dict[int, PreTrainedModel]
) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield the run's result, and then each control's under its name. The model is saved in `folder`.

    `dense` has, by seed, the model of the last run without pruning, for a card to compare with.
    """
    transformers.set_seed(seed)
    model, examples = _build_model(experiment.model, splits.classes), splits.batches(splits.train, _EXAMPLES, _EXAMPLES)
    unpruned = dense.get(seed)
    if unpruned is None and experiment.pruning and type(model).__name__ in (model.config.architectures or ()):
        unpruned = copy.deepcopy(model)  # it came with a trained head
    start = time.perf_counter()
    if experiment.pruning:
        apply_pruning(model, experiment.pruning, calibration=examples)
    train = functools.partial(_train, experiment, splits, seed)
    trainer = train(model, folder)
    curve, steps = trainer.state.log_history, trainer.state.max_steps
    if experiment.finetune is not None:
        trainer = train(model, folder, **experiment.finetune)
    model.save_pretrained(folder)
    save_companions(companions_of(model, with_processor=False), splits.processor, folder)
    yield None, _result(trainer, splits, curve, start)

    if grid := experiment.sweep:
        _run_sweep(grid, model, _evaluation(experiment, splits), examples, None, folder / "sweep")
    if not experiment.pruning:
        dense[seed] = model
        return
    baseline = None if unpruned is None else Baseline(unpruned.to(model.device), _evaluation(experiment, splits))
    write_card(model, folder, baseline.compare(model, unpruned) if baseline else None, name)

    if isinstance(experiment.pruning, IMPConfig):  # a control gets what one round got
        steps //= (experiment.pruning.rounds or 0) + 1
    for control in experiment.controls:
        rival, start = control_ticket(model, control, seed + 1_000), time.perf_counter()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # its checkpoints must not replace the run's
            trainer = train(rival, Path(scratch), max_steps=steps)
            result = _result(trainer, splits, trainer.state.log_history, start)
        yield control, result
