"""Small Trainer runs."""

import transformers

from hf_prune import PruningCallback
from tests import tiny

ROWS = [{"input_ids": ids, "labels": ids} for ids in tiny.token_ids(16, 8)]


def make(model, folder, steps=10, callbacks=None, trainer_class=transformers.Trainer, trainer_options=None, **settings):
    defaults = {
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    args = transformers.TrainingArguments(str(folder), max_steps=steps, **{**defaults, **settings})
    callbacks = [PruningCallback()] if callbacks is None else callbacks
    trainer = trainer_class(
        model, args, train_dataset=ROWS, eval_dataset=ROWS[:4], callbacks=callbacks, **(trainer_options or {})
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(model, folder, resume=None, **options):
    trainer = make(model, folder, **options)
    trainer.train(resume)
    return trainer


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def on(**handlers):
    """A callback whose events call `handler(state, **others)`."""

    def event(handler):
        return lambda self, args, state, control, **others: handler(state, **others) and None

    return type("Probe", (transformers.TrainerCallback,), {name: event(h) for name, h in handlers.items()})()
