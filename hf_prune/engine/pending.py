"""Pruning that has begun and that training will finish: gates, IMP and gradual schedules."""

import copy
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoint.layout import extend_layout
from ..checkpoint.record import (
    SCHEDULE_PREFIX,
    new_record,
    original_sizes,
    read_record,
    recorded_targets,
    write_record,
)
from ..config import PruningConfig, method_of
from ..methods import GateConfig, GradualConfig, IMPConfig
from ..methods.during_training import TrainingConfig
from ..offloading.borrowing import is_offloaded
from ..runtime.zeros import release_zeros
from ..structures.base import Target
from ..structures.find import find_targets
from ..structures.gates import Gate, gates_of
from ..structures.listed import members_of
from ..support.errors import PruningError
from ..support.interrupts import uninterrupted
from ..support.state import Field
from .applying import apply_plan, check_layout, note_pruning
from .planning import Budget, Plan, run_method

_PENDING = Field["Pending"]("pending")


def begin(model: nn.Module, config: TrainingConfig) -> None:
    """Check the config against the model, attach gates if it has them, and mark the model as unfinished."""
    if any(map(is_offloaded, model.modules())):
        raise PruningError("An offloaded model cannot be trained. Load it into memory, or use a one-shot method.")
    targets = find_targets(model, config)
    if isinstance(config, GateConfig):  # a gate belongs to one tensor
        targets = members_of(targets)
    # IMP stops at the floors, however many rounds are asked for, and a penalty has no budget to check.
    clamp = isinstance(config, IMPConfig) or config.sparsity is None
    check_layout(model, targets, Budget(targets, config, original_sizes(model, targets), clamp))
    note_pruning(model, targets, config)
    write_record(model, {**new_record(model), "pending": True})
    if isinstance(config, GateConfig):
        for target in targets:
            Gate(target, 2.0 if config.keep_outputs else 1.0)
        extend_layout(model)
    Pending(model, config, targets)


def pending_of(model: nn.Module) -> "Pending | None":
    """The model's unfinished pruning. For a checkpoint from the middle of training, it is rebuilt from the record."""
    record = read_record(model) or {}
    if record.get("pending") and not _PENDING.get(model):
        last = len(record["configs"]) - 1
        targets = [target for target, row in recorded_targets(model) if row["step"] == last]
        Pending(model, PruningConfig.from_dict(record["configs"][last]), targets)
    return _PENDING.get(model)


class Pending:
    """Building one attaches it to the model."""

    def __init__(self, model: nn.Module, config: Any, targets: Sequence[Target]) -> None:
        self.model, self.config, self.targets = model, config, list(targets)
        #: Tensors that a schedule needs after a resume. They travel in the model's state dict.
        #: The first tells a finished model that such a state is not for it.
        self.tensors: dict[str, Tensor] = {"unfinished": torch.ones(1)}
        #: Whether the callback, or a hand-written loop that asks for the penalty, has taken charge.
        self.driven = False
        self._last_sum: float | None = None
        _PENDING.set(model, self)
        self._hooks = [
            model.register_forward_pre_hook(_check_driven),
            model.register_state_dict_post_hook(_save_tensors),
            model.register_load_state_dict_pre_hook(_load_tensors),
        ]

    def plan(self, sparsity: float) -> Plan:
        """The lowest scores now, up to `sparsity` or the floors."""
        config = copy.copy(self.config)
        config.sparsity = sparsity
        budget = Budget(self.targets, config, original_sizes(self.model, self.targets), clamp=True)
        return budget.select(lambda target: run_method(method_of(config).score, target, {}, config))

    def mask(self, plan: Plan) -> None:
        for target in self.targets:
            target.mask(plan[target.name])

    def closed_score(self) -> float:
        return math.log(self.config.threshold / (1 - self.config.threshold))

    def sparsity(self) -> float:
        """The share of the targets that is gone, zero, or behind a closed gate."""
        gates = {gate.target.name: gate for gate in gates_of(self.model)}
        kept = 0
        for target in self.targets:
            alive = target.alive()
            if target.name in gates:
                alive &= gates[target.name].scores() >= self.closed_score()
            kept += int(alive.count_nonzero())
        return 1 - kept / sum(original_sizes(self.model, self.targets).values())

    @uninterrupted()
    def finish(self) -> None:
        """Fold the gates, remove what is to go, and apply the layout."""
        record, gates = new_record(self.model), list(gates_of(self.model))
        if isinstance(self.config, GateConfig | GradualConfig):
            plan = self.plan(self.sparsity() if self.config.sparsity is None else self.config.sparsity)
        elif self.config.one_width and any(getattr(target, "routed", False) for target in self.targets):
            plan = self.plan(self.sparsity())  # atoms that died on their own must not leave the widths uneven
        else:
            plan = {target.name: target.alive() for target in self.targets}
        if not isinstance(self.config, IMPConfig) and (reached := self.sparsity()) < (self.config.sparsity or 0) - 0.05:
            warn_and_note(
                record, f"Training ended at {reached:.0%} sparsity. The rest went in one step, with no recovery."
            )
        if gates:
            scores = torch.cat([gate.scores().flatten().cpu() for gate in gates])
            record["gate_histogram"] = torch.histc(scores.sigmoid(), 100, 0, 1).long().tolist()
            if scores.min() >= self.closed_score() and self.config.sparsity is None:
                warn_and_note(record, self._why_none_closed(float(scores.min().sigmoid())))
        for gate in gates:
            gate.fold()
        for hook in self._hooks:
            hook.remove()
        _PENDING.set(self.model, None)
        del record["pending"]
        write_record(self.model, record)
        extend_layout(self.model)
        if self.config.structure == "unit" and self.config.layout != "masked":
            for target in self.targets:  # these zeros are about to leave
                for slot in target.slots():
                    release_zeros(slot.module, slot.attribute)
        apply_plan(self.model, self.targets, plan, self.config.layout)

    def _why_none_closed(self, lowest: float) -> str:
        if lowest == 0.5:
            why = "The gates never moved: they were not trained, or were frozen."
        elif not self.config.own_group:
            why = "With own_group=False they share the weights' small learning rate, and decay pulls them back to 0.5."
        else:
            why = (
                f"l1={self.config.l1:g} was too weak against the task's loss, or the run too short: raise l1 or "
                "gate_learning_rate, use an Adam-like optimizer, or give a target sparsity."
            )
        return f"No gate closed: the lowest is {lowest:.2f}, not under {self.config.threshold}. {why}"


def warn_and_note(record: dict[str, Any], message: str) -> None:
    """Say it now, and in every later report."""
    record["notes"].append(message)
    warnings.warn(message, stacklevel=3)


def _check_driven(model: nn.Module, args: Any) -> None:
    """Raise if the model has taken an optimizer step and nothing is pruning it."""
    pending = _PENDING.get(model)
    if not pending or pending.driven or not (model.training and torch.is_grad_enabled()):
        return
    gate = next(gates_of(model), None)
    watched = gate.parameter if gate else pending.targets[0].slots()[-1].tensor
    total = float(watched.detach().flatten()[:: watched.numel() // 4096 | 1].cpu().double().sum())
    if pending._last_sum not in (None, total):
        other_way = ", or add gate_penalty(model) to the loss in a loop of your own" if gate else ""
        raise PruningError(
            f"The model is training, and nothing drives its {type(pending.config).__name__}. "
            f"Pass callbacks=[PruningCallback()] to the Trainer{other_way}. finalize_pruning(model) ends the pruning."
        )
    pending._last_sum = total


def _save_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    if pending := _PENDING.get(model):
        state.update({prefix + SCHEDULE_PREFIX + name: tensor for name, tensor in pending.tensors.items()})


def _load_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if pending := _PENDING.get(model):
        pending.driven, pending._last_sum = False, None  # a resume may be another Trainer's
        for key in [key for key in state if key.startswith(prefix + SCHEDULE_PREFIX)]:
            pending.tensors[key.removeprefix(prefix + SCHEDULE_PREFIX)] = state.pop(key).clone()
