"""lm-eval tasks on a model in memory, scored example by example so that two models can be paired."""

import contextlib
import copy
import logging
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..checkpoint.fingerprints import tokenizer_key
from ..runtime.lora import without_adapters
from ..runtime.running import keeping_random_state, measuring
from ..support.cache import Cache
from .intervals import jackknife, mean_change, share_change
from .results import Metric
from .shared_prefixes import can_share_prefixes
from .suites import LoadedTask, Task

#: For each (metric, filter), and within that for each part, the score of each example.
Scores = dict[tuple[str, str], dict[str, list[object]]]
_LM_EVAL_SEED = 1234
_BATCH_SIZE = 8
_SLOW_METRIC_GROUPS = 20


class TaskRun:
    """One task, with its examples chosen."""

    def __init__(self, task: Task, loaded: LoadedTask, seed: int) -> None:
        self.loaded, self.title = loaded, loaded.title
        rows = [(name, row) for name, part in loaded.parts.items() for row in range(len(part.eval_docs))]
        if task.sample and task.sample < len(rows):
            chosen, words = sorted(random.Random(seed).sample(rows, task.sample)), f"{task.sample:,} at random of "
        else:
            chosen = [(name, row) for name, row in rows if row < (task.limit or len(rows))]
            first = "first " if len(loaded.parts) == 1 else f"first {task.limit} of each task: "
            words = f"{first}{len(chosen):,} of " if len(chosen) < len(rows) else "all "
        self.rows: dict[str, list[int]] = {}
        for name, row in chosen:
            self.rows.setdefault(name, []).append(row)
        shots = "/".join(map(str, sorted({part.config.num_fewshot for part in loaded.parts.values()})))
        self.examples = f"{words}{len(rows):,}, {shots}-shot{', local copy' if loaded.is_copy else ''}"

    def scores(
        self, model: nn.Module, key: str, tokenizer: PreTrainedTokenizerBase, cache: Cache, batch_size: int | None
    ) -> Scores:
        """Each answer goes into the cache as it comes, under the model, the tokenizer and the request."""
        from lm_eval.api.model import CachingLM
        from lm_eval.evaluator import evaluate

        from .harness import HFLM, SharingLM

        model, parts = without_adapters(model), {name: self.loaded.parts[name] for name in self.rows}
        for part in parts.values():
            part.set_fewshot_seed(_LM_EVAL_SEED)
        wrapper = SharingLM if batch_size is None and can_share_prefixes(model) else HFLM
        with seeded_as_lm_eval(), torch.no_grad(), measuring(model):
            plain = wrapper(model, tokenizer=copy.deepcopy(tokenizer), batch_size=batch_size or _BATCH_SIZE)
            cached = CachingLM(plain, str(cache.path(("answers", key, tokenizer_key(tokenizer)), ".sqlite")))
            with contextlib.closing(cached.dbdict):
                options = {"samples": self.rows, "bootstrap_iters": 0, "confirm_run_unsafe_code": True}
                samples = evaluate(cached, {"tasks": parts}, **options)["samples"]
        scores: Scores = {}
        for name, examples in samples.items():
            for example in examples:
                for metric in example["metrics"]:
                    scores.setdefault((metric, example["filter"]), {}).setdefault(name, []).append(example[metric])
        return scores

    def metrics(self, before: Scores, after: Scores) -> Iterator[Metric]:
        for (metric, filter_name), old in before.items():
            label = f"{metric}, {filter_name}" if sum(other == metric for other, _ in before) > 1 else metric
            is_whole = metric in self.loaded.pooled or len(self.loaded.parts) == 1
            groups = [list(old)] if is_whole else [[name] for name in old]
            for names in groups:
                part = self.loaded.parts[names[0]]
                pair = [[scores[metric, filter_name][name] for name in names] for scores in (before, after)]
                yield Metric(
                    dataset=self.title if is_whole else names[0],
                    name=label,
                    **_compare(part.aggregation().get(metric), pair, self.loaded.pooled.get(metric, True)),
                    examples=self.examples,
                    higher_is_better=part.higher_is_better().get(metric) is not False,
                    kind="generation" if part.OUTPUT_TYPE == "generate_until" else "choice",
                    hub_id=self.loaded.hub_id,
                )


def _compare(
    aggregate: Callable[[list[object]], float] | None, pair: list[list[list[object]]], by_size: bool
) -> dict[str, Any]:
    """Both models' figures and the interval, from the scores of each model, part and example."""
    old, new = ([score for part in parts for score in part] for parts in pair)
    sizes = np.array([len(part) for part in pair[0]])
    if aggregate is None or aggregate.__name__ == "mean":
        weights = None if by_size else np.repeat(1 / sizes, sizes)
        a, b = np.array(old, float), np.array(new, float)
        interval = share_change(a, b) if by_size and np.isin([a, b], (0, 1)).all() else mean_change(a, b, weights)
        before, after = (float(np.average(scores, weights=weights)) for scores in (a, b))
        return {"before": before, "after": after, "interval": interval}
    part_of, everything = np.repeat(np.arange(len(sizes)), sizes), np.arange(len(old))

    def figure(scores: list[object], kept: np.ndarray) -> float:
        parts = [rows for number in range(len(sizes)) if len(rows := kept[part_of[kept] == number])]
        values = [aggregate([scores[row] for row in rows]) for rows in parts]
        return float(np.average(values, weights=list(map(len, parts)) if by_size else None))

    interval = jackknife(lambda kept: figure(new, kept) - figure(old, kept), len(old), _SLOW_METRIC_GROUPS)
    return {"before": figure(old, everything), "after": figure(new, everything), "interval": interval}


@contextlib.contextmanager
def seeded_as_lm_eval() -> Iterator[None]:
    """Seed as its command line does, and silence its warnings on how we call it. Both are undone afterwards."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    try:
        with keeping_random_state():
            logger.setLevel(logging.ERROR)
            random.seed(0)
            np.random.seed(_LM_EVAL_SEED)
            torch.manual_seed(_LM_EVAL_SEED)
            yield
    finally:
        logger.setLevel(level)
