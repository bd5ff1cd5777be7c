"""Pruned beside unpruned, on the same examples."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..calibration.batches import Batch, vocabulary_key
from ..checkpoint.fingerprints import fingerprint, has_user_hooks, model_key
from ..data.naming import name_data
from ..data.processors import resolve_tokenizer
from ..record.history import new_record
from ..report import pruning_report
from ..runtime.lora import without_adapters
from ..support.cache import Cache
from ..support.errors import PruningError
from ..support.sentence import unwrapped
from . import costs
from .domains import domain_chunks
from .language import Reference, check_language_model
from .paired import Paired
from .results import Metric, Results
from .scorers import Scorer
from .settings import Evaluation
from .suites import load_task
from .tasks import Scores, TaskRun, seeded_as_lm_eval


class Baseline:
    """The unpruned model's results, measured or read from the cache. It does not keep the model.

    Args:
        model: The unpruned model. It may be pruned in place afterwards.
        evaluation: What to measure. All its data is read and checked before the model runs.
        tokenizer: Or the processor of images or audio. Default: the one saved with the model.
    """

    def __init__(self, model: nn.Module, evaluation: Evaluation, tokenizer: object = None) -> None:
        model = unwrapped(model)
        evaluation.check_all_used()
        self.evaluation, self.cache = evaluation, Cache(evaluation.cache)
        chunks = self._read_data(model, tokenizer)
        self._prompt = next(iter(chunks.values()))[0][None, : evaluation.timed_tokens] if chunks else None
        self._vocabulary = vocabulary_key(without_adapters(model))
        if evaluation.speed and not self._paired:
            self._timed_batch(model, [])  # a model that cannot be timed is refused before it runs
        self._fingerprint, self._hooked = fingerprint(model, bool(self._tasks)), has_user_hooks(model)
        key, self._earlier_steps = model_key(model), len(new_record(without_adapters(model)).configs)
        self._references = {name: Reference(model, ids, self.cache, key) for name, ids in chunks.items()}
        self._scores = [self._task_scores(run, model, key) for run in self._tasks]
        for paired in self._paired:
            paired.run_unpruned(model, key, self.cache)
        self._timed = self._timed_batch(model, [paired.scorer for paired in self._paired])
        self._costs = _measure_costs({"before": (model, self._timed)})["before"]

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
        readers = ((Paired.labelled, settings.labelled), (Paired.unlabelled, settings.unlabelled))
        self._paired = [read(model, tokenizer, settings) for read, data in readers if data is not None]
        chunks = {}
        for name, text in settings.texts.items():
            draw = {"length": settings.length, "seed": settings.seed, "samples": settings.samples[name]}
            chunks[name] = domain_chunks(model, text, self._tokenizer, self.cache, settings.local_data, draw)
        return chunks

    def _task_scores(self, run: TaskRun, model: nn.Module, key: str) -> Scores:
        tokenizer = self._tokenizer if self._has_same_vocabulary(model) else resolve_tokenizer(model, None)
        return run.scores(model, key, tokenizer, self.cache, self.evaluation.batch_size)

    def _has_same_vocabulary(self, model: nn.Module) -> bool:
        return vocabulary_key(without_adapters(model)) == self._vocabulary

    def _timed_batch(self, model: nn.Module, scorers: list[Scorer]) -> Batch | None:
        """Real inputs if there are any, for what a mixture of experts costs depends on its routing."""
        if not self.evaluation.speed:
            return None
        if self._prompt is not None:
            return Batch({"input_ids": self._prompt}, [0])
        if scorers:
            return scorers[0].timed_batch()
        batch = costs.random_batch(without_adapters(model), self.evaluation.timed_tokens, self.evaluation.seed)
        if not batch.tokens and self.evaluation.timed_tokens != Evaluation.timed_tokens:
            raise PruningError("timed_tokens would have no effect: this model reads no tokens.")
        return batch

    def metric_names(self) -> list[tuple[str, str]]:
        """The data and the name of each metric that `compare` will give."""
        names = [(domain, name) for domain in self._references for name in ("kl", "loss", "perplexity")]
        metrics = [metric for paired in self._paired for metric in paired.metrics(paired.before)]
        for run, scores in zip(self._tasks, self._scores, strict=True):
            metrics += run.metrics(scores, scores)
        return names + [(metric.dataset, metric.name) for metric in metrics]

    def compare(self, model: nn.Module, beside: nn.Module | None = None) -> Results:
        """Measure a pruned model. With the unpruned one as `beside`, the two are timed in turns."""
        model, beside = unwrapped(model), unwrapped(beside)
        if not self._has_same_vocabulary(model):
            check_comparable_after_trimming(self.evaluation)
        key, scorers = model_key(model), [paired.scorer_for(model) for paired in self._paired]
        metrics = [metric for name in self._references for metric in self._text_metrics(name, model, key)]
        for run, before in zip(self._tasks, self._scores, strict=True):
            metrics += run.metrics(before, self._task_scores(run, model, key))
        confusion: dict[str, list[Any]] = {}
        for paired, scorer in zip(self._paired, scorers, strict=True):
            after = scorer.predict(model, key, self.cache)
            metrics += paired.metrics(after)
            confusion |= paired.confusion(after)
        timed = self._timed if self._has_same_vocabulary(model) else self._timed_batch(model, scorers)
        measured = _measure_costs(
            {"after": (model, timed), **({} if beside is None else {"before": (beside, self._timed)})}
        )
        old = measured.get("before", self._costs)
        return Results(
            metrics=metrics,
            costs={name: (old[name], value) for name, value in measured["after"].items()},
            confusion=confusion,
            timing=costs.describe_timing(model, self._timed) if self._timed else None,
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
    if evaluation.texts:
        raise PruningError(
            "Loss and KL compare two models token by token, and one with a trimmed vocabulary has other token ids. "
            "Measure it on unlabelled= (--unlabelled) or on tasks."
        )


def _measure_costs(runs: Mapping[str, tuple[nn.Module, Batch | None]]) -> dict[str, dict[str, float]]:
    """Each model's sizes and, if it has a batch, what it costs to run on that."""
    timed = {name: (model, batch) for name, (model, batch) in runs.items() if batch}
    running = costs.running_costs(timed) if timed else {}
    return {
        name: {size: now for size, (_, now) in costs.sizes(pruning_report(model)).items()} | running.get(name, {})
        for name, (model, _) in runs.items()
    }
