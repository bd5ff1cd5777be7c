"""Write a model for another runtime, after checking there that it gives the same outputs."""

import argparse

from ..export import FORMATS
from ..support.errors import PruningError
from ..support.tables import format_bytes
from ..workflow.output import output_folder
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--format", required=True, type=str.lower, choices=list(FORMATS))
    parser.add_argument(
        "--quantize",
        type=str.lower,
        metavar="TYPE",
        help="int8 for onnx, or a type such as Q4_K_M for gguf; default: none",
    )
    options.add_output(parser)
    parser.add_argument(
        "--check-data", metavar="X", help="real inputs to check it on, as --calibration takes; default: made-up ones"
    )
    parser.add_argument("--calibration", metavar="X", help="for gguf: text for the importance matrix")
    options.add_text_columns(parser)


def run(args: argparse.Namespace) -> None:
    if (args.text_column or args.text_template) and not (args.check_data or args.calibration):
        raise PruningError(
            "--text-column and --text-template would have no effect: they need --check-data or --calibration."
        )
    data, calibration = (options.text_from(name, args) for name in (args.check_data, args.calibration))
    with output_folder(args.output, args.overwrite, (args.model, data, calibration)) as folder:
        print(FORMATS[args.format](args.model, folder, args.quantize, data, calibration))
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"\nSaved to {args.output}, {format_bytes(size)}. It does not need hf_prune.")
