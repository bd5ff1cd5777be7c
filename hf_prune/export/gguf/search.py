"""Searching pruning and quantisation together for the least harmed file of a size. Quantisation alone competes too."""

import gc
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from transformers import PreTrainedModel
from transformers.utils import logging

from ...api import apply_pruning
from ...calibration.statistics import as_statistics
from ...checkpoint.companions import companions_of, save_companions
from ...config import PruningConfig
from ...config.amounts import size_in_bytes
from ...engine.job import PruningJob
from ...engine.sharing import calibrate_for_all
from ...report import pruning_report
from ...support.cache import Cache
from ...support.errors import PruningError
from ...support.tables import format_bytes
from ...training import Teacher, heal
from . import IMPORTANCE_SAMPLES
from .conversion import Conversion, checked_types, load_convertible
from .running import Predictions
from .search_results import Candidate, SizeSearch
from .texts import ChunkedText
from .tools import LlamaCpp

DEFAULT_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "IQ3_S"),
    *("IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"),
)


def search_sizes(
    name: str,
    load: Callable[[], PreTrainedModel],
    configs: Sequence[PruningConfig],
    sizes: Sequence[object],
    kinds: Sequence[str] | None,
    calibration: object,
    make_teacher: Callable[[PreTrainedModel], Teacher] | None,
    held_out: Mapping[str, object],
    samples: int,
    cache: Cache,
    folder: Path,
) -> SizeSearch:
    """For the unpruned model and each config, measure the largest type that fits each size.

    Args:
        name: The model's folder or Hub id. `load` gives a new copy of it to prune.
        calibration: Text for the pruning and for every importance matrix.
        make_teacher: If given, each pruned model is healed, by what this makes of the unpruned one.
        held_out: Texts by name. The lowest mean of their KLs from the unpruned model wins.
        samples: How many chunks to draw of each of those.
        folder: It gets the best file for each size.
    """
    result = SizeSearch({str(size).replace(" ", ""): _in_bytes(size) for size in sizes})
    if not held_out:
        raise PruningError("A search for a file size needs held-out text to measure KL on. Give --eval-text.")
    if as_statistics(calibration):
        raise PruningError("An importance matrix needs the calibration text itself. Statistics are not enough.")
    tools = LlamaCpp()
    types = checked_types(tools, kinds or DEFAULT_TYPES)
    model, tokenizer = load_convertible(name)
    importance = ChunkedText.drawn(model, tokenizer, calibration, IMPORTANCE_SAMPLES)
    texts = {domain: ChunkedText.drawn(model, tokenizer, data, samples) for domain, data in held_out.items()}
    companions = companions_of(model, with_processor=True)
    configs = _within_reach(model, configs, calibration, result.notes)
    del model
    calibrate = calibrate_for_all(load(), configs, calibration, tokenizer)
    teacher = make_teacher(load()) if make_teacher else None

    def measure(conversion: Conversion, method: str | None, sparsity: float) -> None:
        for kind in _largest_that_fit(conversion, types, list(result.sizes.values())):
            file = conversion.quantized(kind)
            harms = {domain: reference.divergence(file) for domain, reference in references.items()}
            result.candidates.append(candidate := Candidate(method, sparsity, kind, file.stat().st_size, harms))
            for size in result.sizes:
                if result.best(size) is candidate:
                    shutil.copyfile(file, folder / result.file_name(size))

    with tempfile.TemporaryDirectory(dir=folder) as work:
        unpruned = Conversion(tools, name, Path(work), importance)
        references = {d: Predictions(tools, unpruned.file, text, str(n)) for n, (d, text) in enumerate(texts.items())}
        measure(unpruned, None, 0)
        statistics = calibrate(cache, teacher.held_out_batches if teacher else [])
        del calibrate
        for config in logging.tqdm(configs, desc="Sweeping"):
            gc.collect()
            pruned = apply_pruning(load(), config, statistics)
            sparsity = pruning_report(pruned).sparsity
            if not sparsity or any((c.method, c.sparsity) == (config.method, sparsity) for c in result.candidates):
                continue  # whole blocks gave the same shape as before
            if teacher:
                heal(pruned, teacher)
            with tempfile.TemporaryDirectory(dir=work) as own:
                checkpoint = Path(own, Path(name).name)
                pruned.save_pretrained(checkpoint)
                save_companions(companions, tokenizer, checkpoint)
                del pruned
                measure(Conversion(tools, str(checkpoint), Path(own), importance), config.method, sparsity)
    if not result.candidates:
        largest = format_bytes(max(result.sizes.values()))
        raise PruningError(f"No file fits in {largest}. Allow a larger size, a smaller type or a higher sparsity.")
    return result


def _within_reach(
    model: PreTrainedModel, configs: Sequence[PruningConfig], calibration: object, notes: list[str]
) -> list[PruningConfig]:
    """The configs that the model allows. Each of the others gets a note."""
    allowed = []
    for config in configs:
        try:
            PruningJob(model, config, calibration, None)
            allowed.append(config)
        except PruningError as error:
            notes.append(f"Left out {config.method} at {config.sparsity:.0%}: {error}")
    if not allowed:
        raise PruningError(notes[0])
    return allowed


def _in_bytes(size: object) -> int:
    if not (isinstance(size, str) and (count := size_in_bytes(size))):
        raise PruningError(f'The size of a file is in bytes with their unit, as in "400MB", not {size!r}.')
    return int(count)


def _largest_that_fit(conversion: Conversion, kinds: Sequence[str], limits: Sequence[int]) -> list[str]:
    sizes = {kind: conversion.size_as(kind) for kind in kinds}
    fitting = ([kind for kind in kinds if sizes[kind] <= limit] for limit in limits)
    return list(dict.fromkeys(max(each, key=sizes.__getitem__) for each in fitting if each))
