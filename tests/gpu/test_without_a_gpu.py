"""What can be checked of the GPU code on any machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hf_prune import GateConfig, MagnitudeConfig, PruningError, apply_pruning
from hf_prune.runtime.semi_structured import to_semi_structured
from hf_prune.runtime.stock import is_swiglu, own_gate
from tests import tiny
from tests.gpu import layers


def test_kernels_equal_the_reference_in_the_interpreter():
    pytest.importorskip("triton", minversion="3.7")  # before that, its interpreter fails under numpy 2.4
    result = subprocess.run(  # Triton reads the variable as it is imported
        [sys.executable, "-m", "tests.gpu.layers"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.split() == list(layers.KINDS)


def test_only_a_gate_that_equals_swiglu_is_fused():
    for activation in ("silu", "gelu"):
        experts = tiny.build("qwen3_moe", hidden_act=activation).model.layers[0].mlp.experts
        assert is_swiglu(own_gate(experts)) == (activation == "silu")
    assert not is_swiglu(lambda x: layers.swiglu(x.clamp(min=-60000)))
    assert not is_swiglu(lambda x: layers.swiglu(x.flip(-1)))


@pytest.mark.parametrize(
    ("config", "where", "message"),
    [
        (MagnitudeConfig(sparsity=0.5), torch.bfloat16, "no nn.Linear with 2:4"),
        (MagnitudeConfig(structure="2:4"), torch.float32, "bfloat16 or float16"),
        (MagnitudeConfig(structure="2:4"), torch.bfloat16, "only on a CUDA device"),
        (MagnitudeConfig(structure="2:4"), "meta", "offloaded"),
        (GateConfig(sparsity=0.5), torch.bfloat16, "Finalize"),
    ],
)
def test_semi_structured_refusals_change_nothing(config, where, message):
    model = apply_pruning(tiny.build("llama"), config).to(where)
    modules = list(model.modules())
    with pytest.raises(PruningError, match=message):
        to_semi_structured(model)
    assert list(model.modules()) == modules
