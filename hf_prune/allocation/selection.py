"""From scores and a budget to keep-masks. The lowest scores go first."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 18
_HALF = 1 << 15
#: The share of its atoms' scores that removing a whole expert costs, for the router's next choice makes up for some.
#: It was fitted on granite, with scripts/benchmark_moe_layouts.py --tuning.
REROUTED = 1 / 2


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
    scores: Sequence[Tensor],
    groups: Sequence[Sequence[int]],
    count: float,
    unit_costs: Tensor | None = None,
    lanes: Sequence[int] | None = None,
) -> list[Tensor]:
    """Remove the least harmful groups of all the experts together, as near to `count` units as whole groups come.

    `scores[e]` are the scores of expert `e` and `groups[e]` its `removable_groups`. A group's harm is its mean score,
    which ranks whole groups as their sum would, and does not favour a short one. With `unit_costs`, a unit of expert
    `e` counts as `unit_costs[e]` units, and the groups that do least harm for what they count go.
    """
    orders = list(map(removal_order, scores, lanes or [1] * len(scores)))
    harms, sizes, owners, depths = [], [], [], []
    for owner, (expert, order, expert_groups) in enumerate(zip(scores, orders, groups, strict=True)):
        size = torch.tensor(expert_groups, dtype=torch.int64)
        members = torch.arange(len(size)).repeat_interleave(size)
        sums = torch.zeros(len(size), dtype=torch.float64).index_add_(
            0, members, expert[order[: len(members)]].double()
        )
        harms.append(sums / size)
        sizes.append(size)
        owners.append(torch.full_like(size, owner))
        depths.append(size.cumsum(0) / max(len(expert), 1))
    by_depth = torch.cat(depths).argsort(stable=True)  # so that ties fall on all experts alike
    all_sizes, worth = torch.cat(sizes), 1 if unit_costs is None else unit_costs[torch.cat(owners)]
    ranking = by_depth[(torch.cat(harms) / worth)[by_depth].argsort(stable=True)]
    gone = ranking[: nearest_prefix((all_sizes * worth)[ranking].tolist(), count)]
    removed = torch.zeros(len(scores), dtype=torch.int64).index_add_(0, torch.cat(owners)[gone], all_sizes[gone])
    return [order.argsort() >= number for order, number in zip(orders, removed.tolist(), strict=True)]


def removal_order(scores: Tensor, lanes: int) -> Tensor:
    """Lowest first. The units form `lanes` equal runs, which take turns, as the routing groups of experts must."""
    within_lanes = scores.view(lanes, len(scores) // lanes).argsort(dim=1, stable=True)
    return (within_lanes + torch.arange(lanes)[:, None] * within_lanes.shape[1]).T.flatten()


def select_width(scores: Sequence[Tensor], width: int, lanes: int = 1) -> list[Tensor]:
    """Keep the best `width` units of every expert."""
    return [removal_order(expert, lanes).argsort() >= len(expert) - width for expert in scores]


def select_fewer_and_narrower(scores: Tensor, dropped: int, width: int, lanes: int) -> tuple[Tensor, float]:
    """From scores of [experts, atoms], remove `dropped` whole experts and narrow the rest. Also return the harm."""
    values, order = scores.double().sort(dim=1, descending=True, stable=True)
    lowest = float(values.nan_to_num(neginf=math.inf).min().clamp(max=0))
    totals = (values - lowest).clamp(min=0).cumsum(1)  # no harm is negative, and zeroed atoms do none
    narrowing, dropping = totals[:, -1] - totals[:, width - 1], REROUTED * totals[:, -1]
    [stays] = select_width([dropping - narrowing], len(scores) - dropped, lanes)
    return (stays[:, None] & (order.argsort(1) < width)).flatten(), float(narrowing.where(stays, dropping).sum())
