"""One calibration for several configs, kept in the cache."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import nn

from ..calibration.batches import Batch
from ..calibration.collect import united
from ..calibration.source import FromData
from ..calibration.statistics import Statistics, as_statistics
from ..checkpoint.fingerprints import fingerprint, model_key
from ..config import PruningConfig
from ..methods.during_training import check_one_shot
from ..support.cache import Cache
from ..support.errors import PruningError
from .job import PruningJob


def calibrate_for_all(
    model: nn.Module, configs: Sequence[PruningConfig], calibration: object, tokenizer: object
) -> Callable[[Cache, Sequence[Batch]], Statistics | None]:
    """Refuse now any config or data that would fail.

    The function that is returned does the long work. It takes the cache, and any samples to leave out.
    """
    for config in configs:
        check_one_shot(config)
    saved = as_statistics(calibration)
    jobs = [PruningJob(model, config, saved or calibration, tokenizer) for config in configs]
    readers = [job for job in jobs if job.has_data]
    if saved or not readers:
        for job in jobs:
            job.check_data()
        return lambda cache, held_out: saved
    # A job that only counts its costs on the data has no say in the draw, unless all are such.
    readers = [job for job in readers if job.wanted] or readers
    # The methods' default amounts differ. All get the largest, so that they are compared on the same data.
    largest = max((job.request.sampling for job in readers), key=lambda sampling: sampling.samples)
    for job in readers:
        own = job.request.sampling
        is_default = own.samples in (
            job.request.config.default_samples(),
            job.request.config.samples_for(model, job.targets),
        )
        if (own.length, own.seed) != (largest.length, largest.seed) or not (
            is_default or own.samples == largest.samples
        ):
            raise PruningError("Configs that share one calibration must agree in its samples, length and seed.")
    source = FromData(model, calibration, tokenizer, largest)
    for job in jobs:
        job.source = source
        job.check_data()
    wanted = united(*(job.wanted for job in jobs))

    def statistics(cache: Cache, held_out: Sequence[Batch]) -> Statistics:
        source.leave_out(held_out)
        names = {target.name: set(statistics) for target, statistics in wanted.items()}
        key = ("statistics", model_key(model), [batch.inputs for batch in source.batches], names, largest.seed)
        if not (file := cache.path(key, ".safetensors")).exists():
            Statistics(source.sums(wanted), fingerprint(model)).save_pretrained(file)
        return dataclasses.replace(Statistics.from_pretrained(file), data=source.describe(), batches=source.batches)

    return statistics
