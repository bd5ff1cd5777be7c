"""Prune a model in one shot, heal it if asked, and save it with its tokenizer and a card."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any

from ..calibration.processes import process_group
from ..checkpoint.folder import output_folder
from ..checkpoint.pretrained import load_processor
from ..config import PruningConfig
from ..engine.job import PruningJob
from ..evaluation import Baseline, Results
from ..hub import write_card
from ..hub.card import copy_card
from ..methods.during_training import check_one_shot
from ..offloading.paging import is_paged
from ..report import pruning_report
from ..support.errors import PruningError
from ..training import Teacher, heal
from ..training.healing import check_in_memory
from . import options
from .recipe_sections import read_calibration, read_healing
from .values import setting, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--sparsity", type=value, help="the share of the targets to remove: 0.25 or 25%%")
    options.add_output(parser)
    parser.add_argument("--method", default="fisher", type=str.lower, help="default: fisher")
    options.add_config(parser)
    parser.add_argument(
        "--heal",
        type=setting,
        nargs="*",
        metavar="KEY=VALUE",
        help="then distil the unpruned model into it; takes data=X and the fields of HealConfig, such as samples=128",
    )
    options.add_evaluation(parser, speed=False)


def run(args: argparse.Namespace) -> None:
    config = PruningConfig.from_dict({"method": args.method, "sparsity": args.sparsity, **options.config_values(args)})
    check_one_shot(config)
    evaluation = options.evaluation_from(args, config.calibration_length)
    calibration = options.text_from(args.calibration, args)
    settings = {key: options.text_from(given, args) if key == "data" else given for key, given in args.heal or ()}
    healing = None if args.heal is None else read_healing(settings, calibration, args.local_data)
    measures, shared = evaluation.has_quality or evaluation.speed, int(os.environ.get("WORLD_SIZE", "1")) > 1
    if shared and (measures or healing):
        raise PruningError(
            "Under torchrun, the other processes would time out. Heal or run `hf-prune eval` afterwards."
        )
    writes = os.environ.get("RANK", "0") == "0"  # under torchrun, the others only help to calibrate
    with output_folder(args.output, args.overwrite) if writes else contextlib.nullcontext() as folder:
        model, processor = options.load_on_device(args.model, args.device, args.low_memory), load_processor(args.model)
        if healing:
            check_in_memory(model)
        team = process_group(model, shared)
        pruning = PruningJob(model, config, read_calibration(calibration, args.local_data), processor, team)
        pruning.check_data()
        baseline = Baseline(model, evaluation, processor) if measures else None
        teacher = Teacher(model, healing.data, healing.config, processor, args.cache) if healing else None
        pruning.prune()
        if teacher:
            heal(model, teacher)
        if folder is None:
            return
        print(pruning_report(model).summary())
        results = baseline.compare(model) if baseline else None
        if results:
            print(f"\n{results}")
        config.save_pretrained(folder)
        copy_card(Path(args.output).expanduser(), folder)
        save_with_card(model, processor, results, folder, Path(args.output).resolve().name)
    print(f"\nSaved to {args.output}")


def save_with_card(model: Any, processor: Any, results: Results | None, folder: Path, name: str) -> None:
    model.save_pretrained(folder, **({"max_shard_size": "500MB"} if any(map(is_paged, model.parameters())) else {}))
    if processor is not None:
        processor.save_pretrained(folder)
    write_card(model, folder, results, name)
