"""Training LoRA adapters towards a teacher, with peft and Trainer."""

import contextlib
import tempfile
import warnings
from collections.abc import Iterator, Mapping

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.utils import logging

from ..runtime.running import input_device, keeping_random_state
from ..support.errors import PruningError
from .teacher import HealConfig, Teacher, Updates

_ADAPTER = "default"
#: The deviation of the weights that `learning_rate` is given for.
_DEVIATION = 0.02


class _InPlace(TrainingArguments):
    """The model stays on the devices that it is on."""

    place_model_on_device = False


class _Distiller(Trainer):
    """Each example is the index of one of the teacher's batches."""

    student: PreTrainedModel
    teacher: Teacher

    def get_train_dataloader(self) -> DataLoader[dict[str, int]]:
        return DataLoader(self.train_dataset, batch_size=None, shuffle=True)

    def compute_loss(self, model: nn.Module, inputs: Mapping[str, int], *_: object, **__: object) -> Tensor:
        # Dropout and batch statistics would be noise that the teacher does not have.
        divergences = self.teacher.divergences(self.student.eval(), self.teacher.training[inputs["index"]])
        # In fp16 the gradients of a mean would vanish. Each step is normalised anyway.
        return (divergences.sum() if self.student.dtype == torch.float16 else divergences.mean()).to(self.args.device)

    def log(self, *_: object, **__: object) -> None:
        """Nothing is printed but the progress bar."""


def distil(model: PreTrainedModel, names: list[str], teacher: Teacher, config: HealConfig) -> Updates:
    """Return, for each named layer, a function that gives its learned update. The model stays as it was."""
    with keeping_random_state(), tempfile.TemporaryDirectory() as folder, torch.inference_mode(False):
        torch.manual_seed(config.seed)
        with _with_adapters(model, names, config.rank) as adapted, torch.enable_grad():
            layers = [model.get_submodule(name) for name in names]
            for layer in layers:
                deviation = layer.get_base_layer().weight.float().square().mean().sqrt()
                layer.set_scale(_ADAPTER, float(deviation) / _DEVIATION)
            indices = [{"index": index} for index in range(len(teacher.training))]
            trainer = _Distiller(adapted, _arguments(model, config, folder), train_dataset=indices)
            trainer.student, trainer.teacher, trainer.accelerator.device_placement = model, teacher, False
            trainer.train()
    return {layer.get_base_layer(): lambda layer=layer: layer.get_delta_weight(_ADAPTER) for layer in layers}


@contextlib.contextmanager
def _with_adapters(model: PreTrainedModel, names: list[str], rank: int) -> Iterator[PeftModel]:
    """Afterwards the model has its own layers and config again, even if peft stopped half way."""
    own, settings = {name: model.get_submodule(name) for name in names}, dict(vars(model.config))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right for each layer
            try:
                adapted = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules=names))
            except ValueError as error:
                raise PruningError(f"peft cannot adapt this {type(model).__name__}: {error}") from error
        yield adapted
    finally:
        for name, layer in own.items():
            model.set_submodule(name, layer)
        vars(model).pop("peft_config", None)
        model.config.__dict__ = settings


def _arguments(model: PreTrainedModel, config: HealConfig, folder: str) -> TrainingArguments:
    return _InPlace(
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
