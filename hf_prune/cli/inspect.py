"""Show how a checkpoint was pruned, and what is left of it."""

import argparse
import json

from ..checkpoint.pretrained import load_model
from ..report import pruning_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(args: argparse.Namespace) -> None:
    report = pruning_report(load_model(args.model))
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
