import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_prune.allocation.selection import removable_groups, select_pattern, select_units, select_weights

values = st.one_of(st.sampled_from([0.0, -0.0, 1.0, -torch.inf]), st.floats(width=32, allow_nan=False))


@given(st.lists(st.lists(values, min_size=1, max_size=40), min_size=1, max_size=4), st.floats(0, 1))
def test_weights_lose_exactly_the_lowest(lists, share):
    tensors = [torch.tensor(numbers) for numbers in lists]
    scores = torch.cat(tensors)
    count = round(share * len(scores))
    keep = torch.cat(select_weights([tensor.clone for tensor in tensors], count))
    assert torch.equal(scores[~keep].sort().values, scores.sort().values[:count])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_tensors_agree_with_sorting(dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(700, 500).to(dtype), torch.randn(1000).to(dtype)]
    scores = torch.cat([tensor.flatten() for tensor in tensors])
    keep = torch.cat([mask.flatten() for mask in select_weights([tensor.clone for tensor in tensors], 123_457)])
    assert torch.equal(scores[~keep].sort().values, scores.sort().values[:123_457])


def test_ties_fall_evenly_so_no_layer_is_wiped_out():
    masks = select_weights([torch.ones(100).clone, torch.ones(300).clone], 100)
    assert [int((~mask).sum()) for mask in masks] == [25, 75]


@given(st.integers(2, 8), st.integers(0, 99), st.data())
def test_patterns_keep_the_best_of_each_run(run, seed, data):
    kept = data.draw(st.integers(1, run - 1))
    scores = torch.randint(4, (3, 2 * run), generator=torch.Generator().manual_seed(seed)).float()
    keep = select_pattern(scores, kept, run)
    assert torch.equal(scores[keep].view(-1, kept).sort().values, scores.view(-1, run).sort().values[:, -kept:])


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 12), st.floats(0, 1))
def test_units_go_in_whole_groups_above_the_floor(widths, group_size, floor, share):
    scores = [torch.rand(width, generator=torch.Generator().manual_seed(width)) for width in widths]
    groups = [removable_groups(width, group_size, floor) for width in widths]
    count = round(share * sum(map(sum, groups)))
    masks = select_units(scores, groups, count)
    assert abs(sum(int((~mask).sum()) for mask in masks) - count) <= group_size / 2
    for expert, mask in zip(scores, masks, strict=True):
        assert mask.sum() >= min(floor, len(mask))
        assert mask.all() or (mask.sum() % group_size == 0 and expert[~mask].max() <= expert[mask].min())


def test_the_cheapest_groups_of_all_experts_go():
    scores = [torch.tensor([9.0, 1, 8, 2, 7, 6]), torch.tensor([5.0, 0, 4, 30, 20, 3])]
    masks = select_units(scores, [[2, 2], [2, 2]], 6)
    assert [expert[mask].tolist() for expert, mask in zip(scores, masks, strict=True)] == [[9, 8, 7, 6], [30, 20]]
