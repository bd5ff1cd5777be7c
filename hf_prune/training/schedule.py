"""What `PruningCallback` asks of each method that prunes during training."""

from dataclasses import dataclass
from typing import Any

from ..engine.pending import Pending


@dataclass
class Run:
    """The Trainer's side of one training run."""

    args: Any
    state: Any
    optimizer: Any
    lr_scheduler: Any
    can_evaluate: bool


class Schedule:
    """Building one refuses a run that the method cannot drive.

    All that must survive a resume is in `memory`, which is saved as JSON, or in `pending.tensors`.
    """

    def __init__(self, pending: Pending, run: Run, memory: dict[str, Any]) -> None:
        self.pending, self.config, self.run, self.memory = pending, pending.config, run, memory

    def before_step(self) -> None:
        """Before the forward passes of a step."""

    def before_update(self) -> None:
        """After the gradients are unscaled and clipped."""

    def after_update(self) -> None:
        """Right after the optimizer's step."""

    def after_step(self, control: Any) -> None:
        """Before the step's logging, evaluation and checkpoint."""

    def after_evaluation(self, metrics: dict[str, float], control: Any) -> None:
        """After an evaluation during training."""

    def at_end(self) -> None:
        """Before finalising."""

    def logs(self) -> dict[str, float]:
        return {"sparsity": self.pending.sparsity()}

    def forget_best(self) -> None:
        """The mask has grown, so `load_best_model_at_end` must not bring back an earlier, denser model."""
        state = self.run.state
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
