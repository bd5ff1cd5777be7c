"""Calling a method's function, and making its scores fit to rank."""

import functools
import math
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from ..calibration import coverage
from ..calibration.collect import Sums
from ..config import PruningConfig, method_of
from ..record.history import Record
from ..structures.base import Target, TargetSums
from ..support.errors import PruningError
from .budget import Scorer, Tokens


def run_method(config: PruningConfig, target: Target, sums: TargetSums) -> Tensor:
    """Call the config's method with a random state that depends only on the seed and the target, and check it."""
    device = target.slots()[0].tensor.device
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{config.seed} {target.name}".encode()))
        scores = method_of(config).score(target, {name: value.to(device) for name, value in sums.items()}, config)
    if not isinstance(scores, Tensor) or tuple(scores.shape) != target.shape:
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise PruningError(f"{config.method} must give {target.name} a tensor of shape {target.shape}, not {got}.")
    scores = scores.detach() if scores.is_floating_point() else scores.float()
    if not torch.stack(scores.aminmax()).isfinite().all():
        raise PruningError(f"{config.method} gave {target.name} NaN or infinite values.")
    return scores


def make_scorer(
    config: PruningConfig, targets: Sequence[Target], record: Record, sums: Sums, tokens: Tokens, spare_unseen: bool
) -> Scorer:
    """What was zeroed before goes first. Experts that got no token are typical ones, or with `spare_unseen` go last."""

    def raw(target: Target) -> Tensor:
        return run_method(config, target, sums.get(target.name, {}))

    stand_in = None
    if not all(all(counts) for counts in tokens.values()):
        stand_in = coverage.stand_in_scores(((t, raw(t), tokens[t.name]) for t in targets), spare_unseen)

    # Selection asks three times. One layer's scores are worth keeping; the whole model's would be too large.
    @functools.lru_cache(maxsize=1)
    def scorer(target: Target) -> Tensor:
        if not target.size:
            return torch.empty(0)
        scores = raw(target)
        if stand_in is not None:
            scores = coverage.fill_unseen(target, scores, tokens[target.name], stand_in)
        if record.history_of(target.name):
            alive = target.alive()
            scores = scores.to(alive.device).masked_fill(~alive, -math.inf)
        return scores

    return scorer
