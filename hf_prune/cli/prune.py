"""Prune a model in one shot, and save it with its tokenizer and a card."""

import argparse
from pathlib import Path
from typing import Any

from ..checkpoint.folder import output_folder
from ..checkpoint.pretrained import load_processor
from ..config import PruningConfig
from ..errors import PruningError
from ..evaluation import Baseline, Results
from ..hub import write_card
from ..methods.during_training import TrainingConfig
from ..oneshot import OneShot
from ..report import pruning_report
from . import options
from .values import value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--sparsity", type=value, help="the share of the targets to remove: 0.25 or 25%%")
    options.add_output(parser)
    parser.add_argument("--method", default="fisher", type=str.lower, help="default: fisher")
    options.add_config(parser)
    options.add_evaluation(parser, speed=False)


def run(args: argparse.Namespace) -> None:
    config = PruningConfig.from_dict({"method": args.method, "sparsity": args.sparsity, **options.config_values(args)})
    if isinstance(config, TrainingConfig):
        raise PruningError(f"{config.method} prunes during training. Use `hf-prune run` with a recipe.")
    evaluation = options.evaluation_from(args, config.calibration_length)
    with output_folder(args.output, args.overwrite) as folder:
        model, processor = options.load_on_device(args.model, args.device), load_processor(args.model)
        pruning, baseline = OneShot(model, config, args.calibration, processor), None
        if evaluation.has_quality or evaluation.speed:
            pruning.check_data()
            baseline = Baseline(model, evaluation, processor)
        pruning.prune()
        print(pruning_report(model).summary())
        results = baseline.compare(model) if baseline else None
        if results:
            print(f"\n{results}")
        config.save_pretrained(folder)
        save_with_card(model, processor, results, folder, Path(args.output).resolve().name)
    print(f"\nSaved to {args.output}")


def save_with_card(model: Any, processor: Any, results: Results | None, folder: Path, name: str) -> None:
    for part in (model, *([processor] if processor is not None else [])):
        part.save_pretrained(folder)
    write_card(model, folder, results, name)
