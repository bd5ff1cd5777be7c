"""What a model reads, and the tokenizer or processor that prepares it."""

import inspect
from typing import TypeAlias

import transformers
from torch import nn
from transformers import (
    BaseImageProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    SequenceFeatureExtractor,
)

from ..support.errors import PruningError
from ..support.sentence import pipeline_of
from ..support.trimmed import TRIMMED_TOKENIZER, check_tokenizer
from .media import Medium

MediaProcessor: TypeAlias = ProcessorMixin | BaseImageProcessor | SequenceFeatureExtractor
_INPUTS = {Medium.IMAGE: ("pixel_values", "flattened_patches"), Medium.AUDIO: ("input_features", "input_values")}
_PAIR_HEADS = ("ForSequenceClassification", "ForQuestionAnswering", "ForNextSentencePrediction")


def takes(model: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(type(model).forward).parameters


def media_of(model: nn.Module) -> list[Medium]:
    """The media that it can read."""
    main = getattr(model, "main_input_name", None)
    return [medium for medium, names in _INPUTS.items() if main in names or any(takes(model, name) for name in names)]


def has_two_towers(model: PreTrainedModel) -> bool:
    """Whether it embeds a text and an image or clip apart, as CLIP does."""
    return bool(media_of(model)) and hasattr(model, "get_text_features") and not model.can_generate()


def needs_media(model: PreTrainedModel) -> bool:
    """Whether it cannot run on text alone."""
    return getattr(model, "main_input_name", "input_ids") != "input_ids" or has_two_towers(model)


def reads_pairs(model: nn.Module) -> bool:
    """Whether it judges two texts together, as a cross-encoder does."""
    return has_head(model, *_PAIR_HEADS)


def has_head(model: nn.Module, *endings: str) -> bool:
    return any(base.__name__.endswith(endings) for base in type(model).__mro__)


def context_length(model: PreTrainedModel) -> int:
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    limits = getattr(config, "max_position_embeddings", None), getattr(pipeline_of(model), "max_length", None)
    return min(limit or 2**31 for limit in limits)


def resolve_tokenizer(model: PreTrainedModel, tokenizer: object) -> PreTrainedTokenizerBase:
    """Return the given tokenizer, or the one saved with the model."""
    if tokenizer is None:
        tokenizer = TRIMMED_TOKENIZER.get(model.get_base_model() if hasattr(model, "get_base_model") else model)
    if tokenizer is not None and not isinstance(tokenizer, BaseImageProcessor | SequenceFeatureExtractor):
        check_tokenizer(model, tokenizer)
        return getattr(tokenizer, "tokenizer", tokenizer)
    if (pipeline := pipeline_of(model)) and pipeline.tokenizer is not None:
        return pipeline.tokenizer
    problem = "Text needs a tokenizer, and none was found with the model. Pass tokenizer=, or token ids."
    saved = _saved_with(model, transformers.AutoTokenizer, problem)
    if len(saved) <= len(saved.all_special_ids) + 1:  # transformers makes an empty one if there are no files
        raise PruningError(problem)
    return saved


def resolve_processor(model: PreTrainedModel, processor: object) -> MediaProcessor:
    """Return the given processor of images or audio, or the one saved with the model."""
    problem = (
        "Images and audio need the model's image processor, feature extractor or processor, and none was found with "
        "the model. Pass it as tokenizer=, or pass batches of model inputs."
    )
    if not isinstance(processor, MediaProcessor):
        processor = _saved_with(model, transformers.AutoProcessor, problem)
    if not isinstance(processor, MediaProcessor):  # for TrOCR, AutoProcessor finds only the tokenizer
        auto = transformers.AutoImageProcessor if Medium.IMAGE in media_of(model) else transformers.AutoFeatureExtractor
        processor = _saved_with(model, auto, problem)
    return processor


def _saved_with(model: PreTrainedModel, auto: type[transformers.AutoProcessor], problem: str) -> ProcessorMixin:
    origin = getattr(getattr(model, "config", None), "name_or_path", "")
    if not origin:
        raise PruningError(problem)
    try:
        return auto.from_pretrained(origin, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise PruningError(f"{problem} ({error})") from error
