"""Matrices in llama.cpp's Q8_0 and Q4_0, as bytes of shape [rows, blocks, bytes in a block].

A block holds 32 values of a row: a float16 scale, and then 32 signed bytes or 16 bytes of two values each. Their low
halves are the first 16 values and their high halves the rest, each plus 8. The `gguf` package does the rounding.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .matmul import can_run_kernels, cpu_kernels

BLOCK, SCALE_BYTES = 32, 2
BLOCK_BYTES = {"Q8_0": SCALE_BYTES + BLOCK, "Q4_0": SCALE_BYTES + BLOCK // 2}
#: So many values are converted at a time, to stay in the processor's cache.
CHUNK = 1 << 20


def is_packed(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.ndim == 3


def pack(matrix: Tensor, kind: str) -> Tensor:
    """Zeros fill up each row's last block. A matrix without storage gives one without storage."""
    import gguf

    rows, columns = matrix.shape
    packed = matrix.new_empty(rows, -(-columns // BLOCK), BLOCK_BYTES[kind], dtype=torch.uint8)
    if not matrix.is_meta:
        step = max(CHUNK // columns, 1)
        for part, target in zip(matrix.detach().split(step), packed.split(step), strict=True):
            values = functional.pad(part.to("cpu", torch.float32), (0, -columns % BLOCK)).contiguous().numpy()
            target.copy_(torch.from_numpy(gguf.quantize(values, gguf.GGMLQuantizationType[kind])).view_as(target))
    return packed


def unpack(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    if suits_cpu_kernels(packed):
        return cpu_kernels("cpu_packed").unpack(packed)[:, :columns].to(dtype)
    return reference_unpack(packed)[:, :columns].to(dtype)


def reference_unpack(packed: Tensor) -> Tensor:
    """In float32, on any device."""
    scales, codes = packed[..., :SCALE_BYTES].contiguous().view(torch.float16).float(), packed[..., SCALE_BYTES:]
    if packed.shape[-1] == BLOCK_BYTES["Q8_0"]:
        return (codes.to(torch.int8) * scales).flatten(1)
    return ((torch.cat([codes & 15, codes >> 4], dim=-1).to(torch.int8) - 8) * scales).flatten(1)


def suits_cpu_kernels(packed: Tensor) -> bool:
    return (
        packed.is_cpu and type(packed) in (Tensor, torch.nn.Parameter) and packed.is_contiguous() and can_run_kernels()
    )
