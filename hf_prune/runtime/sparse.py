"""Linear layers that skip their zeros, on a CPU and in inference, where that is faster."""

import torch
from torch import Tensor, nn

from ..kernels.matmul import can_run_kernels, cpu_kernels, is_emulated, is_plain

#: `scripts/benchmark_sparse.py` measures the speed-up around these bounds.
MOST_DENSITY, FEWEST_ROWS, FEWEST_WEIGHTS = 0.13, 32, 1 << 19
_SAMPLE = 2048


class SparseLinear(nn.Linear):
    """Its parameters are `nn.Linear`'s. The kernel finds the zeros anew in each call, so any change to them counts."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only a whole branch
            if _suits_kernel(input, self.weight):
                return cpu_kernels("cpu_sparse").linear(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


def _suits_kernel(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and (is_plain(x) and is_plain(weight))
        and (x.is_cpu and weight.is_cpu)
        and x.numel() >= FEWEST_ROWS * weight.shape[1]
        and (x.dtype, x.shape[-1]) == (weight.dtype, weight.shape[1])
        and (x.dtype == torch.float32 or (x.dtype == torch.bfloat16 and is_emulated(weight)))
        and not torch.is_autocast_enabled("cpu")
        and can_run_kernels()
        and _is_very_sparse(weight)
    )


def _is_very_sparse(weight: Tensor) -> bool:
    if weight.numel() < FEWEST_WEIGHTS or weight.is_meta or not weight.is_contiguous():
        return False
    sample = weight.detach().view(-1)[:: weight.numel() // _SAMPLE | 1]
    return int(sample.count_nonzero()) <= MOST_DENSITY * len(sample)


def skip_zeros(module: nn.Module) -> None:
    """Make a very sparse `nn.Linear` a `SparseLinear`, and leave any other module as it is."""
    if type(module) is nn.Linear and _is_very_sparse(module.weight):
        module.__class__ = SparseLinear
