"""Half-precision products on CPUs.

Without instructions for them, torch's bf16 and fp16 products are many times slower than converting the operands first.
With them, each new shape has a cost of its own.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CPU_FEATURES = {torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"), torch.float16: ("amx_fp16", "fp16_arith")}
_WIDENED_WHOLE = (functional.scaled_dot_product_attention, torch.matmul, torch.addmm, torch.conv1d, torch.conv2d)
#: Up to this many rows, reading a matrix as it is stored beats converting it.
STREAMED_ROWS = 18
#: Smaller matrices, routers among them, are not worth a kernel.
_KERNEL_SIZE = 1 << 16
_FEWEST_ROWS = 16


@functools.cache
def _cpu_lacks(dtype: torch.dtype) -> bool:
    return dtype in _CPU_FEATURES and not any(torch.cpu.get_capabilities().get(name) for name in _CPU_FEATURES[dtype])


def is_emulated(tensor: Tensor) -> bool:
    """Whether the tensor's device lacks instructions for products in its dtype."""
    return tensor.is_cpu and _cpu_lacks(tensor.dtype)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and not _cpu_lacks(torch.bfloat16)


@functools.cache
def cpu_kernels(name: str) -> ModuleType:
    return importlib.import_module(f".{name}", __package__)  # late, because numba takes a while to import


def can_run_kernels() -> bool:
    """False also where torch records operations, and would miss a kernel."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and cpu_kernels("cpu_threads").usable()


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read its memory in words of 4 bytes. A sharded or quantized one it cannot."""
    if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return not tensor.is_cpu or torch.compiler.is_compiling() or tensor.storage_offset() * tensor.itemsize % 4 == 0


def _suits_streaming(x: Tensor, matrix: Tensor) -> bool:
    return (
        x.dtype == matrix.dtype == torch.bfloat16
        and 0 < x.numel() <= STREAMED_ROWS * len(matrix)
        and x.shape[-1] == len(matrix)
        and len(matrix) % 2 == 0
        and matrix.numel() >= _KERNEL_SIZE
        and can_run_kernels()
        and (is_plain(x) and is_plain(matrix))
        and matrix.T.is_contiguous()
    )


def _is_built_for_each_shape(x: Tensor, matrix: Tensor) -> bool:
    """Whether oneDNN takes the product. It builds code for each new shape, and keeps that of 1,024 shapes."""
    return (
        x.is_cpu
        and x.dtype == matrix.dtype == torch.bfloat16
        and x.ndim == 2
        and not (torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"))
        and is_plain(matrix)
        and matrix.numel() >= _KERNEL_SIZE
    )


def _padded_product(x: Tensor, matrix: Tensor) -> Tensor:
    """With its rows rounded up to one of a few counts, for an expert gets another number of tokens in each pass."""
    step = max(1 << len(x).bit_length() >> 3, _FEWEST_ROWS)
    missing = -len(x) % step
    return (torch.cat([x, x.new_zeros(missing, x.shape[1])]) @ matrix)[: len(x)] if missing else x @ matrix


def _converted_product(x: Tensor, matrix: Tensor) -> Tensor:
    if not is_emulated(matrix):
        return _padded_product(x, matrix)
    if _suits_streaming(x, matrix):
        return cpu_kernels("cpu_experts").stream(x.reshape(-1, len(matrix)), matrix).view(*x.shape[:-1], -1)
    return (x.float() @ matrix.float()).to(x.dtype)


class _WideProduct(torch.autograd.Function):
    """`x @ matrix`, keeping only the narrow operands for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, matrix)
        return _converted_product(x, matrix).detach()  # a view could not be changed in place later

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, matrix = ctx.saved_tensors
        grad_x = product(grad, matrix.T) if ctx.needs_input_grad[0] else None
        grad_matrix = None if x is None else product(x.reshape(-1, x.shape[-1]).T, grad.reshape(-1, grad.shape[-1]))
        return grad_x, grad_matrix


def product(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix`, by the faster route for the device."""
    if not (is_emulated(matrix) or _is_built_for_each_shape(x, matrix)):
        return x @ matrix
    return _WideProduct.apply(x, matrix) if torch.is_grad_enabled() else _converted_product(x, matrix)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = product(input, weight.T)
    return output if bias is None else output + bias


class WideProducts(TorchFunctionMode):
    """Within this context, and in this thread alone, a model's emulated products are converted."""

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) > 1 and is_emulated(args[1]):
            return _linear(*args, **kwargs)
        if func in _WIDENED_WHOLE and args and is_emulated(args[0]):
            dtype = args[0].dtype

            def widen(value: object) -> object:
                return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

            return func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}).to(dtype)
        return func(*args, **kwargs)
