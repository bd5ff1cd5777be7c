"""Rounds of iterative magnitude pruning within one Trainer run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ..checkpoint.record import new_record, stored_tensors, write_record
from ..engine.pending import Pending, warn_and_note
from ..engine.upkeep import restore_masks
from ..support.errors import PruningError, suggest
from ..support.files import save_tensors
from .schedule import Run, Schedule


class IMPSchedule(Schedule):
    """A round ends at an evaluation or a step, but the next begins only with the following step.

    So evaluations and checkpoints always see trained weights, never freshly rewound ones.
    """

    def __init__(self, pending: Pending, run: Run, memory: dict[str, Any]) -> None:
        super().__init__(pending, run, memory)
        config = self.config
        self.length = run.state.max_steps // (config.rounds + 1)
        self._check()
        fresh = not memory
        if fresh:
            rewind_step = 0 if config.rewind in ("init", 0) else None
            memory.update(round=0, start=0, rewind_step=rewind_step, ended=False, stopped=None, results=[])
            if rewind_step == 0:
                self._remember("rewind")
        elif memory["rewind_step"] is not None and "rewind.0" not in pending.tensors:
            raise PruningError(
                "The checkpoint lacks IMP's rewind point. Resume from one that this run's Trainer wrote."
            )
        self.curves = list(run.lr_scheduler.lr_lambdas)
        run.lr_scheduler.lr_lambdas = [self._per_round(curve) for curve in self.curves]

    def _check(self) -> None:
        config, run = self.config, self.run
        if self.length < 1:
            raise PruningError(f"{config.rounds + 1} rounds, the dense one included, need at least as many steps.")
        if isinstance(config.rewind, int) and config.rewind >= self.length:
            raise PruningError(f"rewind={config.rewind} must be a step of the first round, which has {self.length}.")
        if not isinstance(run.lr_scheduler, LambdaLR):
            raise PruningError(f"IMP cannot restart a {type(run.lr_scheduler).__name__}. Use a schedule by steps.")
        if (self._has_thresholds or config.max_drop is not None) and not run.can_evaluate:
            raise PruningError(
                'IMP\'s thresholds and max_drop need an eval_dataset and eval_strategy="steps" or "epoch".'
            )

    @property
    def _has_thresholds(self) -> bool:
        return self.config.rewind_threshold is not None or self.config.prune_threshold is not None

    def _per_round(self, curve: Callable[[float], float]) -> Callable[[int], float]:
        """Fit the whole run's learning-rate curve into each round. A rewound round takes it up at the rewind point."""

        def factor(step: int) -> float:
            begin = (self.memory["rewind_step"] or 0) / self.length if self.memory["round"] else 0
            progress = min((step - self.memory["start"]) / self.length, 1)
            return curve((begin + (1 - begin) * progress) * self.run.state.max_steps)

        return factor

    def _tensors(self) -> list[Tensor]:
        return list(stored_tensors(self.pending.model).values())

    def _remember(self, name: str) -> None:
        for index, tensor in enumerate(self._tensors()):
            self.pending.tensors[f"{name}.{index}"] = tensor.detach().to("cpu", copy=True)

    @torch.no_grad()
    def _recall(self, name: str) -> None:
        for index, tensor in enumerate(self._tensors()):
            tensor.copy_(self.pending.tensors[f"{name}.{index}"])

    def before_step(self) -> None:
        memory, run = self.memory, self.run
        if not memory["ended"] or memory["stopped"]:
            return
        memory.update(round=memory["round"] + 1, start=run.state.global_step, ended=False)
        plan = self.pending.plan(self.config.sparsity_at(memory["round"]))
        if self.config.rewind != "lr":
            self._recall("rewind")
        self.pending.mask(plan)
        self.forget_best()
        run.optimizer.state.clear()
        scheduler = run.lr_scheduler
        for group, base, curve in zip(
            run.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
        ):
            group["lr"] = base * curve(scheduler.last_epoch)

    def _out_of_steps(self) -> bool:
        return self.run.state.global_step - self.memory["start"] >= self.length

    def after_step(self, control: Any) -> None:
        step = self.run.state.global_step
        if self.memory["stopped"]:  # resumed from the last checkpoint of a search that was over
            control.should_training_stop = True
            return
        if self.config.rewind == step and self.memory["round"] == 0:
            self._remember("rewind")
            self.memory["rewind_step"] = step
        if self._out_of_steps():
            if self.run.can_evaluate:
                control.should_evaluate = True
            else:
                self._end_round({}, None, control)

    def after_evaluation(self, metrics: dict[str, float], control: Any) -> None:
        config, memory = self.config, self.memory
        if memory["ended"] or self.run.state.global_step == memory["start"]:
            return
        failure, reached = None, False
        if self._has_thresholds or config.max_drop is not None:
            value = self._metric(metrics)
            if (
                memory["rewind_step"] is None
                and config.rewind == "threshold"
                and self._meets(value, config.rewind_threshold)
            ):
                self._remember("rewind")
                memory["rewind_step"] = min(self.run.state.global_step, self.length - 1)
            if config.rewind == "threshold" and memory["rewind_step"] is None:
                failure = f"missed rewind_threshold={config.rewind_threshold}"
            elif config.prune_threshold is not None:
                reached = self._meets(value, config.prune_threshold)
                failure = None if reached else f"missed prune_threshold={config.prune_threshold}"
            if config.max_drop is not None and memory["results"]:
                dense = self._metric(memory["results"][0]["metrics"])
                if not self._meets(
                    value, dense - config.max_drop if config.greater_is_better else dense + config.max_drop
                ):
                    failure = failure or f"fell more than max_drop={config.max_drop} from the dense round's {dense:.4g}"
        if reached or self._out_of_steps():
            self._end_round(metrics, failure, control)

    def _metric(self, metrics: dict[str, float]) -> float:
        name = f"eval_{self.config.metric.removeprefix('eval_')}"
        if name not in metrics:
            raise PruningError(f"IMP's metric {name!r} is not among {list(metrics)}.{suggest(name, metrics)}")
        return metrics[name]

    def _meets(self, value: float, threshold: float) -> bool:
        return value >= threshold if self.config.greater_is_better else value <= threshold

    def _end_round(self, metrics: dict[str, float], failure: str | None, control: Any) -> None:
        memory, number = self.memory, self.memory["round"]
        result = {
            "round": number,
            "sparsity": self.pending.sparsity(),
            "steps": self.run.state.global_step - memory["start"],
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
        if self.config.save_rounds and self.run.args.should_save:
            # The Trainer pushes all of its output folder, but for checkpoints and names that start with "_".
            self._save_round(Path(self.run.args.output_dir, "_rounds", f"round-{number}"))

    def _save_round(self, folder: Path) -> None:
        model: Any = self.pending.model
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
        self.run.lr_scheduler.lr_lambdas = self.curves
        record = {**new_record(model), "rounds": memory["results"]}
        passed = [result for result in memory["results"] if result["passed"]]
        loaded_best = self.run.args.load_best_model_at_end and self.run.state.best_model_checkpoint
        if passed and not (memory["stopped"] == "done" and loaded_best):
            self._recall("ticket")
            restore_masks(model)
        if memory["stopped"] != "done":
            kept = f"This is the ticket of round {passed[-1]['round']}." if passed else "Nothing was pruned."
            warn_and_note(record, f"{memory['stopped'] or 'Training ended before the last round did.'} {kept}")
        write_record(model, record)

    def logs(self) -> dict[str, float]:
        return {**super().logs(), "imp_round": self.memory["round"]}
