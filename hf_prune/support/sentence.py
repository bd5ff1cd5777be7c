"""sentence-transformers models. hf_prune works on the transformers model inside, which carries the rest with it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from .errors import PruningError
from .state import Field

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer

Model = TypeVar("Model")
#: What a model without a head is asked for, in the settings of sentence-transformers' first module.
_HIDDEN_STATES = ("forward", "last_hidden_state")


@dataclass(eq=False)
class Pipeline:
    """What sentence-transformers does before and after the transformers model."""

    #: The module that holds the tokenizer and the model.
    first: "Transformer"
    #: Pooling, dense and normalising modules, in order.
    following: list[nn.Module]
    prompt: str | None = None
    #: How many of the embedding's dimensions are used. Default: all.
    truncate_dim: int | None = None
    #: All that a user may choose by name.
    prompts: list[str] = field(default_factory=list)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self.first.tokenizer

    @property
    def max_length(self) -> int | None:
        return self.first.max_seq_length

    @property
    def embeds(self) -> bool:
        """False for a cross-encoder, and for a model whose embedding is not pooled from its hidden states."""
        calls = {(call["method"], call["method_output_name"]) for call in self.first.modality_config.values()}
        return calls == {_HIDDEN_STATES} and any(hasattr(module, "pooling_mode") for module in self.following)

    @functools.cached_property
    def _unpooled_tokens(self) -> int:
        """The prompt's length, if the pooling leaves it out."""
        if not self.prompt or all(getattr(module, "include_prompt", True) for module in self.following):
            return 0
        return self.first.preprocess([""], prompt=self.prompt).get("prompt_length") or 0

    def encode(self, text: str, length: int) -> dict[str, Tensor]:
        """One text as `SentenceTransformer.encode` would hand it to the model, in at most so many tokens."""
        features = self.first.preprocess([text], prompt=self.prompt, max_length=min(length, self.max_length or length))
        return {name: value for name, value in features.items() if isinstance(value, Tensor)}

    def pool(self, outputs: ModelOutput, inputs: Mapping[str, object]) -> Tensor:
        """The embeddings, in float32, from the model's outputs. The following modules get no gradients."""
        hidden = outputs["last_hidden_state"].float()
        features = {name: value.to(hidden.device) for name, value in inputs.items() if isinstance(value, Tensor)}
        features |= {"token_embeddings": hidden, "all_layer_embeddings": outputs.get("hidden_states")}
        if self._unpooled_tokens and torch.compiler.is_exporting():  # the module's own way branches on the data
            mask = features["attention_mask"]
            features["attention_mask"] = mask * (mask.cumsum(1) > self._unpooled_tokens)
        elif self._unpooled_tokens:
            features["prompt_length"] = torch.tensor([self._unpooled_tokens])
        for module in self.following:
            if type(module).__name__ != "Dropout":
                weights = {name: weight.detach().to(hidden) for name, weight in module.named_parameters()}
                features = torch.func.functional_call(module, weights, (features,))
        return features["sentence_embedding"][:, : self.truncate_dim]

    def settings(self) -> list[object]:
        """All that its embeddings depend on beside the model and the tokenizer, for a cache's key."""
        modules = [(repr(module), list(module.named_parameters())) for module in self.following]
        return [modules, self.prompt, self.truncate_dim, self.max_length]


PIPELINE = Field[Pipeline]("sentence_pipeline")


def pipeline_of(model: object) -> Pipeline | None:
    """None unless the model, or the one inside a peft model, is that of a sentence-transformers model."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return PIPELINE.get(inner) if isinstance(inner, nn.Module) else None


def embedder_of(model: object) -> Pipeline | None:
    """The model's pipeline, if that pools an embedding."""
    pipeline = pipeline_of(model)
    return pipeline if pipeline and pipeline.embeds else None


def unwrapped(model: Model) -> Model | PreTrainedModel:
    """The transformers model inside a `SentenceTransformer` or a `CrossEncoder`. Anything else is returned as it is."""
    if not (isinstance(model, nn.Sequential) and hasattr(type(model), "transformers_model")):
        return model
    whole = cast("SentenceTransformer", model)
    first, *following = whole.children()
    if not hasattr(first, "modality_config"):
        raise PruningError(
            f"This {type(model).__name__} starts with a {type(first).__name__}. Only one that starts with a "
            "Transformer module can be pruned whole. Pass a transformers model from inside it."
        )
    prompt = whole.prompts.get(whole.default_prompt_name or "")
    pipeline = Pipeline(cast("Transformer", first), following, prompt, getattr(whole, "truncate_dim", None))
    pipeline.prompts = list(filter(None, whole.prompts.values()))
    inner = pipeline.first.model
    PIPELINE.set(inner.get_base_model() if hasattr(inner, "get_base_model") else inner, pipeline)
    return inner


def embedding(model: PreTrainedModel, inputs: Mapping[str, object]) -> Tensor | None:
    """The differentiable embedding of a sentence-transformers model's inner model. None for any other model.

    It is what `encode` gives, and so has unit length only if the model normalises. Inputs may be on any device.
    """
    if (embedder := embedder_of(model)) is None:
        return None
    device = "cpu" if model.device.type == "meta" else model.device
    moved = {
        name: value.to(device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
        if isinstance(value, Tensor) and name != "labels"
    }
    return embedder.pool(model(**moved), moved)
