"""The one Trainer callback."""

import os
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import HubStrategy

from ..api import finalize_pruning
from ..engine.pending import pending_of
from ..engine.upkeep import RESUMED_AFTER_FINISH, restore_masks
from ..layouts.stored import is_pruned_and_quantized
from ..methods import GateConfig, GradualConfig, IMPConfig
from ..record.history import TAGS, read_record
from ..report import pruning_report
from ..runtime.lora import has_adapters, without_adapters
from ..runtime.zeros import rezero
from ..support import internals
from ..support.errors import PruningError
from .gates import GateSchedule
from .gradual import GradualSchedule
from .imp import IMPSchedule
from .schedule import STATE_KEY, Schedule

_SCHEDULES: dict[type, type[Schedule]] = {
    GateConfig: GateSchedule,
    GradualConfig: GradualSchedule,
    IMPConfig: IMPSchedule,
}


class PruningCallback(TrainerCallback):
    """Drives whatever config was applied to the model, keeps its zeros, and finalises it when training ends."""

    def __init__(self) -> None:
        self._schedule: Schedule | None = None
        self._sparsity: float | None = None  # while a finished model trains
        self._holds_pushes = False

    def on_init_end(self, args: TrainingArguments, *_: object, model: nn.Module, **others: object) -> None:
        _refuse_sharding(args)
        # A resume loads the weights before training begins, so a model built from a config must be ready for it now.
        pending_of(without_adapters(model))
        restore_masks(without_adapters(model))

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **others: Any) -> None:
        _refuse_sharding(args)
        base = without_adapters(others["model"])
        if read_record(base) is None:
            raise PruningError("PruningCallback has nothing to drive. Call apply_pruning on the model first.")
        pending = pending_of(base)
        if pending and has_adapters(base):
            raise PruningError(
                f"{type(pending.config).__name__} changes the base weights, which peft freezes and its checkpoints "
                "leave out. Call finalize_pruning before adding adapters."
            )
        resumes_schedule = "memory" in state.stateful_callbacks.get(STATE_KEY, {})
        if resumes_schedule and not pending:
            raise PruningError(RESUMED_AFTER_FINISH)
        if pending and state.global_step and not resumes_schedule:
            raise PruningError("This checkpoint was written without PruningCallback, so it has no schedule to resume.")
        _refuse_stale_optimizer(others["model"], others["optimizer"])
        restore_masks(base)  # a resume may have loaded other zeros
        internals.call_first(self)
        self._schedule = self._sparsity = None
        if pending is None:
            self._sparsity = None if is_pruned_and_quantized(base) else pruning_report(base).sparsity
            return
        schedule_class = next(value for key, value in _SCHEDULES.items() if isinstance(pending.config, key))
        self._schedule = schedule_class(pending, args, state, others["optimizer"], others["lr_scheduler"])
        pending.driven = True
        if args.push_to_hub and args.hub_strategy == HubStrategy.EVERY_SAVE:
            args.hub_strategy, self._holds_pushes = HubStrategy.END, True
            warnings.warn("Unfinished models are not pushed. Call trainer.push_to_hub() after training.", stacklevel=1)

    def on_step_begin(self, *_: object, **others: object) -> None:
        if self._schedule:
            self._schedule.before_step()

    def on_pre_optimizer_step(self, *_: object, **others: object) -> None:
        if self._schedule:
            self._schedule.before_update()

    def on_optimizer_step(self, *_: object, model: nn.Module, **others: object) -> None:
        if self._schedule:
            self._schedule.after_update()
        rezero(model)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._schedule:
            self._schedule.after_step(control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **others: Any) -> None:
        if self._schedule:
            self._schedule.after_evaluation(others["metrics"], control)

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **others: Any) -> None:
        if (self._schedule or self._sparsity is not None) and "loss" in others["logs"]:
            extra = self._schedule.logs() if self._schedule else {"sparsity": self._sparsity}
            others["logs"].update(extra)
            state.log_history[-1].update(extra)

    def on_train_end(self, args: TrainingArguments, *_: object, model: nn.Module, **others: object) -> None:
        if self._schedule:
            self._schedule.at_end()
        finalize_pruning(without_adapters(model))
        self._schedule = self._sparsity = None
        if self._holds_pushes:
            args.hub_strategy, self._holds_pushes = HubStrategy.EVERY_SAVE, False

    def on_push_begin(self, args: TrainingArguments, *_: object, model: PreTrainedModel, **others: object) -> None:
        """Refuse an unfinished model. Our card goes beside README.md, which the Trainer writes anew for each push."""
        wants_checkpoints = args.hub_strategy in (HubStrategy.CHECKPOINT, HubStrategy.ALL_CHECKPOINTS)
        if pending_of(without_adapters(model)) and not (self._schedule and wants_checkpoints):
            raise PruningError("The model's pruning is unfinished. Train on, or call finalize_pruning, before a push.")
        if args.should_save and isinstance(model, PreTrainedModel) and not has_adapters(model) and read_record(model):
            from ..hub.card import build_card

            model.add_model_tags(list(TAGS))
            folder = Path(args.output_dir)
            name = args.hub_model_id or folder.resolve().name
            build_card(model, name, None, None, folder, folder).save(folder / "PRUNING.md")


def _refuse_stale_optimizer(model: nn.Module, optimizer: Optimizer) -> None:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    own = {id(parameter): parameter.requires_grad for parameter in model.parameters()}
    if held - own.keys() and any(trains and key not in held for key, trains in own.items()):
        raise PruningError("Pruning has replaced parameters that this Trainer's optimizer holds. Build a new Trainer.")


def _refuse_sharding(args: TrainingArguments) -> None:
    for name in ("FSDP", "DeepSpeed"):
        if getattr(args, name.lower(), None) or os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise PruningError(f"{name} shards the parameters, and pruning needs them whole. Use one device or DDP.")
