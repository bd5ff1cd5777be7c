"""Winning quality back after pruning, by a short distillation from the unpruned model."""

import dataclasses
import gc
import os
import time

import torch
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..api import Model
from ..checkpoint.pretrained import load_model, with_pipeline
from ..engine.pending import warn_and_note
from ..engine.upkeep import restore_masks
from ..offloading.borrowing import was_offloaded
from ..record.history import JsonObject, new_record, read_record, write_record
from ..runtime.lora import has_adapters
from ..runtime.running import input_device, measuring
from ..runtime.undo import own_config
from ..support.errors import PruningError
from ..support.interrupts import uninterrupted
from ..support.sentence import pipeline_of, unwrapped
from ..support.trimmed import trimming_digest
from .distilling import distil
from .heal_config import HealConfig
from .students import Adapters, AllWeights, Student
from .teacher import Teacher

#: The shares of the update that are tried, in turn.
_STRENGTHS = (1, 0.5, 0.25)
_RANK = 16


@torch.inference_mode(False)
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
        model: A pruned transformers model, or a `SentenceTransformer`.
        teacher: The unpruned model; its folder or Hub id; or a `Teacher`, which was made with its data.
        data: In any form that `calibration=` takes. Each source of a mix is a domain. Default: the default mix.
        config: Default: a `Teacher`'s own, or else `HealConfig()`.
        tokenizer: For text. Default: the one saved with the teacher.
    """
    whole, model, teacher = model, unwrapped(model), unwrapped(teacher)
    _check_healable(model)
    if not isinstance(teacher, Teacher):
        teacher = _unpruned_model(teacher, model)
        _check_same_ids(model, trimming_digest(teacher))
        teacher = Teacher(teacher, data, config, tokenizer)
        gc.collect()  # a model that was loaded by name can go now
    elif data is not None or not isinstance(config, HealConfig | None):
        raise PruningError("A Teacher has its data already. Pass heal no other, and a HealConfig or none.")
    _check_same_ids(model, teacher.trimming_digest)
    config = dataclasses.replace(config or teacher.config)
    trains_all = config.rank is None and teacher.live and AllWeights.suits(model)
    student = AllWeights(model) if trains_all else Adapters(model, config.rank or _RANK)
    start = time.monotonic()
    restore_masks(model)
    own_config(model)
    with measuring(model):
        before = _distances(model, teacher)
        checks = (time.monotonic() - start) * (1 + len(_STRENGTHS))  # this one, and those at the end
        work = distil(model, student, teacher, config, max(config.seconds - teacher.seconds - checks, 1e-3))
        strength, after = _best_strength(model, teacher, student, before)
    with uninterrupted(), torch.no_grad():
        if strength:
            student.merge(strength)
        entry = {**dataclasses.asdict(work), "strength": strength, "trained": student.description}
        _note(model, teacher, entry | {"config": dataclasses.asdict(config)}, before, after)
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


def _check_healable(model: nn.Module) -> None:
    if not isinstance(model, PreTrainedModel) or has_adapters(model):
        raise PruningError(f"Healing needs a transformers model without adapters, not this {type(model).__name__}.")
    if (record := read_record(model)) is None or record.pending:
        raise PruningError("Healing needs a model whose pruning is finished. Pass that first, and the teacher second.")
    if record.quantization:
        raise PruningError("Packed weights cannot be trained. Heal the model first, and quantize it then.")
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise PruningError("Weights that were made under torch.inference_mode() cannot be trained. Prune outside it.")
    check_in_memory(model)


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


def _best_strength(
    model: nn.Module, teacher: Teacher, student: Student, before: list[float]
) -> tuple[float, list[float]]:
    """The strength that gains the most with no domain worse, or 0, and each domain's distance from the teacher then."""
    best: tuple[float, list[float]] = 0, before
    for strength in _STRENGTHS:
        with student.as_if_merged(strength):
            after = _distances(model, teacher)
        if all(new <= old for new, old in zip(after, before, strict=True)) and sum(after) < sum(best[1]):
            best = strength, after
        elif best[0]:
            break
    return best


def _distances(model: nn.Module, teacher: Teacher) -> list[float]:
    return [teacher.divergence(model, batches) for _, batches in teacher.held_out]


def _note(model: nn.Module, teacher: Teacher, entry: JsonObject, before: list[float], after: list[float]) -> None:
    record, names = new_record(model), [name for name, _ in teacher.held_out]
    domains = [{"name": name, "before": old, "after": new} for name, old, new in zip(names, before, after, strict=True)]
    record.healing.append({"step": len(record.configs) - 1, **entry, "held_out": domains})
    if entry["strength"]:
        changes = "; ".join(f"{row['name']} {row['before']:.3f} to {row['after']:.3f}" for row in domains)
        amount = f"{entry['tokens']:,} tokens" if entry["tokens"] else f"{entry['samples']:,} samples"
        distance = "KL" if teacher.gives_logits else "Half the squared distance of the outputs"
        record.add_notes(
            f"It was healed by distillation on {amount}, training {entry['trained']}. "
            f"{distance} on samples held out of those: {changes}."
        )
    else:
        warn_and_note(record, "Healing made held-out samples worse, and was left out. More data may help.")
    write_record(model, record)
