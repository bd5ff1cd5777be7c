"""The graphs that a model is exported as, each a module from named tensors to named tensors, and how they are run."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_outputs import BaseModelOutput

from ...data.processors import takes
from ...support.errors import PruningError
from ...support.sentence import embedder_of
from ..samples import Tensors

#: Runs the graph of a name on some inputs. It supplies an empty cache if they hold none.
Call: TypeAlias = Callable[[str, Tensors], Tensors]
PAST, _PRESENT, _CROSS = "past", "present", "cross"


class _Graph(nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.eval()


class Whole(_Graph):
    """The model in one pass, without a cache."""

    def forward(self, **inputs: Tensor) -> Tensors:
        options = {"use_cache": False} if takes(self.model, "use_cache") or self.model.can_generate() else {}
        outputs = self.model(**inputs, **options, **_positions(self.model, inputs), return_dict=True)
        if embedder := embedder_of(self.model):
            return {"sentence_embedding": embedder.pool(outputs, inputs), "last_hidden_state": outputs[0]}
        names = ["logits"] if self.model.can_generate() else [n for n in outputs if not n.startswith("encoder_")]
        return {name: outputs[name] for name in names if isinstance(outputs[name], Tensor)}


class Encoder(_Graph):
    """It also gives the keys and values of the decoder's cross-attention, which each step would else compute anew."""

    def forward(self, **inputs: Tensor) -> Tensors:
        main = inputs[self.model.main_input_name]
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        any_token = main.new_zeros(main.shape[0], 1, dtype=torch.int64)
        outputs = self.model(**inputs, decoder_input_ids=any_token, cache=cache, use_cache=True)
        states = outputs.encoder_last_hidden_state
        return {"encoder_hidden_states": states, **_named(_CROSS, cache.cross_attention_cache)}


class Decoder(_Graph):
    """Any number of new tokens, after those in the cache."""

    def forward(self, **inputs: Tensor) -> Tensors:
        own = _cache(PAST, inputs)
        arguments = {name: value for name, value in inputs.items() if not name.startswith((PAST, _CROSS))}
        if (states := arguments.pop("encoder_hidden_states", None)) is None:
            context = {"cache": own, **_positions(self.model, inputs)}
        else:
            cache = EncoderDecoderCache(own, _cache(_CROSS, inputs))
            context = {"cache": cache, "encoder_outputs": BaseModelOutput(states)}
        return {"logits": self.model(**arguments, **context, use_cache=True).logits, **_named(_PRESENT, own)}


def graphs_of(model: PreTrainedModel) -> dict[str, nn.Module]:
    """By the names of their files."""
    if not model.can_generate():
        return {"model": Whole(model)}
    layers = DynamicCache(config=model.config).layers
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
    if not (is_plain and takes(model, "cache")):
        raise PruningError(
            f"{type(model).__name__} cannot be exported to ONNX: it keeps another state than keys and values."
        )
    if model.config.is_encoder_decoder:
        return {"encoder": Encoder(model), "decoder": Decoder(model)}
    return {"model": Decoder(model)}


def run_graphs(model: PreTrainedModel, call: Call, batch: Tensors) -> Tensors:
    """What `Whole(model)` gives, from its graphs. A decoder reads half the tokens, then one, then the rest."""
    if not model.can_generate():
        return call("model", batch)
    if model.config.is_encoder_decoder:
        graph, ids = "decoder", "decoder_input_ids"
        constant = call("encoder", {name: value for name, value in batch.items() if name != ids})
        if "input_ids" in batch:
            constant["attention_mask"] = batch["attention_mask"]
    else:
        graph, ids, constant = "model", "input_ids", {}
    length = batch[ids].shape[1]
    past: Tensors = {}
    logits, start = [], 0
    for end in sorted({length // 2, length // 2 + 1, length} - {0}):
        mask = {} if constant else {"attention_mask": batch["attention_mask"][:, :end]}
        outputs = call(graph, {ids: batch[ids][:, start:end], **mask, **constant, **past})
        logits.append(outputs.pop("logits"))
        past, start = {name.replace(_PRESENT, PAST): value for name, value in outputs.items()}, end
    return {"logits": torch.cat(logits, dim=1)}


def _positions(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> Tensors:
    """A language model's positions skip the padding, as in `generate`."""
    if not model.can_generate() or model.config.is_encoder_decoder or not takes(model, "position_ids"):
        return {}
    positions = (inputs["attention_mask"].cumsum(-1) - 1).clamp(min=0)
    return {"position_ids": positions[:, -inputs["input_ids"].shape[1] :]}


def _named(prefix: str, cache: DynamicCache) -> Tensors:
    return {
        f"{prefix}_{part}_{number}": tensor
        for number, layer in enumerate(cache.layers)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache(prefix: str, inputs: Mapping[str, Tensor]) -> DynamicCache:
    """It keeps every token, and leaves a sliding window to the mask."""
    cache = DynamicCache()
    for number in range(sum(name.startswith(f"{prefix}_key_") for name in inputs)):
        cache.update(inputs[f"{prefix}_key_{number}"], inputs[f"{prefix}_value_{number}"], number)
    return cache
