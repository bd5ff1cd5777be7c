"""Choosing a kernel for one call of a compact layer of experts."""

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .matmul import STREAMED_ROWS, can_run_kernels, cpu_kernels, is_emulated, is_plain
from .packing import BLOCK, is_packed

#: `kernel(experts, hidden, top_k_index, top_k_weights, limits)` gives what the reference forward gives.
Kernel = Callable[[Any, Tensor, Tensor, Tensor, Tensor | None], Tensor]
#: Up to this many tokens per expert, on average, streaming the weights beats a matrix product that converts nothing.
_DECODE_TOKENS = 8
#: The GPU kernels run only if this environment variable is 1: see `docs/gpu.md`.
GPU_SWITCH = "HF_PRUNE_GPU_KERNELS"
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def choose_kernel(experts: Any, hidden: Tensor, top_k_index: Tensor) -> Kernel | None:
    """The fastest kernel for this call, or None for the reference forward."""
    if _is_cpu_decode(experts, hidden, top_k_index):
        return cpu_kernels("cpu_experts").decode
    if _is_gpu_inference(experts, hidden, top_k_index):
        from . import gpu_experts  # Triton takes a while to import

        if gpu_experts.usable(hidden.device):
            return gpu_experts.forward
    return None


def _is_cpu_decode(experts: Any, hidden: Tensor, top_k_index: Tensor) -> bool:
    limit = STREAMED_ROWS if is_emulated(hidden) else _DECODE_TOKENS
    return (
        hidden.is_cpu
        and 0 < top_k_index.numel() <= limit * experts.num_experts
        and hidden.dtype in (torch.bfloat16, torch.float32)
        and hidden.shape[-1] % (BLOCK if is_packed(experts.down_proj) else 2) == 0
        and is_plain(hidden)
        and _has_rows_like(experts, hidden)
        and not torch.is_grad_enabled()
        and can_run_kernels()
    )


def _is_gpu_inference(experts: Any, hidden: Tensor, top_k_index: Tensor) -> bool:
    return (
        hidden.is_cuda
        and _HAS_TRITON
        and os.environ.get(GPU_SWITCH) == "1"
        and not (torch.is_grad_enabled() or torch.jit.is_tracing())
        and top_k_index.numel() > 0
        and top_k_index.shape[:-1] == hidden.shape[:-1]
        and hidden.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and not (torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") != hidden.dtype)
        and experts.post_norm is None
        and _has_rows_like(experts, hidden)
    )


def _has_rows_like(experts: Any, hidden: Tensor) -> bool:
    """Whether a kernel can read both matrices as rows like those of `hidden`."""
    for matrix in (experts.gate_up_proj, experts.down_proj):
        if is_packed(matrix):
            has_same_rows = matrix.shape[1] == -(-hidden.shape[1] // BLOCK)
        else:
            has_same_rows = is_plain(matrix) and (matrix.dtype, matrix.shape[1:]) == (hidden.dtype, hidden.shape[1:])
        if not (has_same_rows and matrix.device == hidden.device and matrix.is_contiguous()):
            return False
    return True
