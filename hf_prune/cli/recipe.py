"""Recipe files: reading them, overriding their values, and checking every run before the first begins."""

import copy
import dataclasses
import importlib.resources
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from ..config import PruningConfig
from ..config.amounts import AMOUNTS
from ..evaluation.sweep_grid import AMOUNT_LISTS
from ..support.checks import check_choice, check_integer, check_keys, check_number, check_type
from ..support.errors import PruningError, suggest
from .recipe_sections import build, calibration_for, mapping, read_evaluation, read_grid, read_healing
from .values import read_yaml

#: For each section, the keys of which it takes one.
_ALTERNATIVES = {"pruning": AMOUNTS, "sweep": tuple(AMOUNT_LISTS)}


@dataclass(kw_only=True)
class Data:
    """A classification data set. `path`, a folder with a file for each split, takes the place of the Hub's `name`."""

    name: str | None = None
    path: str | None = None
    #: What cards call it.
    title: str | None = None
    input: str
    label: str = "label"
    train_split: str = "train"
    test_split: str = "test"
    #: How many training examples to hold out, for the evaluations during training.
    validation_size: int = 0
    max_train_size: int | None = None
    flip: bool = False
    shift: int = 0


@dataclass(kw_only=True)
class Experiment:
    """One run of a recipe. `docs/recipes.md` describes the keys. A section is replaced by what it describes."""

    model: str | dict[str, Any]
    data: Any = None
    training: Any = None
    pruning: Any = None
    sweep: Any = None
    calibration: Any = None
    heal: Any = None
    evaluation: Any = None
    local_data: str | None = None
    #: Use Adam with its L2 penalty, in place of AdamW.
    coupled_decay: bool = False
    finetune: dict[str, Any] | None = None
    controls: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0])


def shipped_recipes() -> dict[str, Traversable]:
    files = sorted(importlib.resources.files("hf_prune.recipes").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".yaml"): file for file in files if file.name.endswith(".yaml")}


def _find(name: str) -> Traversable:
    """The file of this path, or else the recipe of this name."""
    if (file := Path(name).expanduser()).is_file():
        return file
    if name not in (shipped := shipped_recipes()):
        raise PruningError(f"{name!r} is not a file or one of the recipes {list(shipped)}.{suggest(name, shipped)}")
    return shipped[name]


def read_recipe(
    path: str, overrides: Iterable[tuple[str, object]], only: Iterable[str] = (), run_code: bool = False
) -> dict[str, Experiment]:
    """Return the recipe's runs by name. Each is the recipe with its own overrides, and then the given ones."""
    recipe = read_yaml(_find(path))
    if not isinstance(recipe, dict):
        raise PruningError(f"{path} must hold a mapping with keys such as model and pruning.")
    runs = {str(name): changes for name, changes in mapping("runs", recipe.pop("runs", {"run": {}})).items()}
    if not runs:
        raise PruningError(f"{path} has no runs.")
    for name in only:
        if name not in runs:
            raise PruningError(f"{path} has the runs {list(runs)}, not {name!r}.{suggest(name, runs)}")
    experiments = {}
    for name in only or runs:
        if not name.replace("_", "").replace("-", "").replace(".", "").isalnum():
            raise PruningError(f"A run's name becomes a folder, so {name!r} may hold only letters, digits and '._-'.")
        values = copy.deepcopy(recipe)
        for changes in (list(mapping(f"runs.{name}", runs[name] or {}).items()), list(overrides)):
            _drop_replaced_amounts(values, [key for key, value in changes if value is not None])
            for key, value in changes:
                _override(values, str(key), copy.deepcopy(value))
        experiments[name] = _experiment(values, run_code)
    return experiments


def _drop_replaced_amounts(values: dict[str, object], keys: list[str]) -> None:
    """An override such as `pruning.flops` takes the place of the recipe's own amount, of whichever kind."""
    for section, names in _ALTERNATIVES.items():
        if isinstance(old := values.get(section), dict) and any(f"{section}.{name}" in keys for name in names):
            values[section] = {key: value for key, value in old.items() if key not in names}


def _override(values: dict[str, object], key: str, value: object) -> None:
    """Set a dotted key. A section that a run has switched off stays off."""
    *sections, last = key.split(".")
    for section in sections:
        if values.setdefault(section, {}) is None:
            return
        values = mapping(section, values[section])
    values[last] = value


def _check_training(section: str, given: object) -> None:
    from transformers import TrainingArguments

    values = mapping(section, given)
    defaults = {entry.name: entry.default for entry in dataclasses.fields(TrainingArguments)}
    check_keys(section, values, defaults.keys() - {"output_dir", "seed"})
    for key, value in values.items():
        if type(defaults[key]) in (int, float):
            check_number(f"{section}.{key}", value)
        elif value is False and key.endswith("_strategy"):  # how YAML reads a bare `no`
            values[key] = "no"
        elif type(defaults[key]) is bool:
            check_type(f"{section}.{key}", value, bool)


def _experiment(values: dict[str, object], run_code: bool) -> Experiment:
    experiment = build(Experiment, "A recipe", values)
    pruning = None if experiment.pruning is None else mapping("pruning", experiment.pruning)
    if experiment.sweep is not None:
        experiment.sweep, experiment.pruning = read_grid(experiment.sweep, pruning or {}), None
    elif pruning is not None:
        experiment.pruning = PruningConfig.from_dict(pruning)
    experiment.evaluation = read_evaluation(experiment.evaluation or {}, experiment.local_data, run_code)
    if experiment.data is not None or experiment.training is not None:
        for key in ("calibration", "heal", "local_data"):
            if values.get(key) is not None:
                raise PruningError(f"A recipe that trains reads only its `data`, and has no use for {key!r}.")
        if experiment.evaluation.labelled is not None or experiment.evaluation.unlabelled is not None:
            raise PruningError(
                "A recipe that trains is measured on its `data`, and not on labelled or unlabelled data."
            )
        _check_training_run(experiment)
        return experiment
    for key in ("coupled_decay", "finetune", "controls", "seeds"):
        if key in values:
            raise PruningError(f"{key!r} needs the keys data and training.")
    if not isinstance(experiment.model, str) or not (experiment.pruning or experiment.sweep):
        raise PruningError("Without data and training, a recipe needs a pretrained model, and pruning or a sweep.")
    if experiment.heal is not None:
        if experiment.sweep:
            raise PruningError("A sweep does not heal. Give heal to a run that prunes once.")
        experiment.heal = read_healing(experiment.heal, experiment.calibration, experiment.local_data)
    configs = experiment.sweep.methods.values() if experiment.sweep else [experiment.pruning]
    experiment.calibration = calibration_for(configs, experiment.calibration, experiment.local_data)
    return experiment


def _check_training_run(experiment: Experiment) -> None:
    data = experiment.data = build(Data, "data", experiment.data)
    if not (data.name or data.path):
        raise PruningError("data needs a Hub name or a local path.")
    for name in ("validation_size", "shift", "max_train_size"):
        check_integer(f"data.{name}", getattr(data, name) or 0, 0)
    _check_training("training", experiment.training)
    _check_training("finetune", experiment.finetune or {})
    if not experiment.seeds:
        raise PruningError("seeds is empty. Give a list such as [0, 1].")
    for seed in experiment.seeds:
        check_integer("Each seed", seed, 0)
    for control in experiment.controls:
        check_choice("Each control", control, ("reinit", "random"))
