"""Compare methods and sparsities from one calibration, and name the smallest model within a quality budget."""

import argparse
import functools

from ..checkpoint.pretrained import load_processor
from ..config import PruningConfig
from ..evaluation import sweep
from ..support.errors import PruningError
from ..workflow.output import output_folder
from . import options
from .recipe_sections import read_calibration
from .values import setting, value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--sparsities", type=value, nargs="+", default=[0.1, 0.2, 0.3, 0.4], metavar="S")
    parser.add_argument("--methods", type=str.lower, nargs="+", default=["fisher"], help="a random control is added")
    parser.add_argument(
        "--budget", type=setting, action="append", default=[], metavar="METRIC=HARM", help="kl=0.2, or accuracy=1%%"
    )
    options.add_output(parser)
    options.add_config(parser)
    options.add_evaluation(parser, speed=True)


def run(args: argparse.Namespace) -> None:
    values = options.config_values(args)
    for name, option in (("method", "--methods"), ("sparsity", "--sparsities")):
        if name in values:
            raise PruningError(f"A sweep varies the {name}. Give {option} in place of --set {name}=.")
    shared = {"sparsity": args.sparsities[0], **values}
    configs = [PruningConfig.from_dict({**shared, "method": method}) for method in args.methods]
    structure = configs[0].structure
    for index, (method, config) in enumerate(zip(args.methods, configs, strict=True)):
        if structure in config.structures:  # so that like is compared with like
            configs[index] = PruningConfig.from_dict({**shared, "method": method, "structure": structure})
    evaluation = options.evaluation_from(args)
    load = functools.partial(options.load_on_device, args.model, args.device, args.low_memory)
    if args.calibration and not any(config.wanted_statistics() or config.refit for config in configs):
        raise PruningError("These methods read no data, so --calibration has no use. Leave it out.")
    calibration = read_calibration(options.text_from(args.calibration, args), args.local_data)
    with output_folder(args.output, args.overwrite, (args.model, calibration, evaluation, args.labelled)) as folder:
        processor = load_processor(args.model)
        result = sweep(load, configs, args.sparsities, evaluation, calibration, processor, dict(args.budget))
        print(result)
        result.save(folder)
    print(f"\nSaved to {args.output}")
