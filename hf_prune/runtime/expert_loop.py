"""The reference forward of a layer of experts: differentiable, for any widths, on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .matmul import product

#: `observe(expert, site, inputs, node)` returns the tensor to go on with in place of `node`. The sites are
#: "gate_up_proj" and "down_proj", where `node` is the product's output, and "atoms", where it is the activations.
ExpertObserver = Callable[[int, str, Tensor, Tensor], Tensor]


def _ignore(expert: int, site: str, inputs: Tensor, node: Tensor) -> Tensor:
    return node


class _AddRows(torch.autograd.Function):
    """`total.index_add_(0, rows, values)`, which would keep all of `values` for the backward pass."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.mark_dirty(total)
        return total.index_add_(0, rows, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad.index_select(0, *ctx.saved_tensors)


def run_experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    gate: Callable[[Tensor], Tensor],
    observe: ExpertObserver | None = None,
) -> Tensor:
    """Send each token through its experts and add up their weighted outputs in fp32.

    Expert `e` has the matrices `gate_up[e]`, [2 x width, hidden], and `down[e]`, [width, hidden].
    """
    observe = observe or _ignore
    choices = top_k_index.flatten()
    order = choices.argsort(stable=True)
    counts = torch.bincount(choices, minlength=len(down)).tolist()
    tokens = order // top_k_index.shape[-1]
    total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
    weights = top_k_weights.flatten()[order, None].to(total.dtype).split(counts)
    # One gather for all experts: the backward pass of each gather fills a tensor the size of `hidden`.
    inputs = hidden.index_select(0, tokens).split(counts)
    for expert, rows in enumerate(tokens.split(counts)[: len(down)]):
        if not counts[expert]:
            continue
        x = inputs[expert]
        atoms = gate(observe(expert, "gate_up_proj", x, product(x, gate_up[expert].T)))
        atoms = observe(expert, "atoms", atoms, atoms)
        output = observe(expert, "down_proj", atoms, product(atoms, down[expert]))
        total = _AddRows.apply(total, rows, output * weights[expert])
    return total.to(hidden.dtype)
