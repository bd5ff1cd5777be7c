"""The sections of a recipe that describe text, measurements and sweeps."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..calibration.statistics import names_statistics
from ..config import PruningConfig
from ..data.sources import DEFAULT_MIX, TextSource, located
from ..evaluation import Evaluation, Task
from ..evaluation.held_out import held_out, title_of
from ..evaluation.sweep_grid import Amounts
from ..support.checks import check_keys, check_type
from ..support.errors import PruningError
from ..training import HealConfig
from ..workflow.one_shot import Healing

#: A recipe is plain data, and may come from a stranger. Only the command line can allow code to run, or name a cache,
#: for lm-eval's part of it is pickled.
_NOT_IN_RECIPES = ("run_code", "local_data", "cache")
Section = TypeVar("Section", bound=Any)


@dataclass(kw_only=True)
class Grid:
    #: For each name to show, changes to the recipe's `pruning`. The name is the method, unless they give one.
    methods: dict[str, Any]
    sparsities: list[float] | None = None
    flops: list[float] | None = None
    sizes: list[float | str] | None = None
    speedups: list[float] | None = None
    budget: dict[str, float] = field(default_factory=dict)


def mapping(name: str, value: Any) -> dict[str, Any]:
    check_type(name, value, dict)
    return value


def build(record: type[Section], what: str, given: object) -> Section:
    """A dataclass from a recipe's mapping, whose keys and types are checked."""
    fields, values = dataclasses.fields(record), mapping(what, given)
    check_keys(what, values, [entry.name for entry in fields])
    for entry in fields:
        if entry.default is entry.default_factory is dataclasses.MISSING and values.get(entry.name) is None:
            raise PruningError(f"{what} needs the key {entry.name!r}.")
        if entry.name in values:
            check_type(f"{what}'s {entry.name}", values[entry.name], entry.type)
    return record(**values)


def _sources(what: str, value: object) -> list[TextSource]:
    items = value if isinstance(value, list) else [value]
    sources = [TextSource(item) if isinstance(item, str) else item for item in items]
    return [source if isinstance(source, TextSource) else build(TextSource, what, source) for source in sources]


def read_calibration(value: object, local_data: str | None) -> str | list[TextSource]:
    """A list of sources. One name stays as it is, for it may be that of saved statistics."""
    given = DEFAULT_MIX if value is None else _sources("calibration", value)
    sources = [located(source, local_data) for source in given]
    return value if isinstance(value, str) and sources[0].data == value else sources


def calibrates(config: PruningConfig) -> bool:
    return bool(config.wanted_statistics() or config.refit)


def calibration_for(
    configs: Iterable[PruningConfig], value: object, local_data: str | None
) -> str | list[TextSource] | None:
    """The default mix is only for configs that calibrate. Others count their costs on a made-up sample."""
    configs = list(configs)
    has_default = any(map(calibrates, configs)) and not any(config.trims_vocabulary for config in configs)
    return None if value is None and not has_default else read_calibration(value, local_data)


def read_healing(values: object, calibration: object, local_data: str | None) -> Healing:
    """The fields of `HealConfig`, and `data`. That defaults to the calibration's, unless that is statistics."""
    settings = dict(mapping("heal", values))
    check_keys("heal", settings, ["data", *(entry.name for entry in dataclasses.fields(HealConfig))])
    data = settings.pop("data", None)
    if data is None and not names_statistics(calibration):
        data = calibration
    return Healing(HealConfig(**settings), read_calibration(data, local_data))


def examples_from(key: str, source: TextSource, local_data: str | None) -> dict[str, Any]:
    """The fields of `Evaluation` for "labelled" or "unlabelled" data. It is found now, before a model is loaded."""
    source = held_out(source, local_data, or_all=key == "unlabelled")
    return {key: source, f"{key}_name": title_of(source)}


def read_evaluation(values: Any, local_data: str | None, run_code: bool) -> Evaluation:
    known = [entry.name for entry in dataclasses.fields(Evaluation) if entry.name not in _NOT_IN_RECIPES]
    check_keys("evaluation", mapping("evaluation", values), known)
    texts = mapping("evaluation.texts", values.get("texts") or {})
    tasks = [
        build(Task, f"evaluation.tasks.{name}", {"name": name, **mapping(f"evaluation.tasks.{name}", settings)})
        for name, settings in mapping("evaluation.tasks", values.get("tasks") or {}).items()
        if settings is not None
    ]
    if not run_code and any(task.is_file for task in tasks):
        raise PruningError("A task file can name code to run, so a recipe may use one only with --run-code.")
    domains = {name: _sources(f"evaluation.texts.{name}", text) for name, text in texts.items()}
    if values.get("texts", {}) is None:  # this run turns off the texts that others share
        values = {key: value for key, value in values.items() if key not in ("samples", "length")}
    for key in ("labelled", "unlabelled"):
        if values.get(key) is not None:
            source, *others = _sources(f"evaluation.{key}", values[key])
            if others:
                raise PruningError(f"evaluation.{key} takes one source of data, not a list.")
            found = examples_from(key, source, local_data)
            values = {**found, **values, key: found[key]}
    return Evaluation(**{**values, "texts": domains, "tasks": tasks}, run_code=run_code, local_data=local_data)


def read_grid(values: object, pruning: Mapping[str, object]) -> Grid:
    grid = build(Grid, "sweep", values)
    amount = Amounts.among(vars(grid)).setting()
    grid.methods = {
        name: PruningConfig.from_dict(
            {**pruning, "method": name, **mapping(f"sweep.methods.{name}", changes), **amount}
        )
        for name, changes in mapping("sweep.methods", grid.methods).items()
        if changes is not None
    }
    return grid
