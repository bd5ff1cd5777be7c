"""Random layers of compact experts, and their check against the reference. As a script: in Triton's interpreter."""

import copy

import pytest
import torch
from torch.nn import functional

from hf_prune.kernels.packing import BLOCK_BYTES, pack
from hf_prune.runtime.experts import CompactExperts, loop_forward

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
#: Of the error's norm over the result's. tf32 products would give 3e-4.
TOLERANCES = {torch.float32: 3e-6, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def swiglu(x):
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate) * up


def clamped(x):
    """Not zero at zero, and not symmetric."""
    gate, up = x.chunk(2, dim=-1)
    return gate.clamp(max=0.5).sigmoid() * (up + 1)


#: The gate, whether there are gate rows, and whether there are biases.
KINDS = {
    "swiglu": (swiglu, True, False),
    "clamped": (clamped, True, True),
    "ungated": (functional.softplus, False, True),
}


def build(widths, hidden, kind="swiglu", dtype=torch.float32, device="cuda", block=None):
    torch.manual_seed(0)
    gate, has_gate, biased = KINDS[kind]
    atoms = sum(widths)
    rows = atoms * (1 + has_gate)
    matrices = torch.randn(rows, hidden) / hidden**0.5, torch.randn(atoms, hidden) / 8
    biases = (torch.randn(rows), torch.randn(len(widths), hidden)) if biased else ()
    layer = CompactExperts(*matrices, widths, gate, *biases).to(device, dtype)
    for name in ("gate_up_proj", "down_proj") if block else ():
        setattr(layer, name, torch.nn.Parameter(pack(getattr(layer, name), block), requires_grad=False))
    return layer


def route(layer, tokens, top_k, size=None, dtype=None):
    """Uneven choices, with the two indices past the last expert among them. All three tensors have gaps."""
    like, choices = layer.down_proj, layer.num_experts + 2
    weights, index = (torch.rand(tokens, choices) + torch.rand(choices) / 2).to(like.device).topk(top_k + 1)
    hidden = torch.randn(tokens, 2 * (size or like.shape[1])).to(like.device, dtype or like.dtype)
    return hidden[:, ::2], index[:, :top_k], weights[:, :top_k]


@torch.no_grad()
def check(forward, layer, hidden, index, weights):
    expected = loop_forward(copy.deepcopy(layer).double(), hidden.double(), index, weights.double())
    output = forward(layer, hidden, index, weights)
    assert (output.dtype, output.shape) == (hidden.dtype, hidden.shape)
    errors = (output - expected).norm(dim=1)
    assert errors.max() <= TOLERANCES[hidden.dtype] * expected.norm(dim=1).max()
    return output


if __name__ == "__main__":
    from hf_prune.kernels import gpu_experts

    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN, so a value that is never written shows
    for kind in KINDS:
        for tokens, dtype in ((1, torch.float32), (70, torch.float16 if kind == "swiglu" else torch.float32)):
            layer = build([1, 70, 19], 40, kind, dtype, "cpu")
            check(gpu_experts.forward, layer, *route(layer, tokens, 2))
        print(kind)
    for block, kind, tokens in zip(BLOCK_BYTES, KINDS, (1, 40), strict=False):
        layer = build([1, 70, 19], 72, kind, device="cpu", block=block)
        check(gpu_experts.forward, layer, *route(layer, tokens, 2, 72, torch.float32))
    layer = build([3], 8, device="cpu")  # few pairs, but more of them for one expert than a tile holds
    check(gpu_experts.forward, layer, torch.randn(18, 8), torch.zeros(18, 1, dtype=torch.int32), torch.rand(18, 1))
