"""Compact experts on a GPU, against the reference forward."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from hf_prune.kernels.dispatch import choose_kernel
from hf_prune.runtime.routes import ChildRouting
from tests.gpu import layers

pytestmark = layers.needs_cuda
WIDTHS = [64, 1, 200, 17, 128, 333, 48]
#: With 3 choices of 7 experts, these reach each row of the table of tiles, with few pairs and with many.
TOKENS = (1, 2, 9, 21, 22, 60, 130, 250, 3000)


def by_kernel(layer, hidden, index, weights):
    assert choose_kernel(layer, hidden, index) is not None
    return layer(hidden, index, weights)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In this mode new tensors are full of NaN, so a value that is never written shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", layers.TOLERANCES, ids=str)
@pytest.mark.parametrize("kind", layers.KINDS)
def test_any_widths_equal_the_reference_and_repeat_exactly(kind, dtype):
    layer = layers.build(WIDTHS, 320, kind, dtype)
    for tokens in TOKENS:
        inputs = layers.route(layer, tokens, 3)
        assert torch.equal(layers.check(by_kernel, layer, *inputs), layers.check(by_kernel, layer, *inputs))


@pytest.mark.parametrize(("experts", "hidden", "top_k"), [(1, 1, 1), (5, 37, 2), (32, 1024, 8), (256, 256, 8)])
def test_other_shapes_equal_the_reference(experts, hidden, top_k):
    layer = layers.build([64 * (1 + expert % 4) for expert in range(experts)], hidden, dtype=torch.bfloat16)
    for tokens in (8, 32, 1100):
        layers.check(by_kernel, layer, *layers.route(layer, tokens, top_k))


@pytest.mark.parametrize("tokens", [20, 500])
def test_all_pairs_may_choose_one_expert_or_none(tokens):
    layer = layers.build(WIDTHS, 320, dtype=torch.bfloat16)
    hidden, index, weights = layers.route(layer, tokens, 3)
    layers.check(by_kernel, layer, hidden, torch.full_like(index, 5, dtype=torch.int32), weights.bfloat16())
    assert not layers.check(by_kernel, layer, hidden, torch.full_like(index, 7), weights).any()


def test_tiles_cut_to_a_smaller_shared_memory_equal_the_reference(monkeypatch):
    from hf_prune.kernels import gpu_tiles

    monkeypatch.setattr(gpu_tiles, "_fitted", lambda tiles, size, _: [gpu_tiles.fit(t, size, 99 << 10) for t in tiles])
    layer = layers.build(WIDTHS, 320, dtype=torch.bfloat16)
    for tokens in TOKENS:
        layers.check(by_kernel, layer, *layers.route(layer, tokens, 3))


@pytest.mark.parametrize("kind", ["swiglu", "clamped"])
@pytest.mark.parametrize("tokens", [2, 250])
@torch.no_grad()
def test_no_host_sync_and_a_graph_replays_on_other_routing(kind, tokens):
    layer = layers.build(WIDTHS, 320, kind, torch.bfloat16)
    inputs, others = layers.route(layer, tokens, 3), layers.route(layer, tokens, 3)
    layer(*inputs)
    with no_sync():
        expected = layer(*others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(*inputs)
    for tensor, other in zip(inputs, others, strict=True):
        tensor.copy_(other)
    graph.replay()
    assert torch.equal(output, expected)


@pytest.mark.parametrize("kind", layers.KINDS)
def test_compiles_whole_before_any_eager_call_and_for_any_number_of_tokens(kind):
    torch.compiler.reset()
    layer = layers.build(WIDTHS, 320, kind, torch.bfloat16)
    compiled = torch.compile(lambda layer, *inputs: layer(*inputs), fullgraph=True)
    for tokens in (2, 9, 250):
        layers.check(compiled, layer, *layers.route(layer, tokens, 3))


def test_child_routing_stops_part_of_the_way_through_an_expert():
    from hf_prune.kernels import gpu_experts

    def forward(layer, hidden, *ranked):
        return gpu_experts.forward(layer, hidden, *layer.child_routing(layer.widths, *ranked))

    layer = layers.build(WIDTHS, 320, dtype=torch.bfloat16)
    layer.child_routing = ChildRouting(top_k=1, group_size=16, full_width=336, normalises=True)
    hidden, index, weights = layers.route(layer, 60, 3)
    layers.check(forward, layer, hidden, index % len(WIDTHS), weights)


def test_a_gate_that_is_replaced_is_honoured():
    layer = layers.build(WIDTHS, 320, dtype=torch.bfloat16)
    inputs = layers.route(layer, 2, 3)
    layers.check(by_kernel, layer, *inputs)
    layer.gate = layers.clamped
    layers.check(by_kernel, layer, *inputs)


def test_what_the_kernels_cannot_do_goes_to_the_reference():
    layer = layers.build(WIDTHS, 320)
    hidden, index, weights = layers.route(layer, 2, 3)
    assert layer(hidden, index, weights).requires_grad
    with torch.no_grad():
        assert layer(hidden[:0], index[:0], weights[:0]).shape == (0, 320)
        assert choose_kernel(copy.deepcopy(layer).double(), hidden.double(), index) is None
        with torch.autocast("cuda", torch.bfloat16):
            assert choose_kernel(layer, hidden, index) is None
        normed = copy.deepcopy(layer)
        normed.post_norm = lambda outputs, experts: outputs / outputs.norm(dim=1, keepdim=True)
        assert choose_kernel(normed, hidden, index) is None
        layer.down_proj = nn.Parameter(layer.down_proj.T.contiguous().T)
        assert choose_kernel(layer, hidden, index) is None
