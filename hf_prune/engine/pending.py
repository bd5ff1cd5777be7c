"""Pruning that has begun and that training will finish: gates, IMP and gradual schedules."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..allocation.plan import Plan
from ..config import PruningConfig, Request
from ..layouts.stored import update_stored_shapes
from ..methods import GateConfig, GradualConfig, IMPConfig
from ..methods.during_training import TrainingConfig
from ..offloading.borrowing import is_offloaded
from ..record.history import SCHEDULE_PREFIX, Record, new_record, read_record
from ..runtime.undo import undone_on_error
from ..runtime.zeros import release_zeros
from ..structures.base import Target
from ..structures.gates import Gate, gates_of
from ..structures.structure import recorded_targets
from ..support.errors import PruningError
from ..support.state import Field
from .budget import SparsityBudget
from .commit import commit, start_record
from .preparing import checked_budget, requested_targets
from .scoring import make_scorer
from .steps import with_step

_PENDING = Field["Pending"]("pending")


def begin(model: nn.Module, config: TrainingConfig) -> None:
    """Check the config against the model, attach gates if it has them, and mark the model as unfinished."""
    if any(map(is_offloaded, model.modules())):
        raise PruningError("An offloaded model cannot be trained. Load it into memory, or use a one-shot method.")
    request = Request.of(config)
    targets = requested_targets(model, request)
    if isinstance(config, GateConfig):  # a gate belongs to one tensor
        targets = [member for target in targets for member in target.members or [target]]
    # IMP stops at the floors, however many rounds are asked for, and a penalty has no budget to check.
    checked_budget(model, targets, request, clamp=isinstance(config, IMPConfig) or config.sparsity is None)
    record = dataclasses.replace(with_step(model, targets, request), pending=True)
    with undone_on_error(model):
        start_record(model, record)
        if isinstance(config, GateConfig):
            for target in targets:
                Gate(target, 2.0 if config.keep_outputs else 1.0)
            update_stored_shapes(model)
        Pending(model, config, targets)


def pending_of(model: nn.Module) -> "Pending | None":
    """The model's unfinished pruning. For a checkpoint from the middle of training, it is rebuilt from the record."""
    if (record := read_record(model)) and record.pending and not _PENDING.get(model):
        Pending(model, PruningConfig.from_dict(record.configs[-1]), recorded_targets(model, len(record.configs) - 1))
    return _PENDING.get(model)


class Pending:
    """The constructor attaches it to the model."""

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

    def plan(self, sparsity: float) -> dict[str, Tensor]:
        """What stays if the lowest scores go now, up to `sparsity` or the floors."""
        goal, record = dataclasses.replace(Request.of(self.config).goal, amount=sparsity), new_record(self.model)
        scorer = make_scorer(self.config, self.targets, record, {}, {}, spare_unseen=False)
        return SparsityBudget(self.targets, goal, record, clamp=True).select(scorer, {})

    def mask(self, keep: Mapping[str, Tensor]) -> None:
        for target in self.targets:
            target.mask(keep[target.name])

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
        record = new_record(self.model)
        return 1 - kept / sum(target.original_size(record) for target in self.targets)

    def finish(self) -> None:
        """Fold the gates, remove what is to go, and apply the layout."""
        record, gates, request = new_record(self.model), list(gates_of(self.model)), Request.of(self.config)
        if isinstance(self.config, GateConfig | GradualConfig):
            plan = self.plan(self.sparsity() if self.config.sparsity is None else self.config.sparsity)
        elif request.goal.grouping.one_width and any(len(target.part_sizes) > 1 for target in self.targets):
            plan = self.plan(self.sparsity())  # atoms that died on their own must not leave the widths uneven
        else:
            plan = {target.name: target.alive() for target in self.targets}
        if not isinstance(self.config, IMPConfig) and (reached := self.sparsity()) < (self.config.sparsity or 0) - 0.05:
            warn_and_note(
                record, f"Training ended at {reached:.0%} sparsity. The rest went in one step, with no recovery."
            )
        if gates:
            scores = torch.cat([gate.scores().flatten().cpu() for gate in gates])
            record.gate_histogram = torch.histc(scores.sigmoid(), 100, 0, 1).long().tolist()
            if scores.min() >= self.closed_score() and self.config.sparsity is None:
                warn_and_note(record, self._why_none_closed(float(scores.min().sigmoid())))

        def detach() -> None:
            for gate in gates:
                gate.fold()
            for hook in self._hooks:
                hook.remove()
            _PENDING.set(self.model, None)
            update_stored_shapes(self.model)
            for target in filter(request.layout.cuts, self.targets):  # these zeros are about to leave
                for slot in target.slots():
                    release_zeros(slot.module, slot.attribute)

        commit(self.model, dataclasses.replace(record, pending=False), self.targets, Plan(plan), request, detach)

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


def warn_and_note(record: Record, message: str) -> None:
    """Say it now, and in every later report."""
    record.add_notes(message)
    warnings.warn(message, stacklevel=3)


def _check_driven(model: nn.Module, args: object) -> None:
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


def _save_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    if pending := _PENDING.get(model):
        state.update({prefix + SCHEDULE_PREFIX + name: tensor for name, tensor in pending.tensors.items()})


def _load_tensors(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if pending := _PENDING.get(model):
        pending.driven, pending._last_sum = False, None  # a resume may be another Trainer's
        for key in [key for key in state if key.startswith(prefix + SCHEDULE_PREFIX)]:
            pending.tensors[key.removeprefix(prefix + SCHEDULE_PREFIX)] = state.pop(key).clone()
