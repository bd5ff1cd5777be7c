"""Winning quality back after pruning, by a short distillation from the unpruned model."""

import contextlib
import dataclasses
import functools
import gc
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.pytorch_utils import Conv1D

from ..api import Model
from ..checkpoint.pretrained import load_model, with_pipeline
from ..engine.pending import warn_and_note
from ..engine.upkeep import restore_masks
from ..offloading.borrowing import was_offloaded
from ..record.history import new_record, read_record, write_record
from ..runtime.lora import has_adapters
from ..runtime.running import input_device, measuring
from ..runtime.sparse import SparseLinear
from ..runtime.undo import own_config
from ..structures import layers
from ..structures.weights import inner_layers
from ..support import internals
from ..support.errors import PruningError
from ..support.interrupts import uninterrupted
from ..support.sentence import pipeline_of, unwrapped
from ..support.shadows import allow_shadows, shadowed
from ..support.trimmed import trimming_digest
from .teacher import HealConfig, Teacher, Updates

#: The shares of the update that are tried, in turn.
_STRENGTHS = (1, 0.5, 0.25)


def heal(
    model: Model,
    teacher: Teacher | PreTrainedModel | str | os.PathLike[str],
    data: object = None,
    config: HealConfig | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Model:
    """Distil the unpruned model into the pruned one, in place, and return it. Shapes and zeros stay.

    The update is merged only if no domain's held-out samples get worse. After an error the model is as it was.

    Args:
        model: A pruned transformers model that gives logits.
        teacher: The unpruned model; its folder or Hub id; or a `Teacher`, which was made with its data.
        data: In any form that `calibration=` takes. Each source of a mix is a domain. Default: the default mix.
        config: Default: a `Teacher`'s own, or else `HealConfig()`.
        tokenizer: For text. Default: the one saved with the teacher.
    """
    whole, model, teacher = model, unwrapped(model), unwrapped(teacher)
    names = _adaptable_layers(model)
    if not isinstance(teacher, Teacher):
        teacher = _unpruned_model(teacher, model)
        _check_same_ids(model, trimming_digest(teacher))
        teacher = Teacher(teacher, data, config, tokenizer)
        gc.collect()  # a model that was loaded by name can go now
    elif data is not None or not isinstance(config, HealConfig | None):
        raise PruningError("A Teacher has its data already. Pass heal no other, and a HealConfig or none.")
    _check_same_ids(model, teacher.trimming_digest)
    config = dataclasses.replace(config or teacher.config)
    from .distilling import distil  # peft takes a while to import

    restore_masks(model)
    own_config(model)
    with measuring(model):
        before = [teacher.divergence(model, batches) for _, batches in teacher.held_out]
        updates = distil(model, names, teacher, config)
        strength, after = _best_strength(model, teacher, updates, before)
    with uninterrupted(), torch.no_grad():
        if strength:
            for layer, update in updates.items():
                layer.get_parameter("weight").copy_(_merged(layer, update, strength))
        _note(model, teacher, config, strength, before, after)
    return whole


def check_in_memory(model: nn.Module) -> None:
    if any(map(was_offloaded, model.modules())):
        raise PruningError("An offloaded model cannot be trained. Prune and save it, then load it whole to heal it.")


def _check_same_ids(model: nn.Module, teachers_digest: str | None) -> None:
    if trimming_digest(model) != teachers_digest:
        raise PruningError(
            "The teacher has other token ids than the model, because a vocabulary was trimmed. Trim it first, and let "
            "that model teach the one that is pruned from it."
        )


def _adaptable_layers(model: nn.Module) -> list[str]:
    if not isinstance(model, PreTrainedModel) or has_adapters(model):
        raise PruningError(f"Healing needs a transformers model without adapters, not this {type(model).__name__}.")
    if (record := read_record(model)) is None or record.pending:
        raise PruningError("Healing needs a model whose pruning is finished. Pass that first, and the teacher second.")
    check_in_memory(model)
    names = [
        name
        for name, layer in inner_layers(model)
        if type(layer) in (nn.Linear, SparseLinear, Conv1D, nn.Conv2d)
        and getattr(layer, "groups", 1) == 1
        and not name.endswith("mixer.out_proj")  # Mamba's kernels read this weight themselves
        and not layers.unusable(layer, "weight")
    ]
    if not names:
        raise PruningError(f"This {type(model).__name__} has no plain linear layer or convolution to adapt.")
    return names


def _unpruned_model(teacher: PreTrainedModel | str | os.PathLike[str], model: nn.Module) -> PreTrainedModel:
    if teacher is model:
        raise PruningError(
            "The teacher is the pruned model itself: apply_pruning works in place. Pass the unpruned model's name, or "
            "make a Teacher before pruning."
        )
    if isinstance(teacher, str | os.PathLike):
        teacher = load_model(os.fspath(teacher), device_map=input_device(model))
        return with_pipeline(teacher) if pipeline_of(model) else teacher
    return teacher


def _merged(layer: nn.Module, update: Callable[[], Tensor], strength: float) -> Tensor:
    weight = layer.get_parameter("weight")
    return torch.add(weight, update(), alpha=strength).to(weight.dtype)


@contextlib.contextmanager
def _as_if_merged(updates: Updates, strength: float) -> Iterator[None]:
    """Within this context each layer runs on its merged weight, rounding included, and none changes."""

    def forward(layer: nn.Module, own: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        with shadowed(layer, {"weight": _merged(layer, updates[layer], strength)}):
            return own(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        for layer in updates:
            allow_shadows(layer)
            replacement = functools.partial(forward, layer, internals.current_forward(layer))
            stack.enter_context(internals.replaced_forward(layer, replacement))
        yield


def _best_strength(
    model: nn.Module, teacher: Teacher, updates: Updates, before: list[float]
) -> tuple[float, list[float]]:
    """The first strength at which no domain is worse, or 0, and each domain's KL then."""
    for strength in _STRENGTHS:
        after: list[float] = []
        with _as_if_merged(updates, strength):
            for old, (_, batches) in zip(before, teacher.held_out, strict=True):
                if not (new := teacher.divergence(model, batches)) <= old:
                    break
                after.append(new)
            else:
                return strength, after
    return 0, before


def _note(
    model: nn.Module, teacher: Teacher, config: HealConfig, strength: float, before: list[float], after: list[float]
) -> None:
    record, names = new_record(model), [name for name, _ in teacher.held_out]
    samples = sum(len(batch.indices) for batch in teacher.training)
    tokens = sum(batch.tokens for batch in teacher.training)
    domains = [{"name": name, "before": old, "after": new} for name, old, new in zip(names, before, after, strict=True)]
    entry = {"step": len(record.configs) - 1, "samples": samples, "tokens": tokens, "strength": strength}
    record.healing.append({**entry, "config": dataclasses.asdict(config), "held_out": domains})
    if strength:
        changes = "; ".join(f"{row['name']} {row['before']:.3f} to {row['after']:.3f}" for row in domains)
        amount = f"{tokens:,} tokens" if tokens else f"{samples:,} samples"
        record.add_notes(f"It was healed by distillation on {amount}. KL on samples held out of those: {changes}.")
    else:
        warn_and_note(record, "Healing made held-out samples worse, and was left out. More data may help.")
    write_record(model, record)
