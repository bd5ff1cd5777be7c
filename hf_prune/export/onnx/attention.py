"""Replacing the dozen operators of an encoder's attention by ONNX Runtime's one.

On short texts their fixed costs are a tenth of a pruned int8 model's time, and pruning heads does not shrink those.
"""

import onnx_ir as ir
from onnxscript.rewriter import MatchContext, RewriteRule, pattern
from onnxscript.rewriter.pattern import OpsetPatternBuilder, RewriterContext

_HEADS_FIRST, _KEYS_TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]
Var = pattern.Var


def fuse_attention(model: ir.Model) -> None:
    """Each layer keeps its own number of heads. Attention with rotary positions or a cache stays as it is."""
    RewriteRule(_attention, _fused, _fits).apply_to_model(model)


def _attention(op: OpsetPatternBuilder, query: Var, key: Var, value: Var, scale: Var, mask: Var) -> object:
    def by_head(states: Var, order: list[int], name: str) -> object:
        return op.Transpose(op.Reshape(states, pattern.ANY_VALUE, _outputs=[name]), perm=order)

    scores = op.MatMul(by_head(query, _HEADS_FIRST, "queries"), by_head(key, _KEYS_TRANSPOSED, "keys"))
    weights = op.Softmax(op.Add(op.Mul(scores, scale), mask), axis=-1)
    mixed = op.MatMul(weights, by_head(value, _HEADS_FIRST, "values"))
    return op.Reshape(op.Transpose(mixed, perm=_HEADS_FIRST), pattern.ANY_VALUE, _outputs=["output"])


def _fits(_: MatchContext, scale: ir.Value, mask: ir.Value, **values: ir.Value) -> bool:
    def shape(value: ir.Value) -> tuple[object, ...]:
        return tuple(value.shape or ())

    flat = {shape(values[name]) for name in ("query", "key", "value", "output")}
    split = {shape(values[name]) for name in ("queries", "keys", "values")}
    if len(flat) > 1 or len(split) > 1 or scale.const_value is None or scale.const_value.size != 1:
        return False
    (states,), (heads,) = flat, split
    is_plain = len(states) == 3 and len(heads) == 4 and heads[:2] == states[:2] and isinstance(heads[2], int)
    return is_plain and shape(mask)[2:] == (states[1], states[1])


def _fused(op: RewriterContext, scale: ir.Value, mask: ir.Value, queries: ir.Value, **values: ir.Value) -> object:
    assert queries.shape is not None and scale.const_value is not None
    inputs = (values["query"], values["key"], values["value"], None, None, mask)
    settings = {"num_heads": queries.shape[2], "scale": scale.const_value.numpy().item()}
    return op.MultiHeadAttention(*inputs, **settings, _domain="com.microsoft")  # type: ignore[attr-defined]
