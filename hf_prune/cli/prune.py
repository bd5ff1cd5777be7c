"""Prune a model in one shot, and save it with its tokenizer."""

import argparse

import torch

from ..checkpoint.folder import output_folder
from ..config import PruningConfig
from ..errors import PruningError
from ..evaluation import Reference, text_chunks
from ..methods.during_training import TrainingConfig
from ..oneshot import OneShot
from ..report import pruning_report
from .loading import load_model, load_processor
from .values import setting, value

_CONFIG_OPTIONS = ("method", "sparsity", "structure", "layout", "scope", "group_size", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--sparsity", type=value, help="the share of the targets to remove: 0.25 or 25%%")
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is in DIR")
    parser.add_argument("--method", default="fisher", type=str.lower, help="default: fisher")
    parser.add_argument("--structure", help="unit, weight, or N:M such as 2:4")
    parser.add_argument("--layout", help="compact, portable or masked")
    parser.add_argument("--scope", help="global or layer")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--seed", type=int)
    parser.add_argument(
        "--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="any other field of the config"
    )
    parser.add_argument(
        "--calibration", metavar="X", help='a file, a folder, a Hub data set, saved statistics, or "python"'
    )
    parser.add_argument("--eval-text", metavar="X", help='text for perplexity and KL, such as "python:held-out"')
    parser.add_argument("--eval-samples", type=int, default=16, metavar="N", help="chunks of it to use; default: 16")
    parser.add_argument("--device", help="default: the accelerator if there is one")


def run(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _CONFIG_OPTIONS if getattr(args, name) is not None}
    config = PruningConfig.from_dict({**options, **dict(args.set)})
    if isinstance(config, TrainingConfig):
        raise PruningError(f"{config.method} prunes during training. Use `hf-prune run` with a recipe.")
    with output_folder(args.output, args.overwrite) as folder:
        device = args.device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        model, processor = load_model(args.model, device_map=device), load_processor(args.model)
        pruning, reference = OneShot(model, config, args.calibration, processor), None
        if args.eval_text:
            pruning.check_data()
            chunks = text_chunks(model, args.eval_text, processor, args.eval_samples, config.calibration_length)
            reference = Reference(model, chunks)
        pruning.prune()
        print(pruning_report(model).summary())
        if reference:
            result = reference.compare(model)
            print(
                f"\nOn {result.tokens:,} tokens: perplexity {result.perplexity_before:.2f} -> "
                f"{result.perplexity_after:.2f}, KL {result.kl:.4f} nats per token"
            )
        for part in (model, config, *([processor] if processor is not None else [])):
            part.save_pretrained(folder)
    print(f"\nSaved to {args.output}")
