"""Measure a pruned model beside the unpruned one, on the same examples."""

import argparse
import gc
import json
import os

from ..checkpoint.fingerprints import fingerprint, matches
from ..checkpoint.pretrained import load_config, load_processor
from ..evaluation import Baseline
from ..evaluation.baseline import check_comparable_after_trimming
from ..hub import write_card
from ..offloading.borrowing import take_over_offloaded
from ..record.history import record_of_config
from ..support.errors import PruningError
from ..support.trimmed import trimming_digest
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the pruned model: a folder or a Hub id")
    parser.add_argument("--unpruned", metavar="MODEL", help="default: the Hub model that it was pruned from")
    parser.add_argument("--card", action="store_true", help="write the results into the card in the model's folder")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    options.add_evaluation(parser, speed=True)


def run(args: argparse.Namespace) -> None:
    evaluation, config = options.evaluation_from(args), load_config(args.model)
    record = record_of_config(config)
    unpruned = args.unpruned or (record.base_model if record else None)
    if unpruned is None:
        raise PruningError(f"{args.model!r} does not name a Hub model that it was pruned from. Pass --unpruned.")
    if args.card and not (record and os.path.isdir(args.model)):
        raise PruningError(f"--card needs the folder of a pruned model, and {args.model!r} is not one.")
    has_same_ids = trimming_digest(config) == trimming_digest(load_config(unpruned))
    if not has_same_ids:
        check_comparable_after_trimming(evaluation)
    processor = load_processor(args.model) if has_same_ids else None
    model = options.load_on_device(unpruned, args.device, args.low_memory)
    if args.unpruned is None and record and not matches(record.base_fingerprint or "", fingerprint(model)):
        raise PruningError(
            f"The weights that were pruned are not those of {unpruned} now: they were trained, cast or configured "
            "first, or it has changed. Name the model to compare with, by --unpruned."
        )
    baseline = Baseline(model, evaluation, load_processor(unpruned) if processor is None else processor)
    del model
    gc.collect()
    model = options.load_on_device(args.model, args.device, args.low_memory)
    take_over_offloaded(model)  # to count its zeros
    results = baseline.compare(model)
    print(json.dumps(results.to_dict(), indent=2) if args.json else results)
    if args.card:
        write_card(model, args.model, results)
