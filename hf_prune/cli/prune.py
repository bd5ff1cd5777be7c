"""Prune a model in one shot, heal it if asked, and save it with its tokenizer and a card."""

import argparse
import contextlib
import os
from pathlib import Path

from ..config import PruningConfig
from ..config.amounts import AMOUNTS
from ..engine.quantizing import PRECISIONS
from ..hub.card import copy_card
from ..hub.loading_snippet import loading_line, reader_of
from ..methods.during_training import check_one_shot
from ..report import pruning_report
from ..support.errors import PruningError
from ..workflow.one_shot import Workflow
from ..workflow.output import output_folder
from . import options
from .recipe_sections import calibration_for
from .values import value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    amount = parser.add_argument_group("how much to prune: one of these, or none for --structure vocabulary")
    amount.add_argument("--sparsity", type=value, help="the share of the targets to remove: 0.25 or 25%%")
    amount.add_argument("--flops", type=value, help="the share of the whole model's FLOPs to keep: 0.5 or 50%%")
    amount.add_argument("--size", type=value, help="the share of its bytes to keep, or how many: 0.7 or 300MB")
    amount.add_argument("--speedup", type=value, help="how many times as fast it must run on this device: 2")
    options.add_output(parser)
    parser.add_argument("--method", type=str.lower, help="default: fisher")
    options.add_config(parser)
    options.add_healing(parser)
    parser.add_argument("--quantize", type=str.lower, choices=list(PRECISIONS), help="then pack its weights")
    options.add_evaluation(parser, speed=False)


def run(args: argparse.Namespace) -> None:
    config = PruningConfig.from_dict({"method": "fisher", **dict.fromkeys(AMOUNTS), **options.config_values(args)})
    check_one_shot(config)
    evaluation = options.evaluation_from(args, config.calibration_length)
    evaluation.check_all_used()
    calibration = options.text_from(args.calibration, args)
    healing = options.healing_from(args, calibration)
    measures, distributed = evaluation.has_quality or evaluation.speed, int(os.environ.get("WORLD_SIZE", "1")) > 1
    if distributed and (measures or healing):
        raise PruningError(
            "Under torchrun, the other processes would time out. Heal or run `hf-prune eval` afterwards."
        )
    heals_on_calibration = healing and "data" not in dict(args.heal)
    if args.calibration and not (options.can_use_data(config) or heals_on_calibration):
        raise PruningError("This method reads no data, so --calibration has no use. Leave it out.")
    if args.cache is not True and not (measures or healing):
        raise PruningError("--cache holds what evaluation and healing compute, and neither was asked for.")
    inputs = (args.model, calibration, healing, evaluation)
    writes = os.environ.get("RANK", "0") == "0"  # under torchrun, the others only help to calibrate
    with output_folder(args.output, args.overwrite, inputs) if writes else contextlib.nullcontext() as folder:
        model = options.load_on_device(args.model, args.device, args.low_memory)
        workflow = Workflow(model, config, args.cache, args.quantize)
        data = calibration_for([config], calibration, args.local_data)
        results = workflow.run(data, healing, evaluation if measures else None, distributed=distributed)
        if folder is None:
            return
        print(pruning_report(workflow.model).summary())
        if results:
            print(f"\n{results}")
        final = Path(args.output).expanduser().resolve()
        copy_card(final, folder)
        workflow.save(folder, results, final.name)
    print(f"\nSaved to {args.output}")
    print(loading_line(workflow.model, os.path.expanduser(args.output), reader_of(final)))
