import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from hf_prune import RandomConfig, apply_pruning
from hf_prune.kernels import cpu_experts
from hf_prune.runtime.experts import CompactExperts
from tests import tiny

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def gate(x):
    first, second = x.chunk(2, dim=-1)
    return functional.silu(first) * second


def post_norm(outputs, expert_ids):
    return functional.rms_norm(outputs, outputs.shape[-1:], eps=1.0) * (1 + expert_ids[:, None] / 8)


def one_expert(module, expert, row):
    first, last = module.starts[expert : expert + 2]
    rows = slice(*((1 + module.has_gate) * atom for atom in (first, last)))
    projected = module.gate_up_proj[rows].double() @ row
    if module.down_proj_bias is None:
        output = module.gate(projected) @ module.down_proj[first:last].double()
    else:
        atoms = module.gate(projected + module.gate_up_proj_bias[rows])
        output = atoms @ module.down_proj[first:last].double() + module.down_proj_bias[expert]
    return post_norm(output[None], torch.tensor([expert]))[0] if module.post_norm else output


def token_by_token(module, x, index, weights):
    rows = [
        sum((w * one_expert(module, e, row) for e, w in zip(es, ws, strict=True) if e < module.num_experts), 0 * row)
        for row, es, ws in zip(x.double(), index.tolist(), weights.tolist(), strict=True)
    ]
    return torch.stack(rows)


@settings(max_examples=80)
@given(
    widths=st.lists(st.integers(1, 40), min_size=2, max_size=5),
    hidden=st.integers(1, 50),
    tokens=st.sampled_from([1, 2, 5, 100]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    grad=st.booleans(),
    gated=st.booleans(),
    biased=st.booleans(),
    normed=st.booleans(),
)
def test_every_path_equals_the_definition(widths, hidden, tokens, dtype, grad, gated, biased, normed):
    torch.manual_seed(0)
    atoms, rows = sum(widths), (1 + gated) * sum(widths)
    module = CompactExperts(
        torch.randn(rows, hidden) / hidden**0.5,
        torch.randn(atoms, hidden) / 6,
        widths,
        gate if gated else torch.cos,
        *((torch.randn(rows) / 2, torch.randn(len(widths), hidden)) if biased else ()),
        post_norm=post_norm if normed else None,
    )
    module, x = module.to(dtype), torch.randn(tokens, hidden).to(dtype)
    weights, index = torch.rand(tokens, len(widths) + 1).to(dtype).topk(2)  # the last index means "no expert"
    with torch.set_grad_enabled(grad):
        output = module(x, index, weights)
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    assert output.dtype == dtype
    torch.testing.assert_close(
        output.double(), token_by_token(module, x, index, weights), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", tiny.MOES)
def test_compact_has_the_logits_gradients_and_text_of_masked(family, device):
    masked, compact = (
        apply_pruning(
            tiny.build(family).to(device), RandomConfig(sparsity=0.4, structure="unit", group_size=5, layout=layout)
        )
        for layout in ("masked", "compact")
    )
    ids = tiny.token_ids().to(device)
    outputs = [model(ids, labels=ids) for model in (masked, compact)]
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits)
    for output in outputs:
        output.loss.backward()
    for (name, theirs), ours in zip(masked.named_parameters(), compact.parameters(), strict=True):
        if ".experts." in name:
            torch.testing.assert_close(ours.grad.norm(), theirs.grad.norm())
        else:
            torch.testing.assert_close(ours.grad, theirs.grad)
    texts = [model.generate(ids[:2, :4], max_new_tokens=8, do_sample=False) for model in (masked, compact)]
    assert torch.equal(*texts)


def test_decoding_takes_the_kernel_and_prefill_does_not(monkeypatch):
    model = apply_pruning(tiny.build("granitemoe"), RandomConfig(sparsity=0.5, structure="unit", group_size=4))
    sizes, decode = [], cpu_experts.decode
    monkeypatch.setattr(cpu_experts, "decode", lambda layer, x, *rest: sizes.append(len(x)) or decode(layer, x, *rest))
    with torch.inference_mode():
        model.generate(tiny.token_ids(1, 50), max_new_tokens=3, min_new_tokens=3)
    assert sizes == [1] * 4


@pytest.mark.parametrize(("limit", "fused"), [(torch.inf, True), (10.0, False)])
def test_only_a_plain_swiglu_is_fused_into_the_kernel(limit, fused):
    module = CompactExperts(torch.randn(12, 8) * 9, torch.randn(6, 8), [2, 4], lambda x: gate(x.clamp(max=limit)))
    x, index, weights = torch.randn(3, 8), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    module.probe_gate()
    assert module.is_swiglu == fused
    with torch.no_grad():
        torch.testing.assert_close(
            module(x, index, weights), token_by_token(module, x, index, weights).float(), rtol=1e-4, atol=1e-3
        )
