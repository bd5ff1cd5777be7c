"""The cubic schedule."""

import math

from transformers import TrainerControl

from .schedule import Schedule


class GradualSchedule(Schedule):
    def _sparsity_at(self, step: int) -> float:
        config, steps = self.config, self.state.max_steps
        last = max(round(config.end * steps), 1)
        first = min(round(config.start * steps), last - 1)
        updates = math.floor(min(max((step - first) / (last - first), 0), 1) * config.updates)
        return config.sparsity * (1 - (1 - updates / config.updates) ** 3)

    def after_step(self, control: TrainerControl) -> None:
        step = self.state.global_step
        if self._sparsity_at(step) > self._sparsity_at(step - 1):
            self.pending.mask(self.pending.plan(self._sparsity_at(step)))
            self.forget_best()
