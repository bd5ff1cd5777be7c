"""Carrying out a run of a recipe that does not train: prune a pretrained model once, or sweep it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..api import apply_pruning
from ..checkpoint.companions import companions_of, save_companions
from ..checkpoint.pretrained import load_processor
from ..engine.sharing import calibrate_for_all
from ..evaluation import Baseline, Sweep, sweep
from ..report import pruning_report
from ..training import Teacher, heal
from ..training.healing import check_in_memory
from .prune import save_with_card
from .recipe import Experiment


def run_sweep(experiment: Any, model: Any, evaluation: Any, calibration: Any, processor: Any, folder: Path) -> Sweep:
    grid = experiment.sweep
    result = sweep(model, grid.methods, grid.sparsities, evaluation, calibration, processor, grid.budget)
    result.save(folder)
    print(result, flush=True)
    return result


def run_pretrained(experiment: Experiment, folder: Path, name: str, loader: Callable[[str], Any]) -> dict[str, Any]:
    """Runs share their calibration through the cache."""
    assert isinstance(experiment.model, str)
    load, processor = functools.partial(loader, experiment.model), load_processor(experiment.model)
    if experiment.sweep:
        result = run_sweep(experiment, load, experiment.evaluation, experiment.calibration, processor, folder)
        return {"sweep": result.verdict()}
    assert experiment.pruning is not None
    model = load()
    if experiment.heal:
        check_in_memory(model)
    companions = companions_of(model, with_processor=True)
    statistics = calibrate_for_all(model, [experiment.pruning], experiment.calibration, processor)
    baseline, healing = Baseline(model, experiment.evaluation, processor), experiment.heal
    teacher = healing and Teacher(model, healing.data, healing.config, processor, experiment.evaluation.cache)
    apply_pruning(model, experiment.pruning, statistics(baseline.cache))
    results = baseline.compare(heal(model, teacher) if teacher else model)
    print(results, flush=True)
    experiment.pruning.save_pretrained(folder)
    save_companions(companions, processor, folder)
    save_with_card(model, results, folder, name)
    return {"report": pruning_report(model).to_dict(), "results": results.to_dict()}
