"""Attention under a mask that hides most keys."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .matmul import can_run_kernels, cpu_kernels

#: Up to this share of visible keys, passing over the hidden ones beats a product with them all.
_VISIBLE_SHARE = 0.4
_FEWEST_VALUES = 1 << 16


def _sparse_attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor | None:
    """Attention by the kernel, or None where it does not suit. A boolean mask must hide most keys."""
    mask = options.get("attn_mask")
    if (
        torch.is_grad_enabled()
        or options.get("dropout_p")
        or mask is None
        or not query.is_cpu
        or (query.dtype, mask.dtype, query.ndim) != (torch.bfloat16, torch.bool, 4)
        or mask.shape != (1, 1, query.shape[2], key.shape[2])
        or len(query) > 1
        or key.numel() < _FEWEST_VALUES
        or mask.count_nonzero() > _VISIBLE_SHARE * mask.numel()
        or not (mask.any(-1).all() and can_run_kernels())
    ):
        return None
    return cpu_kernels("cpu_attention").attend(query[0], key[0], value[0], mask[0, 0], options.get("scale"))[None]


class SparseAttention(TorchFunctionMode):
    """Within this context, and in this thread alone, such attention in bf16 on a CPU reads only the visible keys."""

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        is_attention = func is functional.scaled_dot_product_attention and len(args) == 3
        output = _sparse_attention(*args, **kwargs or {}) if is_attention else None
        return func(*args, **kwargs or {}) if output is None else output
