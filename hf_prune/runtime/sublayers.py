"""What runs in a transformer after heads, or a whole attention or MLP sublayer, have been taken out."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache

from ..support import internals

#: The argument in which some families give attention a bias for each head: [..., heads, queries, keys].
BIAS = "position_bias"
#: Attributes and config keys that count heads.
HEAD_COUNT = re.compile(r"(\w+_)?(n|num)_?(\w+_)?heads?|heads")
#: Those among them that count key and value heads, of which there may be fewer.
OF_KEYS = re.compile(r"key_value|kv")
_ENCODER_STATES = ("key_value_states", "encoder_hidden_states")


class EmptyLinear(nn.Module):
    """A linear layer that has lost all its inputs or all its outputs. It multiplies nothing, and gives its bias."""

    def __init__(self, out_features: int, bias: Tensor | None, like: Tensor) -> None:
        super().__init__()
        self.out_features = out_features
        # Some families read the weight's dtype, or initialise both tensors on loading.
        self.register_buffer("weight", like.new_empty(0, 1), persistent=False)
        self.bias: Tensor | None
        if out_features:
            self.bias = bias
        else:
            self.register_buffer("bias", like.new_empty(0), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        zeros = input.new_zeros(*input.shape[:-1], self.out_features)
        return zeros if self.bias is None else zeros + self.bias.to(zeros)

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}"


@dataclass(frozen=True)
class KeptHeads:
    """All that a checkpoint notes of one attention module beside its shapes."""

    #: Which of the original query heads are left. With none, the whole sublayer is gone.
    heads: list[int]
    #: How many there were.
    of: int
    #: For a sublayer that is gone: the length of the tuple that the module returns, or 0 for a lone tensor.
    returns: int = 0
    #: For a sublayer that is gone: the name of its output projection, if that is inside the module.
    projection: str | None = None


class _View:
    """An object as it is now, except for some attributes."""

    def __init__(self, source: object, **overrides: object) -> None:
        self._source = source
        for name, value in overrides.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> object:
        return getattr(self._source, name)


def takes_bias(module: nn.Module) -> bool:
    return BIAS in inspect.signature(type(module).forward).parameters


def counts_in_config(module: nn.Module) -> list[str]:
    """The head counts that the module's forward reads from the config, which all layers share."""
    names, config = inspect.unwrap(type(module).forward).__code__.co_names, getattr(module, "config", None)
    return [
        name for name in names if HEAD_COUNT.fullmatch(name) and not hasattr(module, name) and hasattr(config, name)
    ]


class CutAttention:
    """The forward of an attention module that is gone, or that shares head counts or a bias with other layers."""

    def __init__(self, module: nn.Module, kept: KeptHeads) -> None:
        self.module, self.kept = module, kept
        self.argument_names = list(inspect.signature(type(module).forward).parameters)[1:]
        queries = len(kept.heads)
        keys = queries // getattr(module, "num_key_value_groups", 1)
        self.counts = {name: keys if OF_KEYS.search(name) else queries for name in counts_in_config(module)}

    def __call__(self, *args: object, **kwargs: object) -> object:
        arguments = dict(zip(self.argument_names, args, strict=False)) | kwargs
        hidden = next(value for value in arguments.values() if isinstance(value, Tensor))
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        bias = arguments.get(BIAS)
        shares_bias = BIAS in self.argument_names and hasattr(self.module, "compute_bias")
        if shares_bias and bias is None:
            bias = self._bias_for_all_layers(hidden, cache)
        if self.kept.heads:
            if isinstance(bias, Tensor):
                arguments[BIAS] = bias[..., self.kept.heads, :, :]
            module = _View(self.module, config=_View(self.module.config, **self.counts)) if self.counts else self.module
            outputs = type(self.module).forward(module, **arguments)
        else:
            is_cross = any(arguments.get(name) is not None for name in _ENCODER_STATES)
            outputs = self._skip(hidden, cache, is_cross)
        return (outputs[0], bias, *outputs[2:]) if shares_bias else outputs

    def _bias_for_all_layers(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        """In T5 the first layer computes the bias, and the later ones, which may have kept other heads, use it."""
        if not self.module.has_relative_attention_bias:
            return hidden.new_zeros(1, self.kept.of, 1, 1)
        queries = keys = hidden.shape[1]
        past = 0
        if cache is not None:
            past = cache.get_seq_length(self.module.layer_idx)
            keys = cache.get_mask_sizes(queries, self.module.layer_idx)[0]
        compute_bias = cast(Callable[..., Tensor], self.module.compute_bias)
        return compute_bias(queries, keys, device=hidden.device, past_seen_tokens=past)

    def _skip(self, hidden: Tensor, cache: Cache | None, is_cross: bool) -> Tensor | tuple[Tensor | None, ...]:
        if cache is not None:
            self._note_length(hidden, cache, is_cross)
        output = hidden[..., :0]
        if self.kept.projection:
            output = self.module.get_submodule(self.kept.projection)(output)
        return (output, *[None] * (self.kept.returns - 1)) if self.kept.returns else output

    def _note_length(self, hidden: Tensor, cache: Cache, is_cross: bool) -> None:
        """Cache one zero for each token, for transformers reads positions and mask sizes from any layer's cache."""
        layer = self.module.layer_idx
        if isinstance(cache, EncoderDecoderCache):
            if is_cross and cache.is_updated.get(layer):
                return
            if is_cross:
                cache.is_updated[layer], hidden = True, hidden[:, :1]
            cache = cache.cross_attention_cache if is_cross else cache.self_attention_cache
        zeros = torch.zeros_like(hidden[:, None, :, :1])
        cache.update(zeros, zeros, layer)


def kept_heads(module: nn.Module) -> KeptHeads | None:
    forward = internals.current_forward(module)
    return forward.kept if isinstance(forward, CutAttention) else None


def set_kept_heads(module: nn.Module, kept: KeptHeads) -> None:
    internals.set_forward(module, CutAttention(module, kept))
