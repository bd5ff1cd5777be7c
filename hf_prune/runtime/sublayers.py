"""What runs in a transformer after heads, or a whole attention or MLP sublayer, have been taken out."""

import inspect
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import Cache, EncoderDecoderCache

from ..support import internals

#: The argument in which some families give attention a bias for each head: [..., heads, queries, keys].
BIAS = "position_bias"
_ENCODER_STATES = ("key_value_states", "encoder_hidden_states")


class EmptyLinear(nn.Module):
    """A linear layer that has lost all its inputs or all its outputs. It multiplies nothing, and gives its bias."""

    def __init__(self, out_features: int, bias: nn.Parameter | None, like: Tensor) -> None:
        super().__init__()
        self.out_features, self.bias = out_features, bias
        self.register_buffer("weight", like.new_empty(0), persistent=False)  # some families read its dtype

    def forward(self, input: Tensor) -> Tensor:
        zeros = input.new_zeros(*input.shape[:-1], self.out_features)
        return zeros if self.bias is None else zeros + self.bias.to(zeros)

    def extra_repr(self) -> str:
        return f"out_features={self.out_features}, bias={self.bias is not None}"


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


class CutAttention:
    """The forward of an attention module that shares a bias for each head with other layers, or that is gone."""

    def __init__(self, module: nn.Module, kept: KeptHeads) -> None:
        self.module, self.kept = module, kept
        self.argument_names = list(inspect.signature(type(module).forward).parameters)[1:]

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
            outputs = type(self.module).forward(self.module, **arguments)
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
        return self.module.compute_bias(queries, keys, device=hidden.device, past_seen_tokens=past)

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
