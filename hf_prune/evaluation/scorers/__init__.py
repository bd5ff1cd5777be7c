"""For each kind of model, how it is measured on examples. A new kind is a `Scorer`, and a line in `scorer_class`."""

import re

from torch import nn
from transformers import PreTrainedModel

from ...calibration.batches import takes_decoder_inputs
from ...data.processors import has_two_towers, needs_media
from .answers import Answers
from .base import Scorer
from .classes import Classes
from .embeddings import Embeddings
from .entities import Entities
from .outputs import Outputs
from .scores import Scores
from .texts import Texts
from .tokens import Tokens
from .transcripts import CTCTranscripts, Transcripts

__all__ = ["Outputs", "Scorer", "scorer_class"]


def scorer_class(model: nn.Module, has_labels: bool) -> type[Scorer]:
    """By the name of the model's class, or of the transformers class that it derives from."""
    unknown = Classes if has_labels else Outputs
    if not isinstance(model, PreTrainedModel):
        return unknown
    stock = [kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models.")]
    name = next((name for name in stock if not name.endswith(("PreTrainedModel", "Mixin"))), type(model).__name__)
    head = match[1] if (match := re.search("For([A-Z].*)", name)) else ""
    if head == "CTC":
        return CTCTranscripts
    if model.can_generate() and model.config.is_encoder_decoder:
        return Transcripts if needs_media(model) else Texts
    if model.can_generate() or head == "MaskedLM":
        return Tokens
    if head == "TokenClassification":
        return Entities
    if head in ("QuestionAnswering", "QuestionAnsweringSimple") and not needs_media(model):
        return Answers
    if re.match("(Sequence|Image|Audio|Video)Classification", head):
        if model.config.num_labels == 1:
            return Scores
        return unknown if model.config.problem_type == "regression" else Classes
    is_bare = name in stock and not head and not name.endswith("Backbone")
    if is_bare and not has_two_towers(model) and not takes_decoder_inputs(model):
        return Embeddings
    return unknown
