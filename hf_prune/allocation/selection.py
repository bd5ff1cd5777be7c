"""From scores and a budget to keep-masks. The lowest scores go first."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 18
_HALF = 1 << 15


def _keys(scores: Tensor) -> Iterator[Tensor]:
    """The scores, in cache-sized chunks, as int32 keys that sort as the scores do."""
    for chunk in scores.flatten().split(_CHUNK if scores.is_cpu else _CHUNK << 8):
        bits = chunk.float().view(torch.int32)
        yield bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _find_bin(histogram: Tensor, rank: int) -> tuple[int, int]:
    """The bin that holds the `rank`-th lowest value, counting from 1, and its rank within that bin."""
    totals = histogram.cumsum(0)
    index = int(torch.searchsorted(totals, rank))
    return index, rank - int(totals[index] - histogram[index])


def select_weights(scorers: Sequence[Callable[[], Tensor]], count: int) -> list[Tensor]:
    """Remove exactly `count` entries, of all the tensors together. Ties at the threshold go evenly spaced.

    The threshold comes from two histograms, of the high and then the low 16 bits of the scores. Nothing is sorted
    or concatenated, and as each scorer is called three times, only one tensor of scores exists at once.
    """

    def histogram(bins: Callable[[Tensor], Tensor]) -> Tensor:
        total = torch.zeros(2 * _HALF, dtype=torch.int64)
        for scorer in scorers:
            for keys in _keys(scorer()):
                total += torch.bincount(bins(keys), minlength=2 * _HALF).cpu()
        return total

    high, rank = _find_bin(histogram(lambda keys: (keys >> 16) + _HALF), count)
    fine = histogram(lambda keys: keys[keys >> 16 == high - _HALF] & 0xFFFF)
    low, ties_to_remove = _find_bin(fine, rank)
    threshold, ties, ties_seen = ((high - _HALF) << 16) + low, max(int(fine[low]), 1), 0
    masks = []
    for scorer in scorers:
        scores, parts = scorer(), []
        for keys in _keys(scores):
            keep = keys > threshold
            if ties_to_remove < ties:
                tied = (keys == threshold).nonzero()[:, 0]
                start = ties_seen * ties_to_remove % ties
                steps = start + torch.arange(len(tied), device=keys.device) * ties_to_remove
                keep[tied] = steps % ties + ties_to_remove < ties
                ties_seen += len(tied)
            parts.append(keep)
        masks.append(torch.cat(parts).view(scores.shape))
    return masks


def select_pattern(scores: Tensor, kept: int, run: int) -> Tensor:
    """Keep the best `kept` of every `run` consecutive entries of the last dimension."""
    runs = scores.reshape(-1, run)
    keep = torch.empty_like(runs, dtype=torch.bool)
    columns = runs.T.contiguous()
    for index, column in enumerate(columns):
        beaten_by = (columns[:index] >= column).sum(0) + (columns[index + 1 :] > column).sum(0)
        keep[:, index] = beaten_by < kept
    return keep.view(scores.shape)


def removable_groups(width: int, group_size: int, min_units: int | None) -> list[int]:
    """The sizes of the groups that an expert can lose, in the order that they go.

    Groups are cut from the best units down, so a short group is the first to go, and what is left is whole groups.
    """
    kept_groups = -(-(min_units or 1) // group_size)
    return [min(group_size, width - start) for start in range(0, width, group_size)][kept_groups:][::-1]


def nearest_prefix(sizes: Sequence[float], count: float) -> int:
    """How many of the groups, from the first, come nearest to `count` units."""
    totals = [0, *itertools.accumulate(sizes)]
    return min(range(len(totals)), key=lambda length: abs(totals[length] - count))


def select_units(
    scores: Sequence[Tensor], groups: Sequence[Sequence[int]], count: float, usage: Tensor | None = None
) -> list[Tensor]:
    """Remove the cheapest groups of all the experts together, as near to `count` units as whole groups come.

    `scores[e]` are the scores of expert `e` and `groups[e]` its `removable_groups`. A group costs its mean score,
    which ranks whole groups as their sum would, and does not favour a short one. With `usage`, a unit of expert `e`
    counts as `usage[e]` units, and the groups that cost least for what they count go.
    """
    orders = [expert.argsort(stable=True) for expert in scores]
    costs, sizes, owners, depths = [], [], [], []
    for owner, (expert, order, expert_groups) in enumerate(zip(scores, orders, groups, strict=True)):
        size = torch.tensor(expert_groups, dtype=torch.int64)
        members = torch.arange(len(size)).repeat_interleave(size)
        sums = torch.zeros(len(size), dtype=torch.float64).index_add_(
            0, members, expert[order[: len(members)]].double()
        )
        costs.append(sums / size)
        sizes.append(size)
        owners.append(torch.full_like(size, owner))
        depths.append(size.cumsum(0) / len(expert))
    by_depth = torch.cat(depths).argsort(stable=True)  # so that ties fall on all experts alike
    all_sizes, worth = torch.cat(sizes), 1 if usage is None else usage[torch.cat(owners)]
    ranking = by_depth[(torch.cat(costs) / worth)[by_depth].argsort(stable=True)]
    gone = ranking[: nearest_prefix((all_sizes * worth)[ranking].tolist(), count)]
    removed = torch.zeros(len(scores), dtype=torch.int64).index_add_(0, torch.cat(owners)[gone], all_sizes[gone])
    return [order.argsort() >= number for order, number in zip(orders, removed.tolist(), strict=True)]


def select_experts(scores: Sequence[Tensor], groups: Sequence[Sequence[int]], count: int) -> list[Tensor]:
    """The same for the whole experts of some layers, where a group takes one expert from each routing group."""
    orders, costs = [], []
    for layer, sizes in zip(scores, groups, strict=True):
        runs = layer.double().view(sizes[0] if sizes else 1, -1)
        values, order = runs.sort(dim=1, stable=True)
        orders.append((order + torch.arange(len(runs))[:, None] * runs.shape[1]).T.flatten())
        costs.append(values.mean(0).repeat_interleave(len(runs)))
    return [keep[order.argsort()] for keep, order in zip(select_units(costs, groups, count), orders, strict=True)]
