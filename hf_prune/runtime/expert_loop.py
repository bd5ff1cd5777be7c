"""The reference forward of a layer of experts: differentiable, for any widths, on any device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.matmul import product

#: `observe(expert, site, inputs, node)` returns the tensor to go on with in place of `node`. The sites are
#: "gate_up_proj" and "down_proj", where `node` is the product's output; "atoms", where it is the activations; and
#: "output", where it is the expert's whole output. At those two, `inputs` are the router's weights.
ExpertObserver = Callable[[int, str, Tensor, Tensor], Tensor]
#: `post_norm(outputs, expert_ids)`, for [rows, hidden] and [rows].
PostNorm = Callable[[Tensor, Tensor], Tensor]


class ExpertParts(NamedTuple):
    """Expert `e` has the matrices `gate_up[e]`, [rows, hidden], and `down[e]`, [width, hidden]."""

    gate_up: Sequence[Tensor]
    down: Sequence[Tensor]
    gate: Callable[[Tensor], Tensor]
    gate_up_bias: Sequence[Tensor] | None
    down_bias: Sequence[Tensor] | None
    post_norm: PostNorm | None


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


class _WeightsGradient(torch.autograd.Function):
    """Passes the atoms on, and finds the gradient of the router's weights from theirs.

    It holds where an expert's output is linear in its atoms, and spares keeping that output for the backward pass.
    Its derivatives, of any order, are those of `atoms * weights / weights.detach()`.
    """

    @staticmethod
    def forward(ctx: Any, atoms: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(atoms, weights)
        return atoms.view_as(atoms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        atoms, weights = ctx.saved_tensors
        products = (grad.to(weights.dtype) * atoms).sum(1, keepdim=True)
        divisors = torch.where(weights != 0, weights.detach(), torch.inf)
        if torch.is_grad_enabled():  # the factor is 1, but a second derivative needs its slope
            grad = (grad * (1 + (weights - weights.detach()) / divisors)).to(grad.dtype)
        return grad, products / divisors


def run_experts(
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    parts: ExpertParts,
    observe: ExpertObserver | None = None,
    limits: Tensor | None = None,
) -> Tensor:
    """Send each token through its experts and add up their weighted outputs in fp32.

    With `limits`, shaped like the index, each choice uses at most that many of its expert's atoms.
    """
    gate_up, down, gate, gate_up_bias, down_bias, post_norm = parts
    observe = observe or (lambda expert, site, inputs, node: node)
    choices = top_k_index.flatten()
    # Some routers mark "no expert" with an index past the last.
    counts = torch.bincount(choices, minlength=len(down)).tolist()[: len(down)]
    order = choices.argsort(stable=True)[: sum(counts)]
    tokens = order // top_k_index.shape[-1]
    total = torch.zeros_like(hidden, dtype=torch.promote_types(hidden.dtype, torch.float32))
    weights = top_k_weights.flatten()[order, None].to(total.dtype).split(counts)
    most_atoms = None if limits is None else limits.flatten()[order, None].split(counts)
    # One gather for all experts: the backward pass of each gather fills a tensor the size of `hidden`.
    inputs = hidden.index_select(0, tokens).split(counts)
    for expert, rows in enumerate(tokens.split(counts)):
        if not counts[expert]:
            continue
        x = inputs[expert]
        projected = observe(expert, "gate_up_proj", x, product(x, gate_up[expert].T))
        atoms = gate(projected if gate_up_bias is None else projected + gate_up_bias[expert])
        if most_atoms is not None:
            atoms = atoms * (torch.arange(atoms.shape[1], device=atoms.device) < most_atoms[expert])
        weight = weights[expert]
        atoms = observe(expert, "atoms", weight, atoms)
        if weight.requires_grad and down_bias is None and post_norm is None and atoms.dtype != torch.float16:
            atoms, weight = _WeightsGradient.apply(atoms, weight), weight.detach()
        output = observe(expert, "down_proj", atoms, product(atoms, down[expert]))
        if down_bias is not None:
            output = output + down_bias[expert]
        if post_norm is not None:
            output = post_norm(output, torch.full_like(rows, expert))
        output = observe(expert, "output", weight, output)
        total = _AddRows.apply(total, rows, output * weight)
    return total.to(hidden.dtype)
