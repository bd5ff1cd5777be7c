"""Pruned beside unpruned, on the same examples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..calibration.batches import Batch, is_causal_lm, resolve_tokenizer
from ..checkpoint.fingerprints import fingerprint, has_user_hooks, model_key
from ..data.naming import name_data
from ..record.history import new_record
from ..report import pruning_report
from ..runtime.lora import without_adapters
from ..support.cache import Cache
from ..support.checks import Settings, check_integer, check_keys, check_type
from ..support.errors import PruningError
from ..support.sentence import unwrapped
from ..support.trimmed import trimmed_size
from . import classification, costs
from .domains import domain_chunks, named_texts
from .labelled import read_labelled
from .language import Reference, check_language_model
from .results import Metric, Results
from .suites import Task, load_task
from .tasks import Scores, TaskRun, seeded_as_lm_eval

_DEFAULT_SAMPLES = 16


@dataclass(kw_only=True)
class Evaluation(Settings):
    """What to measure. Sizes always are.

    Args:
        texts: For loss, perplexity and KL: text as `calibration=` takes it, a tensor of ids, or a dict of those.
        samples: How many chunks of each domain, or a dict of such numbers by name.
        length: Tokens in each chunk.
        tasks: Names of suites or lm-eval tasks, paths of task files, or `Task`s.
        run_code: Allow tasks that execute what the model writes. Use it only in a sandbox.
        labelled: For a classifier: rows of a text or an image and a `label`, their file, or batches with `labels`.
        labelled_name: What tables and cards call that data.
        speed: Measure latency, tokens per second and peak memory.
        timed_tokens: The length of the prompt that a language model is timed on.
        batch_size: For labelled rows, and for tasks, which it makes lm-eval batch in its own, slower way.
        seed: For the draw of chunks, and of a task's `sample`.
        local_data: A folder of local copies, `NAME/SPLIT.parquet`, to read in place of the Hub's data sets.
        cache: A folder, True for the default one, or False for none that lasts.
    """

    texts: Any = None
    samples: int | Mapping[str, int] = _DEFAULT_SAMPLES
    length: int = 512
    tasks: Sequence[Any] = ()
    run_code: bool = False
    labelled: Iterable[Mapping[str, object]] | str | os.PathLike[str] | None = None
    labelled_name: str = "labelled data"
    speed: bool = True
    timed_tokens: int = 128
    batch_size: int | None = None
    seed: int = 0
    local_data: str | os.PathLike[str] | None = None
    cache: str | os.PathLike[str] | bool = True

    def __post_init__(self) -> None:
        self.texts = named_texts(self.texts)
        if not self.texts and self.samples not in (_DEFAULT_SAMPLES, {}):
            raise PruningError(f"samples={self.samples!r} would have no effect: it needs texts.")
        given = self.samples if isinstance(self.samples, Mapping) else dict.fromkeys(self.texts, self.samples)
        check_keys("samples", given, self.texts)
        self.samples = {name: check_integer("samples", given.get(name, _DEFAULT_SAMPLES), 1) for name in self.texts}
        tasks: Any = self.tasks if isinstance(self.tasks, list | tuple) else [self.tasks]
        self.tasks = [task if isinstance(task, Task) else Task(task) for task in tasks]
        for name, minimum in (("length", 2), ("timed_tokens", 1), ("seed", 0)):
            check_integer(name, getattr(self, name), minimum)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 1)
        for name in ("run_code", "speed"):
            check_type(name, getattr(self, name), bool)

    def check_all_used(self) -> None:
        """Refuse a setting that nothing would read."""
        has_labels = self.labelled is not None
        for name, is_used, needs in (
            ("length", self.texts, "texts"),
            ("labelled_name", has_labels, "labelled data"),
            ("batch_size", self.tasks or has_labels, "tasks or labelled data"),
            ("timed_tokens", not has_labels, "a model that is not timed on labelled data"),
            ("seed", self.texts or self.tasks or (self.speed and not has_labels), "texts, tasks or inputs to draw"),
        ):
            if not is_used and getattr(self, name) != getattr(Evaluation, name):
                raise PruningError(f"{name}={getattr(self, name)!r} would have no effect: it needs {needs}.")

    @property
    def has_quality(self) -> bool:
        return bool(self.texts or self.tasks or self.labelled is not None)


class Baseline:
    """The unpruned model's results, measured or read from the cache. It does not keep the model.

    Args:
        model: The unpruned model. It may be pruned in place afterwards.
        evaluation: What to measure. All its data is read and checked before the model runs.
        tokenizer: Or the image processor. Default: the tokenizer saved with the model.
    """

    def __init__(self, model: nn.Module, evaluation: Evaluation, tokenizer: object = None) -> None:
        model = unwrapped(model)
        evaluation.check_all_used()
        self._trimmed_size = trimmed_size(model)
        self.evaluation, self.cache = evaluation, Cache(evaluation.cache)
        chunks = self._read_data(model, tokenizer)
        self._generates = is_causal_lm(without_adapters(model)) and not self._labelled
        self._timed = self._timed_batch(model, chunks) if evaluation.speed else None
        self._fingerprint, self._hooked = fingerprint(model, bool(self._tasks)), has_user_hooks(model)
        key, self._earlier_steps = model_key(model), len(new_record(without_adapters(model)).configs)
        self._references = {name: Reference(model, ids, self.cache, key) for name, ids in chunks.items()}
        self._scores = [self._task_scores(run, model, key) for run in self._tasks]
        if self._labelled:
            self._classes, count = classification.predict(model, key, self._labelled, self.cache)
            names = getattr(getattr(model, "config", None), "id2label", None) or {}
            self._class_names = [str(names.get(n, n)).removeprefix("LABEL_") for n in range(count)]
        self._costs = self._measure_costs({"before": model})["before"]

    def _read_data(self, model: nn.Module, tokenizer: object) -> dict[str, list[Tensor]]:
        settings: Any = self.evaluation
        if settings.texts:
            check_language_model(model)
        if settings.tasks and not (getattr(model, "can_generate", None) and without_adapters(model).can_generate()):
            raise PruningError(f"Tasks need a model that generates text, not a {type(model).__name__}.")
        self._tokenizer = resolve_tokenizer(model, tokenizer) if settings.tasks else tokenizer
        with seeded_as_lm_eval():
            self._tasks = [
                TaskRun(task, load_task(task, settings.run_code, settings.local_data), settings.seed)
                for task in settings.tasks
            ]
        titles = [run.title for run in self._tasks]
        if len(set(titles)) < len(titles):
            raise PruningError(f"Each task can be given once, and these are {titles}.")
        data = settings.labelled
        self._labelled = [] if data is None else read_labelled(model, data, tokenizer, settings.batch_size)
        chunks = {}
        for name, text in settings.texts.items():
            draw = {"length": settings.length, "seed": settings.seed, "samples": settings.samples[name]}
            chunks[name] = domain_chunks(model, text, self._tokenizer, self.cache, settings.local_data, draw)
        return chunks

    def _task_scores(self, run: TaskRun, model: nn.Module, key: str) -> Scores:
        return run.scores(model, key, self._tokenizer, self.cache, self.evaluation.batch_size)

    def _timed_batch(self, model: nn.Module, chunks: Mapping[str, list[Tensor]]) -> Batch:
        """Real inputs if there are any, for what a mixture of experts costs depends on its routing."""
        if chunks:
            first_domain = next(iter(chunks.values()))
            return Batch({"input_ids": first_domain[0][None, : self.evaluation.timed_tokens]}, [0])
        if self._labelled:
            return self._labelled[0][0]
        batch = costs.random_batch(without_adapters(model), self.evaluation.timed_tokens, self.evaluation.seed)
        if not batch.tokens and self.evaluation.timed_tokens != Evaluation.timed_tokens:
            raise PruningError("timed_tokens would have no effect: this model reads no tokens.")
        return batch

    def _measure_costs(self, models: Mapping[str, nn.Module]) -> dict[str, dict[str, float]]:
        running = costs.running_costs(models, self._timed, self._generates) if self._timed else {}
        return {
            name: {size: now for size, (_, now) in costs.sizes(pruning_report(model)).items()} | running.get(name, {})
            for name, model in models.items()
        }

    def metric_names(self) -> list[tuple[str, str]]:
        """The data and the name of each metric that `compare` will give."""
        names = [(domain, name) for domain in self._references for name in ("kl", "loss", "perplexity")]
        if self._labelled:
            names += [(self.evaluation.labelled_name, name) for name in classification.NAMES]
        pairs = zip(self._tasks, self._scores, strict=True)
        return names + [(m.dataset, m.name) for run, scores in pairs for m in run.metrics(scores, scores)]

    def compare(self, model: nn.Module, beside: nn.Module | None = None) -> Results:
        """Measure a pruned model. With the unpruned one as `beside`, the two are timed in turns."""
        model, beside = unwrapped(model), unwrapped(beside)
        if trimmed_size(model) != self._trimmed_size:
            check_comparable_after_trimming(self.evaluation)
        key = model_key(model)
        metrics = [metric for name in self._references for metric in self._text_metrics(name, model, key)]
        for run, before in zip(self._tasks, self._scores, strict=True):
            metrics += run.metrics(before, self._task_scores(run, model, key))
        confusion: dict[str, list[Any]] = {}
        if self._labelled:
            after, _ = classification.predict(model, key, self._labelled, self.cache)
            found, confusion = classification.compare_classes(
                self._labelled, self._classes, after, self._class_names, self.evaluation.labelled_name
            )
            metrics += found
        measured = self._measure_costs({"after": model, **({} if beside is None else {"before": beside})})
        old = measured.get("before", self._costs)
        return Results(
            metrics=metrics,
            costs={name: (old[name], value) for name, value in measured["after"].items()},
            confusion=confusion,
            timing=costs.describe_timing(model, self._timed, self._generates) if self._timed else None,
            model=fingerprint(model, bool(self._tasks)),
            baseline_model=self._fingerprint,
            hooked=self._hooked or has_user_hooks(model),
            earlier_steps=self._earlier_steps,
        )

    def _text_metrics(self, name: str, model: nn.Module, key: str) -> list[Metric]:
        comparison = self._references[name].compare(model, key)
        source, *others = name_data(self.evaluation.texts[name])
        is_hub = source["hub"] and not others
        origin = f" of {source['split']}{', local copy' if self.evaluation.local_data else ''}" if is_hub else ""
        examples = f"{len(comparison.chunks):,} chunks{origin}, {comparison.tokens:,} tokens"
        return comparison.metrics(dataset=name, examples=examples, hub_id=source["name"] if is_hub else None)


def check_comparable_after_trimming(evaluation: Evaluation) -> None:
    if evaluation.has_quality or evaluation.speed:
        raise PruningError("A model with a trimmed vocabulary has other token ids, so it cannot be compared here.")
