"""Choosing a kernel for one call of a compact layer of experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .matmul import is_emulated

#: `kernel(experts, hidden, top_k_index, top_k_weights)` gives what the reference forward gives.
Kernel = Callable[[Any, Tensor, Tensor, Tensor], Tensor]
#: Up to this many tokens per expert, on average, streaming the weights beats a matrix product,
_DECODE_TOKENS = 4
#: and up to this many where the product would have to widen the weights first.
_DECODE_TOKENS_EMULATED = 32


def choose_kernel(experts: Any, hidden: Tensor, top_k_index: Tensor) -> Kernel | None:
    """The fastest kernel for this call, or None for the reference forward."""
    if _is_cpu_decode(experts, hidden, top_k_index):
        from . import cpu_kernels  # numba takes a while to import

        if cpu_kernels.usable():
            return cpu_kernels.decode
    return None


def _is_cpu_decode(experts: Any, hidden: Tensor, top_k_index: Tensor) -> bool:
    limit = _DECODE_TOKENS_EMULATED if is_emulated(experts.down_proj) else _DECODE_TOKENS
    return (
        hidden.is_cpu
        and 0 < top_k_index.numel() <= limit * experts.num_experts
        and experts.down_proj.dtype in (torch.bfloat16, torch.float32)
        and hidden.shape[1:] == experts.down_proj.shape[1:]
        and not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())
    )
