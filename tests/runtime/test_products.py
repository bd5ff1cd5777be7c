import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from hf_prune import MagnitudeConfig, apply_pruning, finalize_pruning
from hf_prune.kernels import attention, cpu_sparse, matmul
from hf_prune.runtime import sparse
from hf_prune.runtime.sparse import SparseLinear
from tests import tiny


def assert_as_good_as_rounding(result, x, matrix):
    exact = x.double() @ matrix.double()
    lengths = x.double().norm(dim=1, keepdim=True) * matrix.double().norm(dim=0)
    assert ((result.double() - exact).abs() <= exact.abs() * 2**-8 + lengths * 2**-13).all()


@pytest.mark.parametrize("rows", [1, 5, 50])
@pytest.mark.parametrize("size", [(3, 8), (300, 260), (260, 301)])
def test_emulated_products_have_the_values_and_gradients_of_fp32(monkeypatch, rows, size):
    monkeypatch.setattr(matmul, "_cpu_lacks", lambda dtype: dtype == torch.bfloat16)
    torch.manual_seed(0)
    narrow = [torch.randn(shape).bfloat16().requires_grad_() for shape in ((2, rows, size[1]), size, size[:1])]
    wide = [tensor.detach().float().requires_grad_() for tensor in narrow]
    with matmul.WideProducts():
        outputs = [functional.linear(*tensors) for tensors in (narrow, wide)]
        functional.linear(*narrow[:2]).relu_()
    direction = torch.randn_like(outputs[0])
    for output in outputs:
        output.backward(direction.to(output.dtype))
    for ours, theirs in zip(
        *([out, *(t.grad for t in ts)] for out, ts in zip(outputs, (narrow, wide), strict=True)), strict=True
    ):
        assert (ours.float() - theirs).norm() < 0.005 * theirs.norm()


def test_products_with_instructions_take_few_shapes_and_keep_their_values_and_gradients(monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_lacks", lambda dtype: False)
    monkeypatch.setattr(matmul, "_KERNEL_SIZE", 0)
    torch.manual_seed(0)
    matrix, shapes, multiply = torch.randn(8, 6).bfloat16().requires_grad_(), set(), torch.Tensor.__matmul__
    with monkeypatch.context() as patch, torch.no_grad():
        patch.setattr(torch.Tensor, "__matmul__", lambda x, y: shapes.add(len(x)) or multiply(x, y))
        assert all(matmul.product(matrix.new_ones(rows, 8), matrix).shape == (rows, 6) for rows in range(1025))
    assert 1 < len(shapes) <= 21
    for rows in (1, 16, 150):
        x, direction = torch.randn(rows, 8).bfloat16().requires_grad_(), torch.randn(rows, 6).bfloat16()
        ours, plain = (
            [y, *torch.autograd.grad(y, (x, matrix), direction)] for y in (matmul.product(x, matrix), x @ matrix)
        )
        torch.testing.assert_close(ours, plain)


def test_a_view_at_an_odd_offset_is_multiplied_too(monkeypatch):
    monkeypatch.setattr(matmul, "_cpu_lacks", lambda dtype: dtype == torch.bfloat16)
    x, matrix = torch.randn(1, 257).bfloat16()[:, 1:], torch.randn(256, 256).bfloat16().T
    assert_as_good_as_rounding(matmul.product(x, matrix), x, matrix)


@given(
    shape=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    outputs=st.integers(1, 140),
    density=st.sampled_from([0, 0.05, 0.3, 1]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    biased=st.booleans(),
)
def test_the_sparse_product_equals_the_dense_one(shape, outputs, density, dtype, biased):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(shape), torch.randn(outputs, shape[-1]), torch.randn(outputs)
    given = [tensor.to(dtype) for tensor in (x, weight * (torch.rand_like(weight) < density), bias)][: 2 + biased]
    expected = functional.linear(*(tensor.float() for tensor in given)).to(dtype)
    torch.testing.assert_close(cpu_sparse.linear(*given, *[None] * (not biased)), expected, atol=1e-4, rtol=0.01)


@pytest.fixture
def sparse_calls(monkeypatch):
    monkeypatch.setattr(sparse, "FEWEST_WEIGHTS", 1 << 16)
    calls, linear = [], cpu_sparse.linear
    monkeypatch.setattr(cpu_sparse, "linear", lambda x, *rest: calls.append(x.shape) or linear(x, *rest))
    return calls


def test_a_very_sparse_layer_takes_the_kernel_only_where_it_pays_and_follows_every_edit(sparse_calls):
    def pruned(sparsity):
        return apply_pruning(
            nn.Sequential(nn.Linear(256, 256)), MagnitudeConfig(sparsity=sparsity, target_modules=["0"])
        )[0]

    layer, x = pruned(0.9), torch.randn(64, 256)
    assert type(pruned(0.5)) is nn.Linear
    assert layer(x).requires_grad
    with torch.no_grad():
        layer(x[:8])
        assert not sparse_calls
        for twin in (layer, copy.deepcopy(layer)):
            twin.weight.data[3] = 1
            torch.testing.assert_close(twin(x), functional.linear(x, twin.weight, twin.bias))
        assert len(sparse_calls) == 2
        for exported in (
            torch.jit.script(layer),
            torch.fx.symbolic_trace(layer),
            torch.export.export(layer, (x,)).module(),
        ):
            torch.testing.assert_close(exported(x), layer(x))
    torch.save(layer, io.BytesIO())


@pytest.mark.parametrize("layout", ["compact", "masked"])
def test_a_very_sparse_checkpoint_takes_the_kernel_again(tmp_path, sparse_calls, layout):
    model = tiny.build("llama", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    apply_pruning(model, MagnitudeConfig(sparsity=0.9, scope="layer", layout=layout)).save_pretrained(tmp_path)
    loaded = tiny.load("llama", tmp_path)
    loaded = finalize_pruning(loaded) if layout == "masked" else loaded
    assert isinstance(loaded.model.layers[0].mlp.up_proj, SparseLinear)
    torch.testing.assert_close(tiny.logits(loaded, 4), model(**tiny.inputs(model, 4, 7)).logits, atol=1e-4, rtol=1e-4)
    assert len(sparse_calls) == 7


@given(
    queries=st.integers(1, 9),
    keys=st.integers(5, 90),
    size=st.sampled_from([1, 8, 50]),
    shared=st.sampled_from([1, 2]),
    scale=st.sampled_from([None, 0.1, 20]),
)
def test_attention_that_skips_hidden_keys_equals_torchs(queries, keys, size, shared, scale):
    torch.manual_seed(0)
    shapes = [(1, 2 * shared, queries, size), (1, 2, keys, size), (1, 2, keys, size + 3)]
    tensors, mask = [torch.randn(shape).bfloat16() for shape in shapes], torch.rand(1, 1, queries, keys) < 0.2
    mask[..., 3] = True
    options = {"attn_mask": mask, "scale": scale, "enable_gqa": True}
    expected = functional.scaled_dot_product_attention(*(tensor.float() for tensor in tensors), **options)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_FEWEST_VALUES", 0), patch.setattr(attention, "_VISIBLE_SHARE", 1)
        torch.testing.assert_close(attention._sparse_attention(*tensors, **options), expected.bfloat16())
        mask[..., 0, :] = False
        assert attention._sparse_attention(*tensors, **options) is None
