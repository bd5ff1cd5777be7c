"""What to measure, and on which data."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.sources import TextSource
from ..support.checks import Settings, check_integer, check_keys, check_type
from ..support.errors import PruningError
from .domains import named_texts
from .suites import Task

_DEFAULT_SAMPLES = 16


@dataclass(kw_only=True)
class Evaluation(Settings):
    """What to measure. Sizes always are.

    Args:
        texts: For loss, perplexity and KL: text as `calibration=` takes it, a tensor of ids, or a dict of those.
        samples: How many chunks of each domain, or a dict of such numbers by name.
        length: Tokens in each chunk, and the most in an unlabelled example.
        tasks: Names of suites or lm-eval tasks, paths of task files, or `Task`s.
        run_code: Allow tasks that execute what the model writes. Use it only in a sandbox.
        labelled: For the model's usual score: rows with labels, their file or folder, or batches with `labels`.
        unlabelled: For its agreement with the unpruned model: data as `calibration=` takes it.
        unlabelled_samples: How many distinct examples to draw from that. Default: 1,000, or 100 if the model writes.
        labelled_name, unlabelled_name: What tables and cards call that data.
        speed: Measure latency, tokens per second and peak memory.
        timed_tokens: The length of the prompt that a language model is timed on.
        batch_size: For rows of examples, and for tasks, which it makes lm-eval batch in its own, slower way.
        seed: For the draw of chunks, of unlabelled examples, and of a task's `sample`.
        local_data: A folder of local copies, `NAME/SPLIT.parquet`, to read in place of the Hub's data sets.
        cache: A folder, True for the default one, or False for none that lasts.
    """

    texts: Any = None
    samples: int | Mapping[str, int] = _DEFAULT_SAMPLES
    length: int = 512
    tasks: Sequence[Any] = ()
    run_code: bool = False
    labelled: Iterable[Mapping[str, object]] | str | os.PathLike[str] | TextSource | None = None
    labelled_name: str = "labelled data"
    unlabelled: Any = None
    unlabelled_name: str = "unlabelled data"
    unlabelled_samples: int | None = None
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
        for name in ("batch_size", "unlabelled_samples"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        for name in ("run_code", "speed"):
            check_type(name, getattr(self, name), bool)

    def check_all_used(self) -> None:
        """Refuse a setting that nothing would read."""
        has_labels, has_unlabelled = self.labelled is not None, self.unlabelled is not None
        has_examples = has_labels or has_unlabelled
        draws = self.texts or self.tasks or has_unlabelled or (self.speed and not has_labels)
        for name, is_used, needs in (
            ("length", self.texts or has_unlabelled, "texts or unlabelled data"),
            ("labelled_name", has_labels, "labelled data"),
            ("unlabelled_name", has_unlabelled, "unlabelled data"),
            ("unlabelled_samples", has_unlabelled, "unlabelled data"),
            ("batch_size", self.tasks or has_examples, "tasks, or labelled or unlabelled data"),
            (
                "timed_tokens",
                not has_examples or self.texts,
                "a model that is not timed on labelled or unlabelled data",
            ),
            ("seed", draws, "texts, tasks or inputs to draw"),
        ):
            if not is_used and getattr(self, name) != getattr(Evaluation, name):
                raise PruningError(f"{name}={getattr(self, name)!r} would have no effect: it needs {needs}.")

    @property
    def has_quality(self) -> bool:
        return bool(self.texts or self.tasks or self.labelled is not None or self.unlabelled is not None)
