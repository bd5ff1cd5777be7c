"""The entry points."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from .calibration.processes import process_group
from .calibration.statistics import Statistics
from .config import PruningConfig, method_of
from .engine import pending
from .engine.job import PruningJob
from .engine.quantizing import quantize_in_place
from .engine.trimming import TrimmingJob
from .engine.upkeep import restore_masks
from .layouts.masked import make_masked
from .methods.during_training import TrainingConfig
from .record.history import read_record
from .runtime.lora import has_adapters, without_adapters
from .runtime.undo import whole_or_not_at_all
from .structures.structure import recorded_targets
from .support.errors import PruningError
from .support.sentence import unwrapped

Model = TypeVar("Model", bound=nn.Module)


def apply_pruning(
    model: Model,
    config: PruningConfig,
    calibration: object = None,
    tokenizer: object = None,
    *,
    distributed: bool = False,
) -> Model:
    """Prune the model in place, and return it. After an error it is as it was.

    `GateConfig`, `IMPConfig` and `GradualConfig` only prepare it: `PruningCallback` prunes it as it trains.

    Args:
        model: A `PreTrainedModel`, a `SentenceTransformer`, a `CrossEncoder`, or a plain module.
        config: The method and its settings.
        calibration: Data, in any form that `docs/calibration.md` lists, or what `calibrate` returned or saved.
            Default: a mix of web text, prose, maths and code from the Hub. Methods that need none ignore it.
        tokenizer: For text. Default: the one saved with the model. `structure="vocabulary"` needs it, and changes
            it in place.
        distributed: Share the calibration among torchrun's processes. Each must make this call, with the same data.
    """
    inner = unwrapped(model)
    config = _checked(inner, config)
    if isinstance(config, TrainingConfig):
        pending.begin(inner, config)
        return model
    trimming, others = config.in_two_steps()
    processes, texts = process_group(inner, distributed), calibration
    if trimming and others and isinstance(calibration, Iterator):
        texts, calibration = itertools.tee(calibration)
    with TrimmingJob(inner, trimming, texts, tokenizer).applied() if trimming else contextlib.nullcontext():
        if others:
            PruningJob(inner, others, calibration, tokenizer, processes).prune()
    return model


def calibrate(
    model: nn.Module,
    config: PruningConfig,
    calibration: object = None,
    tokenizer: object = None,
    *,
    distributed: bool = False,
) -> Statistics:
    """Return the statistics that the config needs, to pass as `calibration=` for any sparsity."""
    model = unwrapped(model)
    return PruningJob(
        model, _checked(model, config), calibration, tokenizer, process_group(model, distributed)
    ).statistics()


def finalize_pruning(model: Model) -> Model:
    """Fold gates and masks into the weights and apply the layout. Idempotent.

    One-shot methods and `PruningCallback` have done so already. On a masked checkpoint, which stock transformers
    loads without hf_prune, it makes the zeros last through training again.
    """
    if read_record(unwrapped(model)) is None:
        raise PruningError("This model has not been pruned. Call apply_pruning first.")
    base = without_adapters(unwrapped(model))
    if unfinished := pending.pending_of(base):
        unfinished.finish()
    restore_masks(base)
    return model


def restore_shapes(model: Model) -> Model:
    """Give a pruned model its original widths again, in place, so that it saves as a stock checkpoint.

    Each layer's kept units come first, and zeros fill the rest, so the outputs stay. Removed whole experts stay away.
    """
    inner = unwrapped(model)
    record = read_record(without_adapters(inner))
    if record is None:
        raise PruningError("This model has not been pruned, so it has its original shapes.")
    if has_adapters(model) or record.pending:
        raise PruningError("Call finalize_pruning, and merge any peft adapters, before restore_shapes.")
    with whole_or_not_at_all(inner, [slot.tensor for t in recorded_targets(inner) for slot in t.slots()], []):
        make_masked(inner, record)
        restore_masks(inner)
    return model


def quantize(model: Model, precision: str) -> Model:
    """Store a pruned model's matrices in "int8" or "int4", in place, and return it. After an error it is as it was.

    They stay packed in memory and on disk, compact experts included. Prune, heal and merge adapters first.
    """
    quantize_in_place(unwrapped(model), precision)
    return model


def _checked(model: nn.Module, config: PruningConfig) -> PruningConfig:
    """A copy of the config, validated again in case a field was set after construction."""
    if not isinstance(model, nn.Module):
        raise PruningError(f"Expected a loaded model, not a {type(model).__name__}.")
    if has_adapters(model):
        raise PruningError("The model has peft adapters. Prune before adding them, or merge them first.")
    method_of(config)
    try:
        json.dumps(config.to_dict())
    except TypeError as error:
        raise PruningError(
            f"A checkpoint records its {type(config).__name__}, so each field must be JSON: {error}."
        ) from error
    return dataclasses.replace(config)
