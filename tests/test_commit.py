"""A fault in the middle of a change leaves the model as it was or, without the memory for that, unusable."""

import copy
import itertools
import types

import psutil
import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_prune import (
    FisherConfig,
    GateConfig,
    MagnitudeConfig,
    PruningError,
    ReapConfig,
    SparseGPTConfig,
    apply_pruning,
    calibrate,
    finalize_pruning,
    pruning_report,
    restore_shapes,
)
from tests import families, tiny
from tests.test_faults import everything

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning", "ignore:Training ended")
ATOMS = {"sparsity": 0.4, "group_size": 8}
CASES = {
    **{
        f"atoms {layout}": ("qwen3_moe", FisherConfig(**ATOMS, layout=layout))
        for layout in ("masked", "compact", "portable")
    },
    **{
        f"units {layout}": ("llama", FisherConfig(sparsity=0.4, layout=layout))
        for layout in ("masked", "compact", "portable")
    },
    **{
        f"weights {layout}": ("llama", MagnitudeConfig(sparsity=0.5, layout=layout))
        for layout in ("masked", "compact", "portable")
    },
    "children": ("qwen3_moe", FisherConfig(**ATOMS, routing="child")),
    "listed atoms": ("switch_transformers", FisherConfig(**ATOMS)),
    "filters": ("resnet", FisherConfig(sparsity=0.4)),
    "experts portable": ("qwen3_moe", ReapConfig(sparsity=0.25, layout="portable")),
    "experts compact": ("granitemoe", ReapConfig(sparsity=0.25, exclude_modules=["layers.0"])),
    "solved 2:4": ("llama", SparseGPTConfig(structure="2:4", layout="compact")),
}


class NoMemory(TorchFunctionMode):
    """Fails the n-th operation that cuts, pads or zeroes a tensor."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.index_select, torch.Tensor.masked_fill_, torch.nn.functional.pad):
            self.left -= 1
            if not self.left:
                raise MemoryError
        return func(*args, **kwargs or {})


def assert_undone_until_it_succeeds(model, change):
    expected, before, logits = change(copy.deepcopy(model)), everything(model), tiny.logits(model)
    state, after_faults = tiny.snapshot(model), []
    for faults in itertools.count():
        try:
            with NoMemory(1 + faults + faults**2 // 3):
                change(model)
            break
        except MemoryError:
            assert tiny.same_state(model, state)
            assert torch.equal(tiny.logits(model), logits)
            after_faults.append(everything(model))
    assert faults > 1
    assert after_faults == [before] * faults
    assert tiny.same_state(model, expected.state_dict())
    assert pruning_report(model) == pruning_report(expected)


@pytest.mark.parametrize("case", CASES)
def test_a_commit_is_whole_or_undone(case):
    family, config = CASES[case]
    model = tiny.build(family) if family in tiny.FAMILIES else families.build(family)
    statistics = calibrate(model, config, [tiny.inputs(model)])
    assert_undone_until_it_succeeds(model, lambda model: apply_pruning(model, config, statistics))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {"structure": "head", "sparsity": 0.5}), ("llama", {"structure": "all", "flops": 0.4})],
)
def test_so_is_one_of_heads_and_sublayers(family, settings):
    model, config = tiny.build(family), FisherConfig(**settings)
    statistics = calibrate(model, config, tiny.token_ids())
    assert_undone_until_it_succeeds(model, lambda model: apply_pruning(model, config, statistics))


@pytest.mark.parametrize("structure", ["weight", "unit"])
def test_so_is_the_end_of_training(structure):
    model = apply_pruning(tiny.build("llama"), GateConfig(sparsity=0.5, structure=structure, keep_outputs=False))
    assert_undone_until_it_succeeds(model, finalize_pruning)


def test_so_is_restoring_the_shapes():
    model = apply_pruning(tiny.build("llama"), FisherConfig(sparsity=0.4), tiny.token_ids())
    assert_undone_until_it_succeeds(model, restore_shapes)


def test_earlier_masks_still_hold_after_an_undo():
    model = apply_pruning(tiny.build("llama"), MagnitudeConfig(sparsity=0.5))
    with pytest.raises(MemoryError), NoMemory(5):
        apply_pruning(model, MagnitudeConfig(sparsity=0.5, structure="unit"))
    model(tiny.token_ids(), labels=tiny.token_ids()).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert pruning_report(model).sparsity == 0.5


def test_without_memory_for_an_undo_the_model_refuses_to_run_or_save(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=1))
    model, config = tiny.build("llama"), MagnitudeConfig(sparsity=0.5, structure="unit")
    with pytest.raises(MemoryError), NoMemory(5):
        apply_pruning(model, config)
    for use in (tiny.logits, lambda model: model.save_pretrained(tmp_path)):
        with pytest.raises(PruningError, match="Load the model again"):
            use(model)
    assert not list(tmp_path.glob("*.safetensors"))
    assert pruning_report(apply_pruning(tiny.build("llama"), config)).sparsity == 0.5
