"""Learned gates: each weight or unit is multiplied by sigmoid(s), and the loss pays for every open gate."""

from dataclasses import dataclass

from torch import Tensor

from ..config import register_method
from ..structures.base import Target, TargetSums
from ..structures.gates import gates_of
from ..support.checks import check_fraction, check_number
from ..support.errors import PruningError
from .during_training import TrainingConfig


@dataclass(kw_only=True)
class GateConfig(TrainingConfig):
    """Give either `l1` or `sparsity`.

    Args:
        l1: The loss gains `l1` times the mean of all gates.
        sparsity: The callback steers the penalty, and lands on this.
        threshold: A gate under this is closed.
        end: With `sparsity`, the share of training after which the mask is fixed and the penalty stops.
        gate_learning_rate: Default: 0.03, or more in a run too short for that to close a gate.
        own_group: Give the gates that learning rate, a tiny epsilon and no decay. Decay pulls them back open.
        keep_outputs: Double each gate, so that one that is half open, as all are at first, changes nothing.
    """

    group_size: int | None = 1
    l1: float | None = None
    threshold: float = 0.01
    end: float = 0.7
    gate_learning_rate: float | None = None
    own_group: bool = True
    keep_outputs: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.l1 is None) == (self.sparsity is None):
            raise PruningError("GateConfig takes either l1, the weight of the penalty, or a target sparsity.")
        for name in ("l1", "gate_learning_rate"):
            if getattr(self, name) is not None:
                setattr(self, name, check_number(name, getattr(self, name), 0))
        self.threshold, self.end = check_fraction("threshold", self.threshold), check_fraction("end", self.end)
        if not 0 < self.threshold < 0.5 or self.end == 0:
            raise PruningError(f"threshold must be in (0, 0.5) and end above 0, not {self.threshold} and {self.end}.")
        if self.l1 is not None and self.scope != "global":
            raise PruningError(
                'With l1 the gates decide what each layer keeps. scope="layer" and the portable layout '
                "need a target sparsity."
            )

    def needs_sparsity(self) -> bool:
        return False

    def default_scope(self) -> str:
        return "global"


@register_method("gate", GateConfig)
def score(target: Target, statistics: TargetSums, config: GateConfig) -> Tensor:
    return next(gate for gate in gates_of(target.slots()[-1].module) if gate.target.name == target.name).scores()
