"""Rounds of iterative magnitude pruning within one Trainer run."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import PreTrainedModel, TrainerControl

from ..engine.pending import warn_and_note
from ..engine.upkeep import restore_masks
from ..record.history import new_record, stored_tensors, write_record
from ..support.errors import PruningError, suggest
from ..support.files import save_tensors
from .schedule import Schedule


class IMPSchedule(Schedule):
    """A round ends at an evaluation or a step, but the next begins only with the following step.

    So evaluations and checkpoints always see trained weights, never freshly rewound ones.
    """

    def begin(self) -> None:
        config, memory = self.config, self.memory
        self.length = self.state.max_steps // (config.rounds + 1)
        self.can_evaluate = self.args.eval_strategy != "no"
        self.needs_metric = (config.rewind_threshold, config.prune_threshold, config.max_drop) != (None, None, None)
        self._check()
        if not memory:
            rewind_step = 0 if config.rewind in ("init", 0) else None
            memory.update(round=0, start=0, rewind_step=rewind_step, ended=False, stopped=None, results=[])
            if rewind_step == 0:
                self._remember("rewind")
        elif memory["rewind_step"] is not None and "rewind.0" not in self.pending.tensors:
            raise PruningError(
                "The checkpoint lacks IMP's rewind point. Resume from one that this run's Trainer wrote."
            )
        self.curves = list(self.scheduler.lr_lambdas)
        self.scheduler.lr_lambdas = [self._per_round(curve) for curve in self.curves]

    def _check(self) -> None:
        config = self.config
        if self.length < 1:
            raise PruningError(f"{config.rounds + 1} rounds, the dense one included, need at least as many steps.")
        if isinstance(config.rewind, int) and config.rewind >= self.length:
            raise PruningError(f"rewind={config.rewind} must be a step of the first round, which has {self.length}.")
        if not isinstance(self.scheduler, LambdaLR):
            raise PruningError(f"IMP cannot restart a {type(self.scheduler).__name__}. Use a schedule by steps.")
        if self.needs_metric and not self.can_evaluate:
            raise PruningError(
                'IMP\'s thresholds and max_drop need an eval_dataset and eval_strategy="steps" or "epoch".'
            )

    def _per_round(self, curve: Callable[..., float]) -> Callable[[int], float]:
        """Fit the whole run's learning-rate curve into each round. A rewound round takes it up at the rewind point."""

        def factor(step: int) -> float:
            begin = (self.memory["rewind_step"] or 0) / self.length if self.memory["round"] else 0
            progress = min((step - self.memory["start"]) / self.length, 1)
            return curve((begin + (1 - begin) * progress) * self.state.max_steps)

        return factor

    def _remember(self, name: str) -> None:
        for index, tensor in enumerate(stored_tensors(self.pending.model).values()):
            self.pending.tensors[f"{name}.{index}"] = tensor.detach().to("cpu", copy=True)

    @torch.no_grad()
    def _recall(self, name: str) -> None:
        for index, tensor in enumerate(stored_tensors(self.pending.model).values()):
            tensor.copy_(self.pending.tensors[f"{name}.{index}"])

    def before_step(self) -> None:
        memory = self.memory
        if not memory["ended"] or memory["stopped"]:
            return
        memory.update(round=memory["round"] + 1, start=self.state.global_step, ended=False)
        plan = self.pending.plan(self.config.sparsity_at(memory["round"]))
        if self.config.rewind != "lr":
            self._recall("rewind")
        self.pending.mask(plan)
        self.forget_best()
        self.optimizer.state.clear()
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"] = self.scheduler.base_lrs[index] * self.scheduler.lr_lambdas[index](self.scheduler.last_epoch)

    def _out_of_steps(self) -> bool:
        return self.state.global_step - self.memory["start"] >= self.length

    def after_step(self, control: TrainerControl) -> None:
        step = self.state.global_step
        if self.memory["stopped"]:  # resumed from the last checkpoint of a search that was over
            control.should_training_stop = True
            return
        if self.config.rewind == step and self.memory["round"] == 0:
            self._remember("rewind")
            self.memory["rewind_step"] = step
        if self._out_of_steps():
            if self.can_evaluate:
                control.should_evaluate = True
            else:
                self._end_round({}, None, control)

    def after_evaluation(self, metrics: dict[str, float], control: TrainerControl) -> None:
        if self.memory["ended"] or self.state.global_step == self.memory["start"]:
            return
        failure, reached = self._judge(self._metric(metrics)) if self.needs_metric else (None, False)
        if reached or self._out_of_steps():
            self._end_round(metrics, failure, control)

    def _judge(self, value: float) -> tuple[str | None, bool]:
        """Why the round would fail if it ended now, and whether it has reached `prune_threshold`."""
        config, memory = self.config, self.memory
        if config.rewind == "threshold" and memory["rewind_step"] is None:
            if not self._meets(value, config.rewind_threshold):
                return f"missed rewind_threshold={config.rewind_threshold}", False
            self._remember("rewind")
            memory["rewind_step"] = min(self.state.global_step, self.length - 1)
        reached = config.prune_threshold is not None
        if reached and not self._meets(value, config.prune_threshold):
            return f"missed prune_threshold={config.prune_threshold}", False
        if config.max_drop is not None and memory["results"]:
            dense = self._metric(memory["results"][0]["metrics"])
            if not self._meets(value, dense - config.max_drop if config.higher_is_better else dense + config.max_drop):
                return f"fell more than max_drop={config.max_drop} from the dense round's {dense:.4g}", reached
        return None, reached

    def _metric(self, metrics: dict[str, float]) -> float:
        name = f"eval_{self.config.metric.removeprefix('eval_')}"
        if name not in metrics:
            raise PruningError(f"IMP's metric {name!r} is not among {list(metrics)}.{suggest(name, metrics)}")
        return metrics[name]

    def _meets(self, value: float, threshold: float) -> bool:
        return value >= threshold if self.config.higher_is_better else value <= threshold

    def _end_round(self, metrics: dict[str, float], failure: str | None, control: TrainerControl) -> None:
        memory, number = self.memory, self.memory["round"]
        result = {
            "round": number,
            "sparsity": self.pending.sparsity(),
            "steps": self.state.global_step - memory["start"],
            "metrics": {name: float(value) for name, value in metrics.items() if isinstance(value, int | float)},
            "passed": failure is None,
        }
        memory["results"].append(result)
        memory["ended"] = True
        if failure is None:
            self._remember("ticket")
        if failure or number == self.config.rounds:
            memory["stopped"] = f"Round {number} {failure}." if failure else "done"
            control.should_training_stop = True
        if self.config.save_rounds and self.args.should_save:
            # The Trainer pushes all of its output folder, but for checkpoints and names that start with "_".
            self._save_round(Path(self.args.output_dir, "_rounds", f"round-{number}"))

    def _save_round(self, folder: Path) -> None:
        model: PreTrainedModel = self.pending.model
        if hasattr(model, "save_pretrained"):
            held, self.pending.tensors = self.pending.tensors, {}
            try:
                model.save_pretrained(folder)
            finally:
                self.pending.tensors = held
        else:
            save_tensors(stored_tensors(model), folder / "model.safetensors")

    def at_end(self) -> None:
        """Leave the last good ticket, trained: a failed round, or one cut short, is undone."""
        memory, model = self.memory, self.pending.model
        self.scheduler.lr_lambdas = self.curves
        record = dataclasses.replace(new_record(model), rounds=memory["results"])
        passed = [result for result in memory["results"] if result["passed"]]
        loaded_best = self.args.load_best_model_at_end and self.state.best_model_checkpoint
        if passed and not (memory["stopped"] == "done" and loaded_best):
            self._recall("ticket")
            restore_masks(model)
        if memory["stopped"] != "done":
            kept = f"This is the ticket of round {passed[-1]['round']}." if passed else "Nothing was pruned."
            warn_and_note(record, f"{memory['stopped'] or 'Training ended before the last round did.'} {kept}")
        write_record(model, record)

    def logs(self) -> dict[str, float]:
        return {**super().logs(), "imp_round": self.memory["round"]}
