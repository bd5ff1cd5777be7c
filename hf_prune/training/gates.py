"""Training gates: the penalty, their own optimizer settings, and steering the penalty to a target."""

import math

import torch
from torch import Tensor, nn
from transformers import TrainerControl

from ..engine.pending import pending_of
from ..structures.gates import gates_of
from ..support.errors import PruningError
from .schedule import Schedule

_LEARNING_RATE = 0.03
#: In a short run the learning rate is raised until the scores could travel this far.
_TRAVEL = 40.0
#: The penalty's gradient is about 1 / gates, which the usual epsilon of 1e-8 would swamp.
_EPSILON = 1e-12
_SAMPLE = 16384
#: How much log(l1) changes for a score error of 1: at once, and added up over the whole ramp.
_PROPORTIONAL, _INTEGRAL = 3.0, 40.0


def gate_penalty(model: nn.Module, l1: float | None = None) -> Tensor:
    """`l1` times the mean of all gates: add it to the loss in a loop of your own. Default `l1`: the config's."""
    pending, scores = pending_of(model), [gate.parameter for gate in gates_of(model)]
    if pending is None or not scores:
        raise PruningError("The model has no gates. Call apply_pruning with a GateConfig first.")
    l1 = pending.config.l1 if l1 is None else l1
    if l1 is None:
        raise PruningError("Only PruningCallback can steer to a target sparsity. Give gate_penalty an l1.")
    pending.driven = True
    total = torch.stack([part.sigmoid().sum().to(scores[0].device) for part in scores]).sum()
    return l1 * total / sum(part.numel() for part in scores)


def _sample(tensors: list[Tensor]) -> Tensor:
    stride = sum(tensor.numel() for tensor in tensors) // _SAMPLE | 1
    return torch.cat([tensor.detach().flatten()[::stride].float().cpu() for tensor in tensors])


class GateSchedule(Schedule):
    def begin(self) -> None:
        self.gates = list(gates_of(self.pending.model))
        self.scores = [gate.parameter for gate in self.gates]
        ids = set(map(id, self.scores))
        self.groups = [group for group in self.optimizer.param_groups if ids & set(map(id, group["params"]))]
        if not all(score.requires_grad for score in self.scores) or not self.groups:
            raise PruningError("The gates are frozen or not in the optimizer. Freeze layers before apply_pruning.")
        self.all_parameters = [group["params"] for group in self.groups]
        self.other_parameters = [[p for p in parameters if id(p) not in ids] for parameters in self.all_parameters]
        self.count = sum(score.numel() for score in self.scores)
        self.ramp = max(round(self.config.end * self.state.max_steps), 1)
        default_rate = max(_LEARNING_RATE, min(_TRAVEL / self.state.max_steps, 1))
        self.learning_rate = self.config.gate_learning_rate or default_rate
        self.memory.setdefault("l1", self.config.l1 or 0.0)

    @torch.no_grad()
    def before_update(self) -> None:
        """The gradients are already averaged over micro-batches and processes, so the penalty's needs no factor."""
        for gate in self.gates:
            if gate.parameter.grad is None:
                if gate.slot.tensor.grad is not None:
                    raise PruningError(
                        f"Cannot gate {gate.target.name}: the model reads it without calling its module. "
                        "exclude_modules can spare it."
                    )
                gate.parameter.grad = torch.zeros_like(gate.parameter)
        if self.config.sparsity and self.state.global_step < self.ramp:
            self._steer()
        if self.memory["l1"]:
            for score in self.scores:
                gates = score.sigmoid()
                score.grad.add_(gates.addcmul_(gates, gates, value=-1), alpha=self.memory["l1"] / self.count)  # type: ignore[union-attr]
        if self.config.own_group:
            self._move_to_own_group()

    def _steer(self) -> None:
        """Keep the score at the target's quantile on a line from 0 to the threshold, by PI control of log(l1).

        The share of closed gates would be a poor signal: it stays 0 for long, and then all close at once.
        """
        if "log_l1" not in self.memory:
            noise = float(_sample([score.grad for score in self.scores]).abs().mean())  # type: ignore[misc]
            if not 0 < noise < math.inf:
                return
            # Adam moves a score by about its learning rate times the penalty's share of the gradient.
            share = min(-self.pending.closed_score() / self.ramp / self.learning_rate, 1)
            self.memory["log_l1"] = math.log(4 * self.count * noise * share)
        wanted = self.pending.closed_score() * self.state.global_step / self.ramp
        scores = _sample(list(self.scores))
        error = float(scores.kthvalue(max(round(self.config.sparsity * len(scores)), 1)).values) - wanted
        error = min(max(error, -1), 1)
        self.memory["log_l1"] += _INTEGRAL * error / max(self.ramp, 100)
        self.memory["l1"] = math.exp(min(self.memory["log_l1"] + _PROPORTIONAL * error, 20))

    def _move_to_own_group(self) -> None:
        """Just for this step: a lasting extra group would not match the optimizer that a resume builds."""
        first = self.groups[0]
        progress = first["lr"] / first["initial_lr"] if first.get("initial_lr") else 1.0
        own = {**first, "params": self.scores, "lr": self.learning_rate * progress, "weight_decay": 0.0}
        if isinstance(first.get("eps"), float):
            own["eps"] = _EPSILON
        for group, parameters in zip(self.groups, self.other_parameters, strict=True):
            group["params"] = parameters
        self.optimizer.param_groups.append(own)

    def after_update(self) -> None:
        if self.config.own_group:
            self.optimizer.param_groups.pop()
            for group, parameters in zip(self.groups, self.all_parameters, strict=True):
                group["params"] = parameters

    def after_step(self, control: TrainerControl) -> None:
        if self.config.sparsity and self.state.global_step == self.ramp:
            self.pending.mask(self.pending.plan(self.config.sparsity))
            self.memory["l1"] = 0.0
            self.forget_best()

    def after_evaluation(self, metrics: dict[str, float], control: TrainerControl) -> None:
        """Under a fixed penalty gates close gradually, so checkpoints compete within a point of sparsity."""
        if (sparsity := self.pending.sparsity()) > self.memory.get("best_since", 0) + 0.01:
            self.memory["best_since"] = sparsity
            self.forget_best()

    @torch.no_grad()
    def logs(self) -> dict[str, float]:
        l1 = self.memory["l1"]
        return {**super().logs(), "gate_l1": l1, "gate_penalty": float(gate_penalty(self.pending.model, l1))}
