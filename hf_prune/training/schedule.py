"""What `PruningCallback` asks of each method that prunes during training."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerControl, TrainerState, TrainingArguments

from ..engine.pending import Pending

#: The entry of `TrainerState.stateful_callbacks` that holds a schedule's memory.
STATE_KEY = "PruningCallback"


class Schedule:
    """One method's part in one run of a Trainer.

    All that must survive a resume is in `memory`, which is saved as JSON, or in `pending.tensors`.
    """

    def __init__(
        self, pending: Pending, args: TrainingArguments, state: TrainerState, optimizer: Optimizer, scheduler: LambdaLR
    ) -> None:
        self.pending, self.config = pending, pending.config
        self.args, self.state, self.optimizer, self.scheduler = args, state, optimizer, scheduler
        self.memory: dict[str, Any] = state.stateful_callbacks.setdefault(STATE_KEY, {}).setdefault("memory", {})
        self.begin()

    def begin(self) -> None:
        """At the start of a run or a resume. Refuse a run that the method cannot drive."""

    def before_step(self) -> None:
        """Before the forward passes of a step."""

    def before_update(self) -> None:
        """After the gradients are unscaled and clipped."""

    def after_update(self) -> None:
        """Right after the optimizer's step."""

    def after_step(self, control: TrainerControl) -> None:
        """Before the step's logging, evaluation and checkpoint."""

    def after_evaluation(self, metrics: dict[str, float], control: TrainerControl) -> None:
        """After an evaluation during training."""

    def at_end(self) -> None:
        """Before finalising."""

    def logs(self) -> dict[str, float]:
        return {"sparsity": self.pending.sparsity()}

    def forget_best(self) -> None:
        """The mask has grown, so `load_best_model_at_end` must not bring back an earlier, denser model."""
        self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None
