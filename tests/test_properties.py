"""What holds for any shape, sparsity, group size and dtype."""

import copy
import re
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_prune import PruningConfig, PruningError, apply_pruning, pruning_report
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::hf_prune.CoverageWarning")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}
sparsities = st.floats(0, 1, exclude_max=True)


@st.composite
def models(draw):
    """One layer, so that rounding cannot change a later layer's routing."""
    family, width = draw(st.sampled_from(["qwen3_moe", "granitemoe", "llama", "gpt2"])), draw(st.integers(2, 50))
    experts = draw(st.integers(2, 6))
    sizes = {
        "qwen3_moe": {"num_experts": experts, "moe_intermediate_size": width},
        "granitemoe": {"num_local_experts": experts, "intermediate_size": width},
        "llama": {"intermediate_size": width},
        "gpt2": {"n_inner": width},
    }[family]
    model, dtype = tiny.build(family, num_hidden_layers=1, **sizes), draw(st.sampled_from(list(TOLERANCES)))
    for parameter in model.parameters():  # `to` would also round the rotary frequencies, which a load makes anew
        parameter.data = parameter.data.to(dtype)
    model.set_experts_implementation("eager")  # stock grouped_mm refuses odd widths
    return family, model, width


def prune(model, **settings):
    return apply_pruning(copy.deepcopy(model), PruningConfig.from_dict(settings), tiny.token_ids(4, 12))


def assert_reloads(family, model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = tiny.load(family, folder)
        loaded.set_experts_implementation("eager")
        assert tiny.same_state(loaded, model.state_dict())
        assert torch.equal(tiny.logits(loaded), tiny.logits(model))
        assert pruning_report(loaded) == pruning_report(model)


@settings(max_examples=60)
@given(models(), st.sampled_from(["fisher", "heapr", "magnitude"]), sparsities, st.integers(1, 12), st.integers(1, 12))
def test_units_go_in_groups_above_the_floor_and_compact_equals_masked(case, method, sparsity, group_size, floor):
    family, model, width = case
    config = {"method": method, "structure": "unit", "sparsity": sparsity, "group_size": group_size, "min_units": floor}
    fewest = min(-(-floor // group_size) * group_size, width)
    try:
        compact = prune(model, **config)
    except PruningError as error:
        highest = float(re.search(r"highest possible sparsity is ([\d.]*\d)", str(error))[1])
        assert sparsity > highest == pytest.approx(1 - fewest / width, abs=2e-4)
        return
    masked, [row] = prune(model, **config, layout="masked"), pruning_report(compact).layers
    assert abs(row.size - row.kept - round(sparsity * row.size)) <= group_size / 2
    assert all(kept >= fewest and (kept == width or kept % group_size == 0) for kept in row.widths)
    assert pruning_report(masked).layers == [row]
    ours, expected = tiny.logits(compact).float(), tiny.logits(masked).float()
    assert (ours - expected).norm() <= TOLERANCES[model.dtype] * expected.norm()
    assert_reloads(family, compact)


@given(
    models(),
    st.sampled_from(["magnitude", "random", "fisher", "wanda"]),
    sparsities,
    st.sampled_from(["global", "layer"]),
)
def test_weights_lose_the_exact_count_and_bitmasks_reload(case, method, sparsity, scope):
    family, model, _ = case
    for parameter in model.parameters():
        parameter.data[parameter == 0] = 0.5  # so that each zero is pruning's
    config = {"method": method, "structure": "weight", "sparsity": sparsity, "scope": scope}
    compact, masked = (prune(model, **config, layout=layout) for layout in ("compact", "masked"))
    rows = pruning_report(compact).layers
    for pool in [rows] if scope == "global" else [[row] for row in rows]:
        assert sum(row.size - row.kept for row in pool) == round(sparsity * sum(row.size for row in pool))
    assert tiny.same_state(compact, masked.state_dict())
    assert pruning_report(compact).bytes_after <= pruning_report(masked).bytes_after
    assert_reloads(family, compact)
