"""Measuring what pruning cost and what it saved."""

from .language import Comparison, Reference, perplexity, text_chunks
from .speed import Speed, compare_speed

__all__ = ["Comparison", "Reference", "Speed", "compare_speed", "perplexity", "text_chunks"]
