"""Measuring what pruning cost and what it saved."""

from .baseline import Baseline
from .language import Comparison, Reference, perplexity, text_chunks
from .results import Metric, Results
from .scorers.classes import classification_metric
from .settings import Evaluation
from .speed import Speed, compare_speed
from .suites import Task
from .sweeps import Sweep, sweep

__all__ = [
    "Baseline",
    "Comparison",
    "Evaluation",
    "Metric",
    "Reference",
    "Results",
    "Speed",
    "Sweep",
    "Task",
    "classification_metric",
    "compare_speed",
    "perplexity",
    "sweep",
    "text_chunks",
]
