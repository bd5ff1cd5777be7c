"""Compact experts on an NVIDIA GPU: a fixed number of launches, none of which waits for the device."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from . import gpu_kernels
from .gpu_tiles import Tile, choose_tiles
from .packing import is_packed

_FEW_PAIRS, _PADDING = gpu_kernels.FEW_PAIRS.value, gpu_kernels.PADDING.value


@torch.compiler.assume_constant_result
def usable(device: torch.device) -> bool:
    """Whether the device is Ampere or newer, and Triton can launch on it."""
    return _usable(device)


@functools.cache
def _usable(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it builds its launcher with the system's C compiler, which fails in many ways
        warnings.warn(f"Triton cannot start, so compact experts run in a slow loop: {error}", stacklevel=1)
        return False
    return True


def forward(
    experts: Any, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor, limits: Tensor | None = None
) -> Tensor:
    """Run any number of tokens through compact experts, without gradients."""
    halves = 2 if experts.has_gate else 1
    if torch.compiler.is_compiling():  # calling an operator costs as much as a launch, so only the compiler does
        up, down, (starts, widest) = _up_operator, _down_operator, _layout(experts.widths, hidden.device)
    else:
        up, down, (starts, widest) = _up, _down, _cached_layout(experts.widths, hidden.device)
        experts.probe_gate()
    swiglu, index = experts.is_swiglu, top_k_index.contiguous()
    up_bias, down_bias = experts.gate_up_proj_bias, experts.down_proj_bias
    atoms, groups = up(hidden.contiguous(), experts.gate_up_proj, up_bias, index, starts, widest, halves, swiglu)
    if not swiglu:
        atoms = experts.gate(atoms).to(hidden.dtype).contiguous()
    if limits is not None:
        atoms = atoms * (torch.arange(widest, device=atoms.device) < limits.reshape(-1, 1))
    outputs = down(
        atoms, top_k_weights.contiguous(), hidden.shape[1], experts.down_proj, down_bias, index, groups, starts
    )
    return outputs.sum(1, dtype=hidden.dtype)


def _layout(widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Where each expert's atoms start, and the padded width of the widest."""
    starts = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32, device=device)
    return starts, -(-max(widths) // _PADDING) * _PADDING


_cached_layout = functools.cache(_layout)  # never evicted: a captured CUDA graph may still read an entry


def _launch(kernel: triton.JITFunction, tile: Tile, columns: int, pairs: int, experts: int, *arguments: object) -> None:
    """Start a program for each block of columns of as many tiles as any routing could need."""
    few = pairs <= _FEW_PAIRS
    tiles = pairs if few else min(pairs, pairs // tile.rows + experts + 1)
    groups = 0 if few else 1 << experts.bit_length()
    kernel[(tiles * -(-columns // tile.columns),)](
        *arguments, experts, groups, tile.rows, tile.columns, tile.depth, num_warps=tile.warps, num_stages=tile.stages
    )


def _block_bytes(matrix: Tensor) -> int:
    return matrix.shape[-1] if is_packed(matrix) else 0


def _up_outputs(
    hidden: Tensor, matrix: Tensor, bias: object, index: Tensor, starts: Tensor, widest: int, halves: int, swiglu: bool
) -> tuple[Tensor, Tensor]:
    pairs = index.numel()
    return hidden.new_empty(pairs, widest * (1 if swiglu else halves)), starts.new_empty(starts.numel() * (pairs + 1))


def _up(
    hidden: Tensor,
    matrix: Tensor,
    bias: Tensor | None,
    index: Tensor,
    starts: Tensor,
    widest: int,
    halves: int,
    swiglu: bool,
) -> tuple[Tensor, Tensor]:
    """Each pair's projection or, with `swiglu`, its activations; and the pairs grouped by expert."""
    out, groups = _up_outputs(hidden, matrix, bias, index, starts, widest, halves, swiglu)
    pairs, experts = index.numel(), starts.numel() - 1
    tile, _ = choose_tiles(pairs, experts, hidden)
    arguments = hidden, matrix, bias, out, index, groups, starts, pairs, widest, hidden.shape[1]
    with torch.cuda.device_of(hidden):
        if pairs > _FEW_PAIRS:
            block, warps = (1024, 4) if pairs <= 2048 else (4096, 16)
            gpu_kernels.group[(experts + 1,)](index, groups, pairs, experts, block, num_warps=warps)
        _launch(
            gpu_kernels.up,
            tile,
            halves * widest,
            pairs,
            experts,
            *arguments,
            _block_bytes(matrix),
            index.shape[1],
            halves,
            swiglu,
        )
    return out, groups


def _down_output(atoms: Tensor, weights: Tensor, hidden: int, *_: object) -> Tensor:
    return atoms.new_empty(*weights.shape, hidden)


def _down(
    atoms: Tensor,
    weights: Tensor,
    hidden: int,
    matrix: Tensor,
    bias: Tensor | None,
    index: Tensor,
    groups: Tensor,
    starts: Tensor,
) -> Tensor:
    """Each pair's weighted output, [tokens, top_k, hidden]."""
    out = _down_output(atoms, weights, hidden)
    (pairs, widest), experts = atoms.shape, starts.numel() - 1
    _, tile = choose_tiles(pairs, experts, atoms)
    arguments = atoms, matrix, bias, weights, out, index, groups, starts, pairs, widest, hidden, _block_bytes(matrix)
    with torch.cuda.device_of(atoms):
        _launch(gpu_kernels.down, tile, hidden, pairs, experts, *arguments)
    return out


def _operator(name: str, function: Callable[..., object], outputs: Callable[..., object]) -> Any:
    operator = torch.library.custom_op(
        f"hf_prune::{name}", function, mutates_args=(), tags=(torch.Tag.needs_exact_strides,)
    )
    operator.register_fake(outputs)
    return operator


_up_operator = _operator("experts_up", _up, _up_outputs)
_down_operator = _operator("experts_down", _down, _down_output)
