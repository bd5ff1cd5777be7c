"""Recipe files: reading them, overriding their values, and checking every run before the first begins."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import PruningConfig, check_choice, check_integer, check_keys, check_number
from ..errors import PruningError, suggest
from .values import parse_yaml


@dataclass(kw_only=True)
class Data:
    """A classification data set. `path`, a folder of SPLIT.parquet files, takes the place of the Hub's `name`."""

    name: str | None = None
    path: str | None = None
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
    """One run of a recipe. `docs/recipes.md` describes the keys."""

    model: str | dict[str, Any]
    data: Data
    training: dict[str, Any]
    pruning: PruningConfig | None = None
    #: Use Adam with its L2 penalty, in place of AdamW.
    coupled_decay: bool = False
    finetune: dict[str, Any] | None = None
    controls: list[str] = field(default_factory=list)
    seeds: list[int] = field(default_factory=lambda: [0])


def read_recipe(path: str, overrides: Iterable[tuple[str, Any]], only: Iterable[str] = ()) -> dict[str, Experiment]:
    """Return the recipe's runs by name. Each is the recipe with its own overrides, and then the given ones."""
    recipe = parse_yaml(Path(path).read_bytes(), path)
    if not isinstance(recipe, dict):
        raise PruningError(f"{path} must hold a mapping with the keys model, data and training.")
    runs = {str(name): changes for name, changes in _mapping("runs", recipe.pop("runs", {"run": {}})).items()}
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
        for key, value in (*_mapping(f"runs.{name}", runs[name] or {}).items(), *overrides):
            _override(values, str(key), copy.deepcopy(value))
        experiments[name] = _experiment(values)
    return experiments


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise PruningError(f"{name} must be a mapping, not {value!r}.")
    return value


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A section that a run has switched off stays off."""
    *sections, last = key.split(".")
    for section in sections:
        if values.setdefault(section, {}) is None:
            return
        values = _mapping(section, values[section])
    values[last] = value


def _build(record: Any, what: str, values: Mapping[str, Any]) -> Any:
    fields = dataclasses.fields(record)
    check_keys(what, values, [entry.name for entry in fields])
    for entry in fields:
        if entry.default is entry.default_factory is dataclasses.MISSING and values.get(entry.name) is None:
            raise PruningError(f"{what} needs the key {entry.name!r}.")
    return record(**values)


def _check_training(section: str, values: Any) -> None:
    from transformers import TrainingArguments

    defaults = {entry.name: entry.default for entry in dataclasses.fields(TrainingArguments)}
    check_keys(section, _mapping(section, values), defaults.keys() - {"output_dir", "seed"})
    for key, value in values.items():
        if type(defaults[key]) in (int, float):
            check_number(f"{section}.{key}", value)


def _experiment(values: dict[str, Any]) -> Experiment:
    experiment = _build(Experiment, "A recipe", values)
    data = experiment.data = _build(Data, "data", _mapping("data", experiment.data))
    if not (data.name or data.path):
        raise PruningError("data needs a Hub name or a local path.")
    for name in ("validation_size", "shift", *(["max_train_size"] if data.max_train_size is not None else [])):
        check_integer(f"data.{name}", getattr(data, name), 0)
    if experiment.pruning is not None:
        experiment.pruning = PruningConfig.from_dict(_mapping("pruning", experiment.pruning))
    _check_training("training", experiment.training)
    _check_training("finetune", experiment.finetune or {})
    if not (isinstance(experiment.seeds, list) and experiment.seeds and isinstance(experiment.controls, list)):
        raise PruningError("seeds and controls must be lists, such as [0, 1] and [reinit], with at least one seed.")
    for seed in experiment.seeds:
        check_integer("Each seed", seed, 0)
    for control in experiment.controls:
        check_choice("Each control", control, ("reinit", "random"))
    return experiment
