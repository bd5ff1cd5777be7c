"""One calibration for several configs, kept in the cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..calibration.batches import describe_batches
from ..calibration.collect import united
from ..calibration.statistics import Statistics, as_statistics
from ..checkpoint.fingerprints import fingerprint, model_key
from ..config import PruningConfig
from ..engine.oneshot import OneShot
from ..methods.during_training import check_one_shot
from ..support.cache import Cache
from ..support.errors import PruningError


def calibrate_for_all(
    model: nn.Module, configs: Sequence[PruningConfig], calibration: Any, tokenizer: Any
) -> Callable[[Cache], Statistics | None]:
    """Refuse now any config or data that would fail. The function that is returned does the long work."""
    for config in configs:
        check_one_shot(config)
    saved = as_statistics(calibration)
    shots = [OneShot(model, config, saved or calibration, tokenizer) for config in configs]
    needy = [shot for shot in shots if shot.wanted]
    if saved or not needy:
        return lambda cache: saved
    # The methods' default amounts differ. All get the largest, so that they are compared on the same data.
    needy.sort(key=lambda shot: shot.config.calibration_samples or 0, reverse=True)
    first = needy[0].config
    if any(
        (config.calibration_length, config.seed) != (first.calibration_length, first.seed)
        or config.calibration_samples not in (first.calibration_samples, config.default_samples())
        for config in (shot.config for shot in needy)
    ):
        raise PruningError("Configs that share one calibration must agree in its samples, its length and their seed.")
    needy[0].check_data()
    return functools.partial(_statistics, needy)


def _statistics(shots: Sequence[OneShot], cache: Cache) -> Statistics:
    first, wanted = shots[0], united(*(shot.wanted for shot in shots))
    names = {target.name: set(statistics) for target, statistics in wanted.items()}
    key = ("statistics", model_key(first.model), [batch.inputs for batch in first.batches], names, first.config.seed)
    file = cache.path(key, ".safetensors")
    if not file.exists():
        Statistics(first.gather(wanted), fingerprint(first.model)).save_pretrained(file)
    statistics = Statistics.from_pretrained(file)
    statistics.data = describe_batches(first.batches, first.calibration)
    return statistics
