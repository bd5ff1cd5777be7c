"""Training LoRA adapters towards a teacher, with peft and Trainer."""

import tempfile
import warnings
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.utils import logging

from ..errors import PruningError
from ..runtime.running import input_device, keeping_random_state
from .teacher import HealConfig, Teacher

_ADAPTER = "default"
#: The deviation of the weights that `learning_rate` is given for.
_DEVIATION = 0.02


class _Distiller(Trainer):
    """Each example is the index of one of the teacher's batches."""

    student: Any
    teacher: Teacher

    def get_train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_dataset, batch_size=None, shuffle=True)

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        # Dropout and batch statistics would be noise that the teacher does not have.
        divergences = self.teacher.divergences(self.student.eval(), self.teacher.training[inputs["index"]])
        return divergences.mean().to(self.args.device)

    def log(self, *_: Any, **__: Any) -> None:
        """Nothing is printed but the progress bar."""


def distil(model: Any, names: list[str], teacher: Teacher, config: HealConfig) -> dict[nn.Module, Any]:
    """Return, for each named layer, a function that gives its learned update. The model stays as it was."""
    with keeping_random_state(), tempfile.TemporaryDirectory() as folder, torch.inference_mode(False):
        torch.manual_seed(config.seed)
        settings = dict(vars(model.config))  # the Trainer writes into it
        adapted = _with_adapters(model, names, config.rank)
        try:
            layers = [model.get_submodule(name) for name in names]
            for layer in layers:
                weight = layer.get_base_layer().weight
                deviation = torch.linalg.vector_norm(weight, dtype=torch.float32) / weight.numel() ** 0.5
                layer.set_scale(_ADAPTER, float(deviation) / _DEVIATION)
            indices = [{"index": index} for index in range(len(teacher.training))]
            trainer = _Distiller(adapted, _arguments(model, config, folder), train_dataset=indices)
            trainer.student, trainer.teacher = model, teacher
            with torch.enable_grad():
                trainer.train()
        finally:
            adapted.unload()
            model.config.__dict__ = settings
    return {layer.get_base_layer(): lambda layer=layer: layer.get_delta_weight(_ADAPTER) for layer in layers}


def _with_adapters(model: Any, names: list[str], rank: int) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
        try:
            return get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=names))
        except ValueError as error:
            raise PruningError(f"peft cannot adapt this {type(model).__name__}: {error}") from error


def _arguments(model: Any, config: HealConfig, folder: str) -> TrainingArguments:
    return TrainingArguments(
        folder,
        num_train_epochs=config.epochs,
        learning_rate=config.learning_rate,
        warmup_steps=0.04,
        adam_beta1=0.8,
        adam_beta2=0.98,
        max_grad_norm=0.01,  # in effect every step is normalised, for a few tokens have huge gradients
        seed=config.seed,
        use_cpu=input_device(model).type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=not logging.is_progress_bar_enabled(),
    )
