"""Running a float32 model's linear layers in bfloat16, for passes whose results are estimates anyway.

On a CPU with bfloat16 instructions that is about three times as fast. Everything between the layers stays in float32.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .matmul import has_fast_bfloat16, is_plain, product

#: With fewer weights or rows than these, converting costs more than it saves.
_FEWEST_WEIGHTS, _FEWEST_ROWS = 1 << 16, 32


def rounded_products(model: nn.Module) -> AbstractContextManager[object]:
    """Within this context, and in this thread alone, large float32 linear layers round their operands."""
    is_faster = has_fast_bfloat16(torch.device("cpu")) and any(map(_is_worth_rounding, model.parameters()))
    return _RoundedProducts() if is_faster else contextlib.nullcontext()


def _is_worth_rounding(weight: Tensor) -> bool:
    is_large_matrix = weight.ndim == 2 and weight.numel() >= _FEWEST_WEIGHTS
    return is_large_matrix and weight.is_cpu and weight.dtype == torch.float32 and is_plain(weight)


def _rounded(x: Tensor, matrix: Tensor) -> Tensor:
    result = product(x.bfloat16().reshape(-1, len(matrix)), matrix.bfloat16())
    return result.view(*x.shape[:-1], -1).float()


class _RoundedProduct(torch.autograd.Function):
    """`x @ matrix` for a matrix that needs no gradient. It keeps no copy of the matrix for the backward pass."""

    @staticmethod
    def forward(ctx: BackwardCFunction, x: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(matrix)
        return _rounded(x, matrix)

    @staticmethod
    def backward(ctx: BackwardCFunction, gradient: Tensor) -> tuple[Tensor, None]:
        return _rounded(gradient, ctx.saved_tensors[0].T), None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.requires_grad or not _is_worth_rounding(weight) or input.numel() < _FEWEST_ROWS * weight.shape[1]:
        return functional.linear(input, weight, bias)
    output = _RoundedProduct.apply(input, weight.T)
    return output if bias is None else output.add_(bias)


class _RoundedProducts(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        return (_linear if func is functional.linear else func)(*args, **(kwargs or {}))
