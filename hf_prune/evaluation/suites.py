"""Which lm-eval task to run, and how; the ready-made suites; and loading one with its data."""

import dataclasses
import functools
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.files import local_copy
from ..data.readers import read_splits
from ..support import internals
from ..support.checks import Settings, check_integer
from ..support.errors import PruningError, suggest

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks import TaskManager


@dataclass
class Task(Settings):
    """One task or group of lm-eval's, or one of the ready-made suites.

    Args:
        name: Its name, or the path of a task file.
        limit: Use only the first so many examples of each task, as lm-eval's `--limit` does.
        sample: Use only so many examples, drawn at random from all the tasks together.
        shots: Examples in the prompt. Default: the suite's or the task's own.
        data: A folder of SPLIT.parquet, .jsonl or .csv files, or one file of test examples, in place of the Hub's.
    """

    name: str
    limit: int | None = None
    sample: int | None = None
    shots: int | None = None
    data: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self.name = os.fspath(self.name) if isinstance(self.name, os.PathLike) else self.name
        if not isinstance(self.name, str):
            raise PruningError(f"A task's name must be text, not {self.name!r}.")
        for name, minimum in (("limit", 1), ("sample", 1), ("shots", 0)):
            if getattr(self, name) is not None:
                check_integer(f"The {name} of {self.name}", getattr(self, name), minimum)
        if self.limit and self.sample:
            raise PruningError(f"Give {self.name} a limit or a sample, not both.")

    @property
    def is_file(self) -> bool:
        return self.name.endswith((".yaml", ".yml"))


@dataclass
class Suite:
    title: str
    #: The folder of lm-eval's that has the task: indexing all of them takes a while.
    folder: str | None = None
    shots: int | None = None
    #: Changes to the task's generation settings.
    generation: Mapping[str, object] = dataclasses.field(default_factory=dict)


_GREEDY = {"do_sample": False, "temperature": 0.0}
SUITES = {
    "mmlu": Suite("MMLU", "mmlu/default", 0),
    "mmlu_stem": Suite("MMLU-STEM", "mmlu/default", 5),
    "gsm8k_cot": Suite("GSM8K-CoT", "gsm8k", 8, {**_GREEDY, "max_gen_toks": 256}),
    "arc_easy": Suite("ARC-Easy", "arc", 0),
    "cruxeval_output_cot": Suite("CRUXEval-O CoT", "cruxeval", 0, _GREEDY),
}


@dataclass
class LoadedTask:
    title: str
    #: lm-eval's tasks, by name.
    parts: dict[str, "ConfigurableTask"]
    #: For each metric that a group adds up over its parts, whether it weighs them by size.
    pooled: dict[str, bool]
    hub_id: str | None
    is_copy: bool


def load_task(task: Task, run_code: bool, local_data: str | os.PathLike[str] | None) -> LoadedTask:
    """Find the task and read its data. One that would run generated code is refused before it is built."""
    if importlib.util.find_spec("lm_eval") is None:
        raise PruningError('Tasks need lm-eval. Install it with `pip install lm-eval`, or hf_prune\'s "tasks" extra.')
    from lm_eval.config.group import GroupConfig

    suite = SUITES.get(task.name) or Suite(Path(task.name).stem if task.is_file else task.name)
    manager = _manager(suite.folder)
    if not (os.path.isfile(task.name) if task.is_file else task.name in manager.task_index):
        raise PruningError(
            f"There is no lm-eval task or task file {task.name!r}.{suggest(task.name, manager.all_tasks)}"
        )
    root = Path(task.name) if task.is_file else manager.task_index[task.name].yaml_path
    if not run_code and any(config.get("unsafe_code") for config in _configs(task.name, manager, functions=False)):
        raise PruningError(
            f"{suite.title} runs code that the model writes. Allow that with run_code=True or --run-code."
        )
    try:
        configs = list(_configs(task.name, manager, functions=True))
        hub_ids = {config.get("dataset_path") for config in configs}
        hub_id = hub_ids.pop() if len(hub_ids) == 1 and not task.is_file else None
        data = task.data or (local_data and hub_id and local_copy(local_data, hub_id))
        splits = read_splits(data) if data else None
        is_one_of_many = len({config.get("dataset_name") for config in configs}) > 1
        for config in configs:
            _adapt(config, suite, task.shots)
            if splits is not None:
                part = _part_of(splits, config.get("dataset_name"), is_one_of_many)
                config["custom_dataset"] = functools.partial(_with_splits, part, config)
        parts = _build(configs, manager)
    except PruningError:
        raise
    except Exception as error:  # lm-eval, datasets and the Hub client share no base class
        raise PruningError(
            f"Cannot load {suite.title}: {type(error).__name__}: {error!s:.300}. If the Hub cannot be reached, pass "
            "a local copy of its data."
        ) from error
    top = _read(root, functions=False) if root else {}
    aggregates = GroupConfig("", aggregate_metric_list=top.get("aggregate_metric_list")).aggregate_metric_list
    pooled = {entry.metric: entry.weight_by_size for entry in aggregates or ()}
    return LoadedTask(suite.title, parts, pooled, hub_id, bool(data))


def _build(configs: list[dict[str, Any]], manager: "TaskManager") -> dict[str, "ConfigurableTask"]:
    """Local files that a task file names are read into memory, and leave no copy in the cache of `datasets`."""
    with tempfile.TemporaryDirectory() as cache:
        for config in configs:
            options = config.get("dataset_kwargs") or {}
            path = config.get("dataset_path") or ""
            if path in ("json", "csv", "parquet", "text", "arrow") or os.path.exists(path):
                config["dataset_kwargs"] = {**options, "cache_dir": cache, "keep_in_memory": True}
        return manager.load(configs)["tasks"]


@functools.cache
def _manager(folder: str | None) -> "TaskManager":
    import lm_eval.tasks

    path = folder and Path(lm_eval.tasks.__file__).parent / folder
    return lm_eval.tasks.TaskManager(include_path=path, include_defaults=not folder)


def _read(path: Path, functions: bool) -> dict[str, Any]:
    try:
        return internals.read_task_file(path, functions)
    except Exception as error:  # YAML's errors, and those of any module that the file names
        raise PruningError(f"Cannot read the task file {path.name}: {error}") from error


def _configs(member: str | dict[str, Any], manager: "TaskManager", functions: bool) -> Iterator[dict[str, Any]]:
    """The config of each task that a name, a file or an entry in a group's list stands for."""
    changes: dict[str, Any] = dict(member) if isinstance(member, dict) else {"task": member}
    name = changes.get("group") or changes.get("task", "")
    entry = manager.task_index.get(name)
    if entry is not None and entry.yaml_path is None:  # a tag
        changes["task"] = sorted(entry.tags)
    elif entry is not None or not isinstance(member, dict):
        if changes.get("task") == name:
            del changes["task"]
        changes = {**_read(entry.yaml_path if entry else Path(name), functions), **changes}
    if not isinstance(changes.get("task"), list):
        yield {key: value for key, value in changes.items() if key not in ("group", "tag")}
        return
    of_the_group = ("task", "group", "group_alias", "aggregate_metric_list", "metadata")
    inherited = {key: value for key, value in changes.items() if key not in of_the_group}
    for child in changes["task"]:
        yield from _configs(
            {**inherited, **child} if isinstance(child, dict) else {**inherited, "task": child}, manager, functions
        )


def _adapt(config: dict[str, Any], suite: Suite, shots: int | None) -> None:
    choices = (shots, suite.shots, config.get("num_fewshot"), 0)
    config["num_fewshot"] = next(number for number in choices if number is not None)
    if suite.generation:
        config.update(generation_kwargs={**config["generation_kwargs"], **suite.generation}, repeats=1)


def _part_of(splits: dict[str, "Dataset"], subject: str | None, is_one_of_many: bool) -> dict[str, "Dataset"]:
    """One task's rows, if the data set has a configuration for each subject."""
    if subject and all("subject" in table.column_names for table in splits.values()):
        rows = {split: (table.data["subject"].to_numpy() == subject).nonzero()[0] for split, table in splits.items()}
        if any(map(len, rows.values())):
            return {split: table.select(rows[split], keep_in_memory=True) for split, table in splits.items()}
    if is_one_of_many:
        raise PruningError(f"Local data for a group of tasks needs a 'subject' column, with rows for {subject!r}.")
    return splits


def _with_splits(splits: dict[str, "Dataset"], config: dict[str, Any], **_: object) -> "DatasetDict":
    """The data under the names that the task uses. Splits that it names and will not read may be missing."""
    import datasets

    tested: Any = config.get("test_split") or config.get("validation_split")
    if tested not in splits and set(splits) != {"test"}:
        raise PruningError(f"The local data has the splits {list(splits)}, and {config['task']} needs {tested!r}.")
    table = splits.get(tested, splits.get("test"))
    shown = config.get("fewshot_split") or config.get("training_split") or config.get("validation_split")
    if shown not in (None, tested, *splits) and config["num_fewshot"]:
        raise PruningError(f"{config['task']} takes its shots from the split {shown!r}, which the local data lacks.")
    named = (config.get(f"{role}_split") for role in ("training", "validation", "fewshot", "test"))
    return datasets.DatasetDict({**dict.fromkeys(filter(None, named), table), **splits})
